//! Joining where names and addresses mislead. No lookup can leave these hosts: they have no route out.

use dist_tests::hosts::{Host, Network};
use dist_tests::joining::assert_sums;
use dist_tests::{Process, rank_path, run};
use tempfile::NamedTempFile;

use super::check;
use crate::peers::{need, peer, system_path};

/// Two ranks on each host, so that every way of reaching a peer is used.
const LAYOUT: [usize; 4] = [0, 0, 1, 1];

fn set_hosts_file(host: &Host, lines: &str) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("127.0.0.1 localhost\n{lines}\n")).unwrap();
    host.run(&["mount", "--bind", file.path().to_str().unwrap(), "/etc/hosts"]);
}

#[track_caller]
fn assert_meets_at(network: &Network, layout: &[usize], rendezvous: &str) {
    let mut ranks = network.ranks(layout);
    ranks.iter_mut().for_each(|rank| _ = rank.env("DIST_RENDEZVOUS", rendezvous));
    check(ranks, &["calls-traffic", "all_reduce", "1000000"], "shm+tcp");
}

/// Debian's installer writes such a line.
#[test]
fn a_hosts_own_name_resolves_to_loopback() {
    let network = need!(Network::new(2));
    set_hosts_file(network.host(0), "127.0.1.1 host0");
    set_hosts_file(network.host(1), "127.0.1.1 host1\n10.77.0.1 host0");
    assert_meets_at(&network, &LAYOUT, "host0:29500");
}

#[test]
fn a_hosts_own_name_resolves_to_nothing() {
    let network = need!(Network::new(2));
    (0..2).for_each(|host| set_hosts_file(network.host(host), ""));
    assert_meets_at(&network, &LAYOUT, "10.77.0.1:29500");
}

#[test]
fn the_stores_host_does_not_know_its_alias() {
    let network = need!(Network::new(2));
    set_hosts_file(network.host(0), "");
    set_hosts_file(network.host(1), "10.77.0.1 front-door");
    assert_meets_at(&network, &[0, 1, 1], "front-door:29500");
}

fn two_hosts_with_container_bridges() -> Option<Network> {
    let network = Network::new(2)?;
    for host in [network.host(0), network.host(1)] {
        // A service address, which is listed before the routable one.
        host.run(&["ip", "address", "add", "172.18.0.1/16", "dev", "lo"]);
        host.run(&["ip", "link", "add", "name", "docker0", "up", "type", "bridge"]);
        host.run(&["ip", "address", "add", "172.17.0.1/16", "dev", "docker0"]);
    }
    Some(network)
}

/// A folder gives no hint of which interface is the routable one.
#[test]
fn every_host_has_a_container_bridge_with_the_same_address() {
    let (network, folder) =
        (need!(two_hosts_with_container_bridges()), tempfile::tempdir().unwrap());
    assert_meets_at(&network, &LAYOUT, "10.77.0.1:29500");
    assert_meets_at(&network, &LAYOUT, folder.path().to_str().unwrap());
}

/// The bridge's address refuses at once, while the right one is slow to answer.
#[test]
fn a_slow_rank_behind_container_bridges_is_not_taken_for_dead() {
    let network = need!(two_hosts_with_container_bridges());
    let mut ranks = network.ranks(&[0, 1]);
    // That call comes after a rank has published its address, and before it answers there.
    let mut slow = network.host(1).command(need!(system_path("strace")));
    slow.args(["-o/dev/null", "-einject=epoll_create1:delay_enter=4s:when=1"]).arg(rank_path());
    slow.envs(ranks[1].get_envs().filter_map(|(name, value)| Some((name, value?))));
    ranks[1] = slow;
    check(ranks, &["calls-traffic", "all_reduce", "1000"], "tcp");
}

/// Rank 0 announces all its addresses through PMI. No name resolves, and mpiexec takes all these hosts for one.
#[test]
fn ranks_under_pmi_find_rank_0_behind_container_bridges() {
    let network = need!(two_hosts_with_container_bridges());
    let mut mpiexec = need!(peer("mpich5", "mpiexec"));
    for (index, host) in LAYOUT.into_iter().enumerate() {
        let rank = network.host(host).command(rank_path());
        mpiexec
            .args((index > 0).then_some(":"))
            .args(["-n", "1"])
            .arg(rank.get_program())
            .args(rank.get_args())
            .arg("join-sum");
    }
    assert_sums(&run(&mut mpiexec).assert_success().stdout, 4, 1);
}

/// The dead address is the nearer one, so the resolver keeps it first.
#[test]
fn the_first_of_the_stores_addresses_is_dead() {
    let network = need!(Network::new(3));
    let _cut = network.cut(&[2], &[0, 1], true);
    (0..2).for_each(|host| set_hosts_file(network.host(host), "10.77.0.3 store\n10.77.0.1 store"));
    assert_meets_at(&network, &LAYOUT, "store:29500");
}

#[test]
fn the_mlx_ring_waits_for_its_own_name_to_resolve() {
    let (network, file) = (need!(Network::new(2)), NamedTempFile::new().unwrap());
    std::fs::write(&file, r#"[["pod0:5000"], ["pod1:5000"]]"#).unwrap();
    let ranks = [0, 1].map(|index| {
        set_hosts_file(network.host(index), "");
        let mut rank = network.host(index).command(rank_path());
        rank.env("MLX_RANK", index.to_string()).env("MLX_HOSTFILE", file.path());
        Process::spawn(rank.env("DIST_BACKEND", "mlx-ring").arg("join-sum"))
    });
    std::thread::sleep(std::time::Duration::from_secs(1));
    let add_names = r"printf '10.77.0.1 pod0\n10.77.0.2 pod1\n' >> /etc/hosts";
    (0..2).for_each(|host| network.host(host).run(&["sh", "-c", add_names]));
    assert_sums(&ranks.map(|rank| rank.finish().to_string()).concat(), 2, 1);
}

#[test]
fn hosts_have_only_ipv6() {
    let network = need!(Network::new(2));
    for (host, address) in [(network.host(0), "fd77::1/64"), (network.host(1), "fd77::2/64")] {
        host.run(&["ip", "-4", "address", "flush", "dev", "eth0"]);
        host.run(&["ip", "address", "add", address, "dev", "eth0", "nodad"]);
        set_hosts_file(host, "fd77::1 store");
    }
    assert_meets_at(&network, &LAYOUT, "store:29500");
}
