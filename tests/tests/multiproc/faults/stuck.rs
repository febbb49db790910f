//! A live rank never makes the call.

use std::time::Duration;

use dist_tests::errors::blame;
use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::{Signal, distworld, distworld_path, eventually, run};
use serde_json::{Value, json};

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
    // Building it must not count against the ranks' deadline.
    distworld_path();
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
            "others wait most for rank 2: it holds up 4 ranks",
        ]);
        job.ranks[3].signal(Signal::STOP);
        shows(&["rank 3 did not answer", "ranks 0, 1 wait in"]);
        job.ranks[3].signal(Signal::CONT);
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn where_gives_all_of_it_to_programs() {
    // Building it must not count against the ranks' deadline.
    distworld_path();
    Layout::each(|layout| {
        let scripts = ["sum recv:1 barrier", "sum cue send:0 barrier recv:2", "sum send:1 barrier"];
        let job = ScriptedJob::start(layout, &[], &scripts);
        let mut world = Value::Null;
        eventually("ranks 0 and 2 wait, and rank 1 has a message", || {
            let report =
                run(distworld().args(["where", "--json", &job.ranks[0].pid().to_string()]));
            let mut report: Value = serde_json::from_str(&report.assert_success().stdout).unwrap();
            world = report["worlds"][0].take();
            let states = [0, 1, 2].map(|rank| &world["ranks"][rank]["state"]);
            states == ["waiting", "running", "waiting"] && world["ranks"][1]["unmatched_count"] == 1
        });
        let (ranks, communicator) = (&world["ranks"], &world["communicators"][0]);
        assert_eq!(world["most_awaited"], json!({ "rank": 1, "by": 2 }));
        assert_eq!(ranks[2]["pid"], job.ranks[2].pid());
        let call = &ranks[2]["calls"][0];
        assert_eq!([&call["call"], &call["waiter"]], ["barrier #2", "thread"]);
        assert_eq!(
            [&call["waits_for"], &call["communicator"]],
            [&json!([0, 1]), &communicator["id"]]
        );
        let message = &ranks[1]["unmatched"][0];
        assert_eq!([&message["from"], &message["tag"]], [2, 0]);
        let recent = ranks[2]["recent"].as_array().unwrap().iter().map(|it| &it["call"]);
        assert_eq!(
            Vec::from_iter(recent),
            ["all_reduce(1000 x f32, sum)", "send(rank 1, tag 0)", "barrier()"]
        );
        let difference = &communicator["first_difference"];
        assert_eq!(
            [&difference["collective"], &difference["sides"][1]["ranks"]],
            [&json!(2), &json!([0, 1])]
        );
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}
