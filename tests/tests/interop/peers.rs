//! Finds the peers' programs. Each call gives `None`, having said why, if the peer is absent.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use dist_tests::{command, skip};
use rustix::process::geteuid;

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

/// A program of one of the peers `ompi5`, `mpich5`, `mlx`, `torch-2.13`, `torch-2.14` and `safetensors`.
pub fn peer_path(peer: &str, program: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("PEERS").map_or_else(default_folder, PathBuf::from);
    present(folder.join(peer).join("bin").join(program))
}

/// Where `cargo xtask interop` left the peers, for a test that is run without it.
fn default_folder() -> PathBuf {
    let folder = std::env::temp_dir().join("dist-peers");
    // Anybody can take that name, and the tests run the programs in it.
    let is_ours = |found: Metadata| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o002 == 0
    };
    assert!(
        folder.symlink_metadata().map_or(true, is_ours),
        "{} is a link, another user's, or open to all; set PEERS to a folder of your own",
        folder.display()
    );
    folder
}

/// A program that a Debian package installs.
pub fn system_path(program: &str) -> Option<PathBuf> {
    present(Path::new("/usr/bin").join(program))
}

/// An example or a package from outside the workspace, whose path `cargo xtask interop` puts in `variable`.
pub fn built_example(variable: &str) -> Option<PathBuf> {
    let program = std::env::var_os(variable).map(PathBuf::from);
    if program.is_none() {
        skip(format!("{variable} is unset; `cargo xtask interop` builds what it names"));
    }
    program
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
