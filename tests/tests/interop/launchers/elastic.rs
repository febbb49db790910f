//! Spawning and shrinking under other launchers.

use std::process::Command;

use dist_tests::shrink::ready_pid;
use dist_tests::{Process, Signal, rank_path, send_signal};

use super::launch;
use super::mlx::mlx_launch;
use super::mpi::{hydra, open_mpi};
use super::slurm::srun;
use super::torchrun::torchrun;
use crate::peers::need;

/// Each child checks that none of the launcher's variables reached it.
#[track_caller]
fn assert_spawns(launcher: &mut Command) {
    let job = launch(launcher, &["spawn", "2", "nested"]);
    assert_eq!(job.assert_success().stdout.matches("parent of 2").count(), 3, "{job}");
}

#[track_caller]
fn assert_survivors_go_on(launcher: &mut Command) {
    let job = Process::spawn(launcher.arg(rank_path()).args(["survive", "2"]));
    job.wait_for_lines("is ready", 3);
    send_signal(ready_pid(&job, 0), Signal::KILL);
    job.finish().assert_stdout("0 of [1, 2]").assert_stdout("1 of [1, 2]");
}

#[test]
fn ranks_of_mpich_spawn() {
    assert_spawns(&mut need!(hydra(5, &[])));
}

#[test]
#[ignore = "--full"]
fn ranks_of_other_launchers_spawn() {
    assert_spawns(&mut need!(hydra(4, &[])));
    [4, 5].into_iter().filter_map(open_mpi).for_each(|mut mpirun| assert_spawns(&mut mpirun));
    assert_spawns(&mut need!(torchrun(3, &["--standalone"])));
    assert_spawns(&mut need!(mlx_launch("ring", 3, "--starting-port")));
}

#[test]
#[ignore = "--full"]
fn slurm_tasks_spawn_and_survive() {
    for plugin in ["--mpi=none", "--mpi=pmi2", "--mpi=pmix"] {
        assert_spawns(&mut need!(srun(&[plugin, "-n3"])));
        assert_survivors_go_on(&mut need!(srun(&[plugin, "-n3", "--kill-on-bad-exit=0"])));
    }
}

#[test]
#[ignore = "--full"]
fn open_mpi_can_let_survivors_go_on() {
    assert_survivors_go_on(need!(open_mpi(5)).args(["--runtime-options", "recoverable"]));
    assert_survivors_go_on(need!(open_mpi(4)).arg("--enable-recovery"));
}
