//! Our ranks under other systems' launchers, and the checks that all of them must pass.

mod elastic;
mod mlx;
pub mod mpi;
pub mod slurm;
mod supervisor;
pub mod torchrun;

use std::process::Command;

use dist_tests::joining::assert_sums;
use dist_tests::{Finished, Process, rank_path, run};

/// For `sh -c SCRIPT PYTHON PROGRAM ARG`: our program, and then one that needs PMI to be unused.
const THEN_MPI4PY: &str = r#""$1" "$2" && exec "$0" -c 'from mpi4py import MPI; print(f"mpi sum {MPI.COMM_WORLD.allreduce(1)}")'"#;

/// Has `launcher` start a scenario of the rank program, and waits for it to end.
#[track_caller]
fn launch(launcher: &mut Command, scenario: &[&str]) -> Finished {
    run(launcher.arg(rank_path()).args(scenario))
}

/// Checks that the ranks which `launcher` starts form one world of 3 and get the right sum.
#[track_caller]
fn assert_joins(launcher: &mut Command) -> Finished {
    assert_scenario_sums(launcher, &["join-sum"], 3, 1)
}

/// Checks that each of `size` ranks prints the right sum `times`.
#[track_caller]
fn assert_scenario_sums(
    launcher: &mut Command,
    scenario: &[&str],
    size: usize,
    times: usize,
) -> Finished {
    let job = launch(launcher, scenario);
    assert_sums(&job.assert_success().to_string(), size, times);
    job
}

/// Checks that a program which one of 3 ranks runs is refused, long before joining would time out.
#[track_caller]
fn assert_refuses_a_ranks_child(launcher: &mut Command) {
    let program = rank_path();
    let scenario = ["join-and-run", program.to_str().unwrap(), "join-sum"];
    let job = assert_scenario_sums(launcher.env("DIST_INIT_TIMEOUT", "600"), &scenario, 3, 1);
    assert!(job.to_string().contains("DIST_LAUNCHER=none"), "{job}");
}

/// Checks that the launcher's own exchange passes the conformance suite on 3 ranks.
#[track_caller]
fn assert_conforms(launcher: &mut Command) {
    let job = launch(launcher, &["join-conformance"]);
    assert_eq!(job.assert_success().stdout.matches("of 3 conforms").count(), 3, "{job}");
}

/// Checks that when rank 1 stays away, another gives up at its deadline and says `message`.
#[track_caller]
fn assert_gives_up(launcher: &mut Command, message: &str) {
    launcher.env("DIST_INIT_TIMEOUT", "5").arg(rank_path()).args(["join-without", "1"]);
    let job = Process::spawn(launcher);
    job.wait_for_line(message);
}
