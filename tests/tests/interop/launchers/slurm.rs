//! Joining under a real Slurm, which `cargo xtask interop` starts on loopback.

use std::ffi::OsStr;
use std::process::Command;

use dist_tests::joining::assert_sums;
use dist_tests::{rank_path, run, skip};

use super::{THEN_MPI4PY, assert_conforms, assert_gives_up, assert_joins, assert_scenario_sums};
use crate::peers::{launcher, need, peer_path, system_path};

fn in_cluster(program: impl AsRef<OsStr>, args: &[&str]) -> Option<Command> {
    let Some(conf) = std::env::var_os("INTEROP_SLURM_CONF") else {
        skip("no local Slurm is running; `cargo xtask interop` starts one");
        return None;
    };
    let mut command = launcher(program);
    command.env("SLURM_CONF", conf).args(args);
    Some(command)
}

pub fn srun(args: &[&str]) -> Option<Command> {
    in_cluster("srun", args)
}

/// Runs `launch` and then `rank join-sum` as a batch script with 3 tasks, and returns its output.
fn sbatch(launch: &[&OsStr]) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("job.sh");
    std::fs::write(&script, "#!/bin/sh\nexec \"$@\"\n").unwrap();
    let mut sbatch = in_cluster("sbatch", &["--wait", "-n3", "--output=output"])?;
    let job =
        run(sbatch.current_dir(&folder).arg(script).args(launch).arg(rank_path()).arg("join-sum"));
    let output = std::fs::read_to_string(folder.path().join("output")).unwrap_or_default();
    assert!(job.status.success(), "{job}{output}");
    Some(output)
}

#[test]
fn no_plugin() {
    assert_scenario_sums(&mut need!(srun(&["--mpi=none", "-n4"])), &["join-sum"], 4, 1);
}

#[test]
#[ignore = "--full"]
fn every_plugin_joins_and_conforms() {
    for plugin in ["--mpi=none", "--mpi=pmi2", "--mpi=pmix"] {
        assert_joins(&mut need!(srun(&[plugin, "-n3"])));
        assert_conforms(&mut need!(srun(&[plugin, "-n3"])));
        assert_scenario_sums(&mut need!(srun(&[plugin, "-n3"])), &["join-twice"], 3, 2);
    }
}

/// The nodes' names do not resolve, and rank 0 is not on the first of them.
#[test]
#[ignore = "--full"]
fn two_nodes_with_no_plugin() {
    let placed = [
        "--mpi=none",
        "--partition=pair",
        "-n3",
        "--distribution=arbitrary",
        "--nodelist=label..b,label..a,label..a",
    ];
    let job = assert_joins(need!(srun(&placed)).env("DIST_KEY", "secret"));
    assert!(!job.stderr.contains("without a key"), "{job}");
    assert_joins(&mut need!(srun(&placed))).assert_stderr("without a key");
}

#[test]
#[ignore = "--full"]
fn two_nodes_with_pmi() {
    assert_joins(&mut need!(srun(&["--mpi=pmi2", "--partition=pair", "-N2", "-n3"])));
}

#[test]
#[ignore = "--full"]
fn pmi_can_be_left_for_mpi_init() {
    let mut srun = need!(srun(&["--mpi=pmi2", "-n3", "sh", "-c", THEN_MPI4PY]));
    let job = assert_joins(srun.env("DIST_PMI", "off").arg(need!(peer_path("mpich5", "python"))));
    assert_eq!(job.stdout.matches("mpi sum 3").count(), 3, "{job}");
}

#[test]
#[ignore = "--full"]
fn an_absent_rank_is_named() {
    for plugin in ["--mpi=none", "--mpi=pmix"] {
        assert_gives_up(&mut need!(srun(&[plugin, "-n3"])), "rank 1 of 3 never joined");
    }
}

#[test]
#[ignore = "--full"]
fn a_batch_script_or_salloc_shell_is_no_rank() {
    assert_sums(&need!(sbatch(&[])), 1, 1);
    assert_scenario_sums(&mut need!(in_cluster("salloc", &["-n3"])), &["join-sum"], 1, 1);
}

#[test]
#[ignore = "--full"]
fn launchers_inside_sbatch() {
    assert_sums(&need!(sbatch(&["srun".as_ref()])), 3, 1);
    for (launcher, options) in
        [("mpirun.openmpi", &["--oversubscribe", "-n", "3"][..]), ("mpiexec.hydra", &["-n", "3"])]
    {
        let launcher = need!(system_path(launcher));
        let words: Vec<_> =
            [launcher.as_os_str()].into_iter().chain(options.iter().map(OsStr::new)).collect();
        assert_sums(&need!(sbatch(&words)), 3, 1);
    }
}

#[test]
#[ignore = "--full"]
fn torchrun_inside_srun() {
    let mut srun = need!(srun(&["-n1"]));
    srun.arg(need!(peer_path("torch-2.14", "torchrun")));
    assert_joins(srun.args([
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
        "--no-python",
    ]));
}

#[test]
#[ignore = "--full"]
fn srun_inside_mpirun_warns_until_it_is_chosen() {
    let nested = || in_cluster(system_path("mpirun.openmpi")?, &["-n", "1", "srun", "-n3"]);
    assert_scenario_sums(&mut need!(nested()), &["join-sum"], 1, 3)
        .assert_stderr("set DIST_LAUNCHER=slurm");
    assert_joins(need!(nested()).env("DIST_LAUNCHER", "slurm"));
}
