//! `distworld where` finds the world that is meant, or says why it cannot.

use dist_tests::{
    Finished, Process, Signal, distworld, distworld_path, eventually, is_stopped, rank_path, run,
};

use super::{ready, scenario};

fn ask(pid: u32) -> Finished {
    run(distworld().args(["where", &pid.to_string()]))
}

#[track_caller]
fn assert_shows(pid: u32, text: &str) {
    eventually(&format!("`where` shows {text:?}"), || {
        ask(pid).assert_success().stdout.contains(text)
    });
}

#[test]
fn it_finds_the_ranks_below_a_supervisor() {
    let job = Process::spawn(&mut scenario("-n 3", "supervised-stuck"));
    ready(&job, 3);
    assert_shows(job.pid(), "ranks 0, 2 wait in barrier #1 at tests/src/bin/rank/");
}

#[test]
fn it_passes_over_the_supervisors_own_world() {
    let mut command = distworld();
    command.args(["run", "-n", "2"]).arg(distworld_path()).args(["run", "-n", "2"]);
    let job = Process::spawn(command.arg(rank_path()).arg("supervised-stuck"));
    ready(&job, 4);
    assert_shows(job.pid(), "ranks 0, 2, 3 wait in barrier");
}

#[test]
fn a_rank_that_has_spawned_answers_for_its_own_world() {
    let job = Process::spawn(&mut scenario("-n 3", "supervised-stuck parent"));
    let root = job.wait_for_pids("root ", 1)[0];
    assert_shows(root, "ranks 0, 2 wait in barrier");
}

#[test]
fn ranks_that_cannot_answer_are_told_from_no_ranks() {
    let job = Process::spawn(&mut scenario("-n 2", "supervised-stuck"));
    let ranks = ready(&job, 2);
    job.signal(Signal::TSTP);
    eventually("the ranks are stopped", || ranks.iter().all(|&pid| is_stopped(pid)));
    ask(job.pid()).assert_code(1).assert_stderr("is a rank, but does not answer");

    let job = Process::spawn(&mut scenario("-n 2", "idle"));
    ready(&job, 2);
    ask(job.pid()).assert_code(1).assert_stderr("nor any that it started is a rank");
}
