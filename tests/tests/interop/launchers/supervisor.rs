//! Our supervisor above PyTorch, and below other launchers.

use std::process::Command;

use dist_tests::{Finished, distworld, distworld_path, rank_path, run};

use super::torchrun::torchrun;
use crate::peers::{need, peer, peer_path};

const TORCH_SUM: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/launchers/torch_sum.py");

fn run_pytorch(flags: &[&str], args: &[&str]) -> Option<Finished> {
    let mut command = distworld();
    command.args(["run", "-n", "2"]).args(flags).arg(peer_path("torch-2.14", "python")?);
    let job = run(command.arg(TORCH_SUM).args(args).env("GLOO_SOCKET_IFNAME", "lo"));
    let expected = ["torch sum 3 on local rank 0", "torch sum 3 on local rank 1"];
    assert_eq!(job.assert_success().sorted_lines(), expected);
    Some(job)
}

#[test]
fn an_unmodified_pytorch_program_runs() {
    run_pytorch(&[], &[]);
}

#[test]
#[ignore = "--full"]
fn a_pytorch_program_is_restarted() {
    need!(run_pytorch(&["--max-restarts", "1"], &["--fail-once"])).assert_stderr("restart 1 of 1");
}

/// `launcher` starts two tasks, and each is a supervisor of two ranks.
#[track_caller]
fn assert_one_world(launcher: &mut Command) {
    launcher.arg(distworld_path()).args(["run", "-n", "2"]).arg(rank_path()).arg("become-init");
    let job = run(launcher);
    assert_eq!(job.assert_success().stdout.matches("/4 sum 10 ").count(), 4, "{job}");
}

#[test]
fn supervisors_under_open_mpi_form_one_world() {
    assert_one_world(need!(peer("ompi5", "mpirun")).args(["--oversubscribe", "-n", "2"]));
}

#[test]
fn supervisors_under_hydra_form_one_world() {
    assert_one_world(need!(peer("mpich5", "mpiexec")).args(["-n", "2"]));
}

#[test]
#[ignore = "--full"]
fn supervisors_under_torchrun_form_one_world() {
    assert_one_world(&mut need!(torchrun(2, &["--standalone"])));
}
