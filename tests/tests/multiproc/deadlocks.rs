//! Ranks that wait for each other get an error if that is certain, and otherwise never.

use std::process::Command;

use dist_tests::errors::{Expected, blame, kind};
use dist_tests::layout::Layout;
use dist_tests::unsupervised::{ScriptedJob, commands};
use dist_tests::{Finished, eventually, finish_all, rank, run, spawn_all};
use distworld::ErrorKind;
use distworld::testing::World;

const AT: &str = "at tests/src/bin/rank/deadlocks.rs:";

fn ranks(layout: Layout, size: usize, case: &str) -> Vec<Command> {
    let mut commands = commands("deadlocks", layout, size);
    commands.iter_mut().for_each(|command| _ = command.arg(case));
    commands
}

fn play(layout: Layout, size: usize, case: &str) -> Vec<Finished> {
    finish_all(spawn_all(&mut ranks(layout, size, case)))
}

/// In `parts`, `@` stands for a line of the scenario.
fn deadlock(parts: &[&str]) -> Expected {
    let expected = kind("Deadlock").mentioning("deadlock");
    parts.iter().fold(expected, |expected, part| expected.mentioning(part.replace('@', AT)))
}

/// Every rank gets an error with all of `parts`.
fn check(size: usize, case: &str, parts: &[&str]) {
    let expected = deadlock(parts).with("stuck", Vec::from_iter(0..size));
    Layout::each(|layout| {
        play(layout, size, case).iter().for_each(|it| _ = it.assert_error(&expected))
    });
}

#[test]
fn each_of_three_ranks_receives_from_the_next() {
    let parts = [
        "rank 0 waits in recv(rank 1, tag 0) @",
        "rank 1 waits in recv(rank 2, tag 0) @",
        "rank 2 waits in recv(rank 0, tag 0) @",
    ];
    check(3, "cycle", &parts);
    check(3, "after-traffic", &parts);
}

#[test]
fn two_ranks_each_send_first() {
    let parts = [
        "rank 0 waits in send(rank 1, tag 3) @",
        "rank 1 waits in send(rank 0, tag 3) @",
        "tag 3 from rank 1 is waiting to be received by rank 0",
    ];
    check(2, "large-sends", &parts);
    check(2, "synchronous-sends", &parts);
}

#[test]
fn a_message_has_the_wrong_tag() {
    let waiting = "tag 7 from rank 0 is waiting to be received by rank 1 (1 x u8, sent @";
    check(
        2,
        "wrong-tag",
        &["rank 0 waits in barrier #1 @", "rank 1 waits in recv(rank 0, tag 8) @", waiting],
    );
}

#[test]
fn the_sender_of_the_wrong_tag_exits() {
    Layout::each(|layout| {
        let ranks = play(layout, 2, "wrong-tag-then-exit");
        ranks[0].assert_success();
        ranks[1].assert_error(
            &blame("PeerLeft", 0).mentioning(format!("tag 7 from rank 0, sent {AT}")),
        );
        assert!(!ranks[1].stderr.contains("stopped early"), "{}", ranks[1]);
    });
}

#[test]
fn two_ranks_enter_barriers_of_different_communicators() {
    let expected =
        deadlock(&["rank 0 waits in barrier #2 @", "rank 1 waits in barrier #1 @", "(for rank 0)"]);
    Layout::each(|layout| {
        play(layout, 2, "two-communicators").iter().for_each(|it| _ = it.assert_error(&expected))
    });
}

#[test]
fn a_rank_skips_a_collective() {
    check(4, "large-sum", &["ranks 0, 2, 3 wait in all_reduce #1 @", "(for rank 1)"]);
}

#[test]
fn probes_and_wildcards() {
    check(2, "probes", &["rank 1 waits in probe(rank 0, tag 0) @"]);
    check(3, "wildcards", &["ranks 0, 1, 2 wait in recv(any rank, any tag) @"]);
    let expected =
        deadlock(&["ranks 0, 1 wait in recv(any rank, tag 0) @", "tag 9 from rank 2 is waiting"]);
    Layout::each(|layout| {
        play(layout, 3, "wildcards-after-an-exit")[..2]
            .iter()
            .for_each(|it| _ = it.assert_error(&expected));
    });
}

#[test]
fn waits_for_requests() {
    check(
        2,
        "requests",
        &["rank 0 waits in barrier #1 @", "rank 1 waits in recv(rank 0, tag 0) @"],
    );
    check(3, "wait-any", &["recv(rank 1, tag 0) @", "recv(rank 1, tag 1) @"]);
    check(
        2,
        "wait-some",
        &["rank 0 waits in barrier #1 @", "and recv(rank 1, tag 0) @", "tag 5 from rank 0"],
    );
    check(2, "scopes", &["rank 0 waits in barrier #1 @", "rank 1 waits in recv(rank 0, tag 0) @"]);
}

#[test]
fn calls_that_make_communicators() {
    check(2, "subgroups", &["rank 0 waits in subgroup @", "rank 1 waits in subgroup @"]);
    check(2, "shrink", &["rank 0 waits in shrink @", "rank 1 waits in recv(rank 0, tag 0) @"]);
}

#[test]
fn every_thread_waits_or_has_ended() {
    check(3, "two-threads", &["recv(rank 1, tag 0) @", "recv(rank 1, tag 1) @"]);
    check(2, "last-thread-ends", &["rank 0 waits in recv(rank 1, tag 0) @"]);
}

#[test]
fn some_ranks_are_stuck_while_another_works_on() {
    let expected =
        deadlock(&["recv(rank 1, tag 0) @", "recv(rank 0, tag 0) @"]).with("stuck", [0, 1]);
    Layout::each(|layout| {
        play(layout, 3, "some")[..2].iter().for_each(|it| _ = it.assert_error(&expected))
    });
}

#[test]
fn a_parent_and_its_child() {
    let expected = deadlock(&["recv(rank 0, tag 1) @", "recv(rank 0, tag 2) @", "rank 0 with pid"]);
    for layout in [Layout::Shm, Layout::Tcp] {
        let job = run(rank("deadlocks-across").envs([layout.variable()]));
        assert_eq!(job.count_errors(&expected), 2, "{job}");
    }
}

#[test]
fn a_world_of_one() {
    for (case, call) in [
        ("cycle", "recv(rank 0, tag 0)"),
        ("wildcards", "recv(any rank"),
        ("synchronous-sends", "send("),
    ] {
        run(rank("deadlocks").arg(case))
            .assert_error(&deadlock(&[&format!("rank 0 waits in {call}")]));
    }
}

#[test]
fn a_thread_a_deadline_or_a_rank_that_computes_may_yet_end_a_wait() {
    let cases = [
        (3, "threads-send-later"),
        (3, "any-source"),
        (3, "any-request"),
        (2, "own-deadline"),
        (2, "timed-wait"),
        (2, "event-loop"),
    ];
    let alone = dist_tests::Process::spawn(rank("deadlocks").arg("threads-send-later"));
    for layout in [Layout::Shm, Layout::Tcp] {
        let jobs = cases.map(|(size, case)| spawn_all(&mut ranks(layout, size, case)));
        finish_all(jobs.into_iter().flatten()).iter().for_each(|it| _ = it.assert_success());
    }
    alone.finish().assert_success();
}

#[test]
fn one_that_is_only_likely_gets_one_warning() {
    Layout::each(|layout| {
        let job =
            ScriptedJob::of(commands("deadlocks", layout, 3), &[], &["threads-send-on-cue"; 3]);
        eventually("a rank warns", || {
            job.ranks.iter().any(|it| it.stderr().contains("deadlock is likely"))
        });
        let stderr = String::from_iter(job.finish().iter().map(|it| &*it.assert_success().stderr));
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(stderr.contains(&format!("rank 2 waits in recv(rank 0, tag 0) {AT}")), "{stderr}");
    });
}

#[test]
fn under_an_operation_timeout_no_rank_blames_itself() {
    // The first rank's limit passes first, and the others are told of that.
    for (size, case) in [(3, "cycle"), (2, "wrong-tag"), (2, "large-sends"), (4, "large-sum")] {
        Layout::each(|layout| {
            let mut commands = ranks(layout, size, case);
            commands.iter_mut().for_each(|command| _ = command.env("DIST_OP_TIMEOUT", "50"));
            commands[0].env("DIST_OP_TIMEOUT", "3");
            for (rank, finished) in finish_all(spawn_all(&mut commands)).iter().enumerate() {
                let culprit = finished.assert_error(&kind("Timeout")).errors()[0].culprit();
                assert!(culprit.is_some_and(|culprit| culprit != rank), "rank {rank}: {finished}");
            }
        });
    }
}

/// The test runner's own threads could act, for all that the library knows.
#[test]
fn ranks_that_are_threads_of_a_test_time_out_and_name_each_other() {
    let culprits = World::new(2).timeout(std::time::Duration::from_secs(3)).threads(|world| {
        let error = world.recv_vec::<u8>(1 - world.rank(), 0).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout { .. }), "{error}");
        error.culprit()
    });
    assert_eq!(culprits, [Some(Some(1)), Some(Some(0))]);
}
