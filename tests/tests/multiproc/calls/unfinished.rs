//! A rank that ends with something undone says so, once.

use dist_tests::layout::Layout;
use dist_tests::{distworld_run, run};

/// Runs the scenario to an end by returning and by `process::exit`. It must succeed, with a warning that
/// has all of `parts` and a line of the scenario, or with none if there are no parts.
fn check(what: &str, peer_timeout: &str, parts: &[&str]) {
    Layout::each(|layout| {
        for ending in ["return", "exit"] {
            let mut job = distworld_run(2);
            job.args(["calls-unfinished", what, ending]).envs([layout.variable()]);
            let job = run(job.env("DIST_PEER_TIMEOUT", peer_timeout));
            assert_eq!(job.assert_success().stderr.lines().count(), parts.len().min(1), "{job}");
            for part in parts {
                job.assert_stderr(part).assert_stderr("calls/unfinished.rs:");
            }
        }
    });
}

#[test]
fn messages_that_were_never_received() {
    check("message", "30", &["rank 1 closed", "tag 7 that rank 0 sent"]);
}

#[test]
fn a_dropped_send_arrives_or_its_sender_says_what_it_gave_up() {
    check("late", "30", &[]);
    check("given-up", "3", &["rank 0 closed", "gave up send(rank 1, tag 7)"]);
}

#[test]
fn a_collective_that_only_one_rank_called() {
    check("collective", "3", &["rank 0 closed", "gave up all_reduce #1"]);
    check("lonely-collective", "30", &["rank 0 closed", "all_reduce #1", "rank 1 on"]);
}
