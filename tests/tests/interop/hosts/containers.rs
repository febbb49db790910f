//! What containers do to shared memory and to names.

use dist_tests::errors::kind;
use dist_tests::hosts::Network;
use dist_tests::{Process, rank_path};

use super::check;
use crate::peers::need;

#[test]
fn a_small_or_full_dev_shm_is_harmless() {
    let network = need!(Network::new(1));
    let host = network.host(0);
    host.run(&["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"]);
    check(network.ranks(&[0, 0, 0]), &["calls-traffic", "all_reduce", "80000000"], "shm");
    host.run(&["fallocate", "--length=64M", "/dev/shm/ballast"]);
    check(network.ranks(&[0, 0, 0]), &["calls-buckets"], "shm");
}

#[test]
fn containers_with_one_name_and_no_shared_memory_use_tcp() {
    let network = need!(Network::new(2));
    (0..2).for_each(|host| network.host(host).run(&["hostname", "twin"]));
    check(network.ranks(&[0, 1]), &["calls-buckets"], "tcp");

    for rank in network.start(&[0, 1], |rank| _ = rank.arg("join-sum").env("DIST_BACKEND", "shm")) {
        Process::finish(rank)
            .assert_failure()
            .assert_error(&kind("Unsupported").mentioning("rank 1 on twin"));
    }
}

/// As in a Kubernetes pod: one network, but each rank is process 1 and has its own `/dev/shm`.
#[test]
fn containers_that_share_only_a_network_share_memory() {
    let network = need!(Network::new(1));
    let contain = |rank: std::process::Command| {
        let mut container = network.host(0).command("unshare");
        container.args(["--pid", "--ipc", "--fork", "--mount-proc", "sh", "-c"]);
        container.arg(r#"mount -t tmpfs tmpfs /dev/shm && exec "$0" "$@""#).arg(rank_path());
        container.envs(rank.get_envs().filter_map(|(name, value)| Some((name, value?))));
        container
    };
    check(network.ranks(&[0, 0]).into_iter().map(contain).collect(), &["calls-buckets"], "shm");
}

/// An NFS server gives root's files to `nobody`, as the system does here for one thread.
#[cfg(target_os = "linux")]
#[test]
fn root_can_use_a_file_store_whose_files_another_user_gets() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    if !rustix::process::geteuid().is_root() {
        return dist_tests::skip("it needs root");
    }
    let parent = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::set_permissions(&parent, std::fs::Permissions::from_mode(0o777)).unwrap();
    let open = || dist_rdzv::FileStore::open(&parent, "job");
    let squashed = || {
        // SAFETY: it takes a number, and changes only this thread.
        unsafe { libc::setfsuid(65534) };
        open()
    };
    let store = std::thread::scope(|scope| scope.spawn(squashed).join()).unwrap().unwrap();
    assert_eq!(store.path().metadata().unwrap().uid(), 65534);
    assert!(open().unwrap_err().to_string().contains("not private to this user"));
}
