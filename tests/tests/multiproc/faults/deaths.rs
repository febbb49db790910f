//! A rank ends. The peer timeout is far away, so only noticing the end itself can pass these.

use std::time::{Duration, SystemTime};

use dist_tests::errors::blame;
use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::{Signal, distworld_run, run};

/// Rank 4 ends by `how`, while the others wait in every kind of call, or compute.
fn check(how: &str, kind: &str) {
    Layout::each(|layout| {
        let victim = format!("sum cue {how}");
        let scripts = [
            "sum barrier",
            "sum cue barrier",
            "sum recv:4",
            "sum request",
            &victim,
            "sum long-send:4",
        ];
        let job = ScriptedJob::start(layout, &[], &scripts);
        // Long enough for the waiters to fall asleep.
        std::thread::sleep(Duration::from_millis(300));
        let delay = job.assert_blamed([0, 2, 3, 5], &blame(kind, 4), job.cue([4]));
        println!("{layout:?}: {how:?} was noticed in {delay:.1?}");
        job.assert_blamed([1], &blame(kind, 4), job.cue([1]));
        for (rank, finished) in job.finish().iter().enumerate() {
            assert!(rank == 4 || finished.status.code() == Some(1), "{finished}");
        }
    });
}

#[test]
fn a_killed_rank_is_named() {
    check("kill", "PeerDied");
}

#[test]
fn a_crashed_rank_is_named() {
    check("crash", "PeerDied");
}

#[test]
fn a_rank_that_panics_is_named() {
    check("panic", "PeerPanicked");
    check("exit-on-panic panic", "PeerPanicked");
}

#[test]
fn a_rank_that_exits_with_0_too_early_is_named() {
    check("exit", "PeerLeft");
    check("", "PeerLeft");
}

#[test]
fn a_death_in_mid_transfer_reaches_every_rank_of_a_ring() {
    Layout::each(|layout| {
        let job = ScriptedJob::start(layout, &[], &["sum:500000 say ring:500000"; 8]);
        job.ranks[5].wait_for_line("reached");
        let killed = SystemTime::now();
        job.ranks[5].signal(Signal::KILL);
        let survivors = [0, 1, 2, 3, 4, 6, 7];
        let delay = job.assert_blamed(survivors, &blame("PeerDied", 5), killed);
        println!("{layout:?}: a death in mid-transfer was noticed in {delay:.1?}");

        #[cfg(target_os = "linux")]
        {
            let used = || survivors.map(|rank| super::cpu_time(&job.ranks[rank]));
            let (before, (), after) = (used(), std::thread::sleep(Duration::from_secs(1)), used());
            for (before, after) in before.into_iter().zip(after) {
                // If all layouts' survivors spun on 2 cores, each would get under 100 ms.
                assert!(after - before < Duration::from_millis(30), "a survivor spins");
            }
        }
    });
}

#[test]
fn a_rank_that_is_no_longer_needed_may_leave() {
    Layout::each(|layout| {
        let job =
            ScriptedJob::start(layout, &[], &["sum send:1", "sum cue recv:0 send:2", "sum recv:1"]);
        job.ranks[0].wait_for_no_survivors();
        job.cue([1]);
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn health_shows_a_death_to_a_rank_that_makes_no_call() {
    Layout::each(|layout| {
        let job = ScriptedJob::start(layout, &[], &["sum say watch-health", "sum cue kill"]);
        job.ranks[0].wait_for_line("reached");
        std::thread::sleep(Duration::from_millis(100));
        assert!(!job.ranks[0].stderr().contains("error: "), "{}", job.ranks[0]);
        job.assert_blamed([0], &blame("PeerDied", 1), job.cue([1]));
    });
}

#[test]
fn abort_ends_ranks_that_wait_and_ranks_that_compute() {
    Layout::each(|layout| {
        let job =
            ScriptedJob::start(layout, &[], &["barrier", "cue", "recv:3", "cue abort-on:3", "cue"]);
        job.cue([3]);
        job.ranks.iter().for_each(|rank| rank.wait_for_no_survivors());
        let ranks = job.finish();
        ranks.iter().for_each(|rank| _ = rank.assert_code(42));
        ranks[3].assert_stderr("rank 3 on ").assert_stderr("aborts the job with code 42");
    });
}

#[test]
fn a_supervisor_reports_the_rank_that_aborted() {
    let job = run(distworld_run(6).args(["faults", "barrier", "abort-on:4", "barrier"]));
    job.assert_code(42).assert_stderr("distworld: rank 4 (pid ");
}
