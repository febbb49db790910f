//! Runs the tutorial's finished program with the tutorial's commands, and compares each result with
//! the one that the page shows. The harness sets the deadline, and kills whatever a job leaves.

use dist_tests::{Finished, command, run, supervised};

const PAGE: &str = include_str!("../../../docs/tutorial.md");
const PROGRAM: &str = env!("CARGO_BIN_EXE_tutorial");

/// Checks that the job succeeded, and that `ranks` ranks ended with the page's last result.
#[track_caller]
fn assert_result(job: &Finished, ranks: usize) {
    let shown = PAGE.lines().rev().find_map(|line| line.split_once(" rank(s): y = "));
    let (_, result) = shown.expect("the page shows a result");
    job.assert_success().assert_stdout(&format!("{ranks} rank(s): y = {result}\n"));
}

#[test]
fn any_number_of_ranks_gives_the_result_on_the_page() {
    assert_result(&run(&mut command(PROGRAM)), 1);
    for ranks in [3, 4] {
        assert_result(&run(supervised(&format!("-n {ranks}")).arg(PROGRAM)), ranks);
    }
}

#[test]
fn the_survivors_of_a_kill_give_the_same_result() {
    for backend in ["shm", "tcp"] {
        // Before the first step, midway, and before the last.
        for step in ["0", "10", "19"] {
            let mut job = supervised("-n 4 --min-ranks 2");
            let job = run(job.args([PROGRAM, step]).env("DIST_BACKEND", backend));
            assert_result(&job, 3);
            job.assert_stderr("SIGKILL");
        }
    }
}

#[test]
fn without_min_ranks_the_supervisor_reports_the_kill_as_a_failure() {
    run(supervised("-n 4").args([PROGRAM, "10"])).assert_code(128 + 9);
}
