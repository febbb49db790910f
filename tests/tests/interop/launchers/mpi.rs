//! Joining under Open MPI's mpirun (PMIx) and MPICH's mpiexec (PMI-1). Version 4 of each is Debian's.

use std::process::Command;

use dist_tests::joining::free_port;

use super::torchrun::torchrun;
use super::{
    THEN_MPI4PY, assert_conforms, assert_gives_up, assert_joins, assert_refuses_a_ranks_child,
    assert_scenario_sums, launch,
};
use crate::peers::{launcher, need, peer_path, system_path};

pub fn open_mpi(version: u8) -> Option<Command> {
    let path =
        if version == 5 { peer_path("ompi5", "mpirun") } else { system_path("mpirun.openmpi") };
    let mut mpirun = launcher(path?);
    mpirun.args(["--oversubscribe", "-n", "3"]);
    Some(mpirun)
}

pub fn hydra(version: u8, options: &[&str]) -> Option<Command> {
    let path =
        if version == 5 { peer_path("mpich5", "mpiexec") } else { system_path("mpiexec.hydra") };
    let mut mpiexec = launcher(path?);
    mpiexec.args(options).args(["-n", "3"]);
    Some(mpiexec)
}

fn rendezvous() -> String {
    format!("tcp://127.0.0.1:{}", free_port())
}

#[test]
fn open_mpi_5() {
    // The system's libpmix would join too, but mpirun would complain of it.
    let job = assert_joins(&mut need!(open_mpi(5)));
    assert!(!job.stderr.contains("PMIX ERROR"), "{job}");
}

#[test]
fn mpich_5() {
    assert_joins(&mut need!(hydra(5, &[])));
}

#[test]
#[ignore = "--full"]
fn a_ranks_child_is_refused() {
    for launcher in
        [open_mpi(5), hydra(5, &[]), hydra(5, &["-pmi-port"]), torchrun(3, &["--standalone"])]
    {
        assert_refuses_a_ranks_child(&mut need!(launcher));
    }
}

#[test]
#[ignore = "--full"]
fn open_mpi_4() {
    assert_joins(&mut need!(open_mpi(4)));
}

#[test]
#[ignore = "--full"]
fn mpich_4() {
    assert_joins(&mut need!(hydra(4, &[])));
}

#[test]
#[ignore = "--full"]
fn mpich_on_a_pmi_port() {
    for version in [4, 5] {
        assert_joins(&mut need!(hydra(version, &["-pmi-port"])));
    }
    // Only PMI knows the size, even when ranks meet elsewhere.
    let mut mpiexec = need!(hydra(5, &["-pmi-port"]));
    assert_scenario_sums(mpiexec.env("DIST_RENDEZVOUS", rendezvous()), &["join-twice"], 3, 2);
}

#[test]
#[ignore = "--full"]
fn mpich_on_two_uneven_nodes() {
    for version in [4, 5] {
        let hosts = ["-launcher", "fork", "-hosts", "127.0.0.1:1,127.0.0.2:2"];
        assert_joins(&mut need!(hydra(version, &hosts)));
    }
}

#[test]
#[ignore = "--full"]
fn pmi_and_pmix_conform() {
    for version in [4, 5] {
        assert_conforms(&mut need!(hydra(version, &[])));
        assert_conforms(&mut need!(open_mpi(version)));
    }
}

#[test]
#[ignore = "--full"]
fn a_process_can_join_again() {
    for version in [4, 5] {
        assert_scenario_sums(&mut need!(hydra(version, &[])), &["join-twice"], 3, 2);
        assert_scenario_sums(&mut need!(open_mpi(version)), &["join-twice"], 3, 2);
    }
}

#[test]
#[ignore = "--full"]
fn a_second_program_in_a_rank_is_told_that_pmi_is_spent() {
    let mut mpiexec = need!(hydra(5, &[]));
    let job = launch(mpiexec.args(["sh", "-c", r#""$0" "$1" && "$0" "$1""#]), &["join-sum"]);
    job.assert_failure().assert_stderr("set DIST_RENDEZVOUS");
}

#[test]
#[ignore = "--full"]
fn an_absent_rank_ends_the_wait() {
    assert_gives_up(&mut need!(hydra(5, &[])), "PMI cannot tell which one is missing");
    for version in [4, 5] {
        assert_gives_up(&mut need!(open_mpi(version)), "rank 1 of 3 never joined");
    }
}

#[test]
#[ignore = "--full"]
fn pmi_can_be_left_for_mpi_init() {
    let cases = [
        ("mpich5", need!(hydra(5, &[])), ("DIST_RENDEZVOUS", rendezvous())),
        ("ompi5", need!(open_mpi(5)), ("DIST_PMI", "off".into())),
    ];
    for (name, mut mpiexec, (variable, value)) in cases {
        mpiexec
            .env(variable, value)
            .args(["sh", "-c", THEN_MPI4PY])
            .arg(need!(peer_path(name, "python")));
        let job = assert_joins(&mut mpiexec);
        assert_eq!(job.stdout.matches("mpi sum 3").count(), 3, "{job}");
    }
}

#[test]
#[ignore = "--full"]
fn mpiexec_inside_torchrun_warns_until_it_is_chosen() {
    let nested = || {
        let mut torchrun = torchrun(1, &["--standalone"])?;
        torchrun.arg(peer_path("mpich5", "mpiexec")?).args(["-n", "3"]);
        Some(torchrun)
    };
    assert_scenario_sums(&mut need!(nested()), &["join-sum"], 1, 3)
        .assert_stderr("set DIST_LAUNCHER=hydra");
    assert_joins(need!(nested()).env("DIST_LAUNCHER", "hydra"));
}

fn prterun() -> Option<Command> {
    let mut prterun = launcher(peer_path("ompi5", "prterun")?);
    prterun.args(["--allow-run-as-root", "--map-by", ":oversubscribe", "-n", "3"]);
    Some(prterun)
}

#[test]
fn prterun_gives_its_size_only_through_pmix() {
    let job = assert_scenario_sums(&mut need!(prterun()), &["join-twice"], 3, 2);
    assert!(!job.stderr.contains("PMIX ERROR"), "{job}");
    assert_scenario_sums(
        need!(prterun()).env("DIST_RENDEZVOUS", rendezvous()),
        &["join-twice"],
        3,
        2,
    );
}

#[test]
fn a_lone_process_of_prterun_may_start_its_own_ranks() {
    let mut prterun = launcher(need!(peer_path("ompi5", "prterun")));
    let job =
        launch(prterun.args(["--allow-run-as-root", "-n", "1"]), &["become-launch", "ranks=2"]);
    job.assert_success().assert_stdout("1/2 sum 3");
}

#[test]
#[ignore = "--full"]
fn intel_mpi() {
    let mut mpiexec = launcher(need!(peer_path("impi", "mpiexec.hydra")));
    assert_joins(mpiexec.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-n", "3"]));
}

/// Flux offers PMI-1 without hydra's other variables.
#[test]
fn plain_pmi_in_a_batch_script() {
    let mut mpiexec = need!(hydra(5, &[]));
    mpiexec.args([
        "env",
        "-u",
        "MPI_LOCALRANKID",
        "-u",
        "MPI_LOCALNRANKS",
        "SLURM_PROCID=0",
        "SLURM_JOB_ID=7",
    ]);
    assert_joins(&mut mpiexec);
}
