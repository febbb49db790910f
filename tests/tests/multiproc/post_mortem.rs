//! When a job fails, one report shows what each rank did last.

use dist_tests::layout::Layout;
use dist_tests::unsupervised::commands;
use dist_tests::{distworld_run, finish_all, run, spawn_all};

const HEADING: &str = "what the ranks did last:";
const FIRST_SUM: &str = "#1 all_reduce(3 x f32, sum) at tests/src/bin/rank/deadlocks.rs:";

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert_eq!(text.matches(HEADING).count(), 1, "{text}");
    let post_mortem = text.split_once(HEADING).unwrap().1;
    parts.iter().for_each(|part| assert!(post_mortem.contains(part), "no {part:?} in {text}"));
}

/// The same is shown in the supervisor's report, and by one rank of a job that has none.
fn check(case: &str, parts: &[&str]) {
    Layout::each(|layout| {
        let job = run(distworld_run(4).args(["deadlocks", case]).envs([layout.variable()]));
        assert_has(&job.assert_failure().stderr, parts);
        assert!(job.stderr.rsplit("distworld: ").next().unwrap().contains(HEADING), "{job}");

        let mut ranks = commands("deadlocks", layout, 4);
        ranks.iter_mut().for_each(|command| _ = command.arg(case));
        assert_has(
            &String::from_iter(finish_all(spawn_all(&mut ranks)).into_iter().map(|it| it.stderr)),
            parts,
        );
    });
}

#[test]
fn a_rank_that_left_early_is_shown_too() {
    let last = format!("rank 2 (exited): {FIRST_SUM}");
    let difference = "first differ at collective #2 of a communicator of 4";
    check("leaves", &[difference, "did not call it", &last, "then send(rank 0, tag 6) at"]);
}

#[test]
fn it_shows_the_first_call_in_which_ranks_differ() {
    check(
        "disagrees",
        &["first differ at collective #2", "rank 2 called all_reduce(5 x f32, sum) at", FIRST_SUM],
    );
}

#[test]
fn a_deadlock_has_one() {
    check("cycle", &["rank 0: recv(rank 1, tag 0) at", "rank 3: recv(rank 0, tag 0) at"]);
}

#[test]
fn the_supervisor_asks_the_ranks_that_have_noticed_nothing() {
    Layout::each(|layout| {
        let job = run(distworld_run(4).args(["deadlocks", "gives-up"]).envs([layout.variable()]));
        let parts = [
            &format!("ranks 1, 3: {FIRST_SUM}"),
            "then recv(rank 2, tag 6) at",
            "rank 2 (exited): #1",
        ];
        assert_has(&job.assert_code(3).stderr, &parts);
    });
}
