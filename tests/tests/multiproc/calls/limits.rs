//! Bounded memory, and containers that forbid a system call.

use dist_tests::errors::kind;
use dist_tests::layout::{Layout, assert_checked};
use dist_tests::{command, distworld_path, distworld_run, rank_path, run};

#[test]
fn no_call_takes_32_mib_beyond_its_buffers() {
    for (layout, ranks) in [(Layout::Shm, 4), (Layout::Tcp, 3), (Layout::UNEVEN, 3)] {
        println!("{layout:?}\n{}", layout.check(ranks, &["calls-memory"]).stdout);
    }
}

#[test]
fn fast_senders_cannot_fill_a_slow_receivers_memory() {
    for layout in [Layout::Shm, Layout::Tcp] {
        println!("{layout:?}\n{}", layout.check(3, &["calls-flood"]).stdout);
    }
}

#[test]
fn without_memfd_all_ranks_fall_back_together_with_one_notice() {
    for ranks in [&["0", "1", "2"][..], &["1"]] {
        let job = run(distworld_run(3).args(["calls-forbidden", "memfd_create"]).args(ranks));
        assert_checked(&job, 3, "tcp");
        assert_eq!(job.assert_stderr("cannot share memory").stderr.lines().count(), 1, "{job}");
    }
}

#[test]
fn a_demand_for_shared_memory_that_cannot_be_met_is_unsupported() {
    let mut job = distworld_run(2);
    let job = run(job.args(["calls-forbidden", "memfd_create", "1"]).env("DIST_BACKEND", "shm"));
    job.assert_failure().assert_error(&kind("Unsupported").mentioning("rank 1 on "));
}

#[test]
#[cfg(target_os = "linux")]
fn a_limit_on_the_size_of_files_is_an_error_and_no_sigxfsz() {
    let line = r#"ulimit -f 1024; exec "$0" run -n 4 "$1" join-sum"#;
    let mut shell = command("sh");
    shell.args(["-c", line]).arg(distworld_path()).arg(rank_path());
    run(shell.env("DIST_BACKEND", "shm")).assert_code(1).assert_stderr("`ulimit -f`");
}

#[test]
#[cfg(target_os = "linux")]
fn under_a_limit_on_the_size_of_files_all_ranks_fall_back_together() {
    // The shell counts in blocks of 512 bytes.
    for limited in ["[0-3]", "0", "2"] {
        let line = format!(
            r#"case $DIST_RANK in {limited}) ulimit -f 2048;; esac; exec "$0" calls-buckets"#
        );
        let job = run(dist_tests::supervised("-n 4").args(["sh", "-c", &line]).arg(rank_path()));
        assert_checked(&job, 4, "tcp");
        assert_eq!(job.assert_stderr("`ulimit -f`").stderr.lines().count(), 1, "{job}");
    }
}

/// The segment of two ranks fits in 1 MiB. That of four does not.
#[test]
#[cfg(target_os = "linux")]
fn later_memory_past_the_limit_on_the_size_of_files_is_done_without() {
    let job = |scenario: &str| {
        let line = format!(r#"ulimit -f 2048; exec "$0" run -n 2 "$1" {scenario}"#);
        run(command("sh").args(["-c", &line]).arg(distworld_path()).arg(rank_path()))
    };
    assert_checked(&job("calls-allocate"), 2, "shm");
    assert_eq!(job("spawn 2").assert_success().sorted_lines(), ["parent of 2 over shm"; 2]);
}

/// Long messages that cross are read with this call, which containers often forbid.
#[test]
fn shared_memory_works_with_and_without_process_vm_readv() {
    for ranks in [&[][..], &["1"], &["0", "1"]] {
        let job = run(distworld_run(2).args(["calls-forbidden", "process_vm_readv"]).args(ranks));
        assert_checked(&job, 2, "shm");
        assert_eq!(job.stderr, "");
    }
}
