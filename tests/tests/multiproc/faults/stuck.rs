//! A live rank never makes the call.

use std::time::Duration;

use dist_tests::errors::blame;
use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::{Signal, distworld, eventually, run};

#[test]
fn an_operation_timeout_lists_who_is_missing() {
    Layout::each(|layout| {
        let scripts = ["cue sum", "cue cue", "cue sum", "cue sum", "cue cue"];
        let job = ScriptedJob::start(layout, &[("DIST_OP_TIMEOUT", "3")], &scripts);
        let timeout = blame("Timeout", 1).with("after_ms", 3000);
        let delay = job.assert_blamed([0, 2, 3], &timeout, job.cue(0..5));
        assert!(delay >= Duration::from_secs(3), "it timed out after only {delay:?}");
        job.failure(0).assert(&timeout.with("missing", [1, 4]));
    });
}

#[test]
fn an_operation_timeout_names_the_sender_that_a_receive_waits_for() {
    Layout::each(|layout| {
        let job = ScriptedJob::start(
            layout,
            &[("DIST_OP_TIMEOUT", "0.5")],
            &["cue recv:2", "cue", "cue"],
        );
        job.assert_blamed([0], &blame("Timeout", 2), job.cue([0]));
    });
}

#[test]
fn where_shows_every_rank_and_disturbs_none() {
    Layout::each(|layout| {
        let scripts = ["sum sum", "sum sum", "sum cue send:4 sum", "sum sum", "sum recv:2 sum"];
        let job = ScriptedJob::start(layout, &[], &scripts);
        let shows = |lines: &[&str]| {
            eventually(&format!("the report has {lines:?}"), || {
                let report = run(distworld().args(["where", &job.ranks[1].pid().to_string()]));
                lines.iter().all(|line| report.assert_success().stdout.contains(line))
            });
        };
        shows(&[
            "ranks 0, 1, 3 wait in all_reduce #2 at tests/src/bin/rank/faults.rs:",
            "rank 2 last finished #1",
            "rank 4 waits in recv(rank 2, tag 0) at",
            "#1 all_reduce(1000 x f32, sum) at",
        ]);
        job.ranks[3].signal(Signal::STOP);
        shows(&["rank 3 did not answer", "ranks 0, 1 wait in"]);
        job.ranks[3].signal(Signal::CONT);
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}
