//! Finds the peers' programs. Each call gives `None`, having said why, if the peer is absent.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use dist_tests::joining::assert_sums;
use dist_tests::{Finished, command, rank_path, run, skip};

/// Returns from the calling test if its peer is absent.
macro_rules! need {
    ($peer:expr) => {
        match $peer {
            Some(found) => found,
            None => return,
        }
    };
}
pub(crate) use need;

/// A program of one of the peers `ompi5`, `mpich5`, `mlx` and `torch`.
pub fn peer_path(peer: &str, program: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("PEERS");
    let folder = folder.map_or_else(|| std::env::temp_dir().join("dist-peers"), PathBuf::from);
    present(folder.join(peer).join("bin").join(program))
}

/// A program that a Debian package installs.
pub fn system_path(program: &str) -> Option<PathBuf> {
    present(Path::new("/usr/bin").join(program))
}

fn present(path: PathBuf) -> Option<PathBuf> {
    if !path.exists() {
        skip(format!("{} is absent; `cargo xtask interop` installs it", path.display()));
        return None;
    }
    Some(path)
}

/// A command for a peer's program.
pub fn peer(peer: &str, program: &str) -> Option<Command> {
    peer_path(peer, program).map(launcher)
}

/// A command whose ranks give up before the harness does, so that a failure shows their reasons.
pub fn launcher(program: impl AsRef<OsStr>) -> Command {
    let mut command = command(program);
    command.env("DIST_INIT_TIMEOUT", "45");
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command
}

/// Has `launcher` start a scenario of the rank program, and waits for it to end.
#[track_caller]
pub fn launch(launcher: &mut Command, scenario: &[&str]) -> Finished {
    run(launcher.arg(rank_path()).args(scenario))
}

/// Checks that the ranks which `launcher` starts form one world of 3 and get the right sum.
#[track_caller]
pub fn assert_joins(launcher: &mut Command) -> Finished {
    assert_scenario_sums(launcher, &["join-sum"], 3, 1)
}

/// Checks that each of `size` ranks prints the right sum `times`.
#[track_caller]
pub fn assert_scenario_sums(
    launcher: &mut Command,
    scenario: &[&str],
    size: usize,
    times: usize,
) -> Finished {
    let job = launch(launcher, scenario);
    assert_sums(&job.assert_success().to_string(), size, times);
    job
}

/// Checks that the launcher's own exchange passes the conformance suite on 3 ranks.
#[track_caller]
pub fn assert_conforms(launcher: &mut Command) {
    let job = launch(launcher, &["join-conformance"]);
    assert_eq!(job.assert_success().stdout.matches("of 3 conforms").count(), 3, "{job}");
}

/// Checks that when rank 1 stays away, another gives up at its deadline and says `message`.
#[track_caller]
pub fn assert_gives_up(launcher: &mut Command, message: &str) {
    launcher.env("DIST_INIT_TIMEOUT", "5").arg(rank_path()).args(["join-without", "1"]);
    let job = dist_tests::Process::spawn(launcher);
    job.wait_for_line(message);
}
