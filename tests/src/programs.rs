//! Finds the project's programs, and makes commands that see no launcher.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, PoisonError};

const LAUNCHER_PREFIXES: &[&str] = &[
    "DIST_",
    "TORCHELASTIC_",
    "MASTER_",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "MPI_",
    "HYDRA_",
    "MLX_",
    "JACCL_",
];
const LAUNCHER_NAMES: &[&str] = &["RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"];

/// A command with no input, whose environment has no launcher's variables and none of ours.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if LAUNCHER_NAMES.contains(&&*text) || LAUNCHER_PREFIXES.iter().any(|p| text.starts_with(p))
        {
            command.env_remove(&name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// A [`command`] for the `distworld` program.
pub fn distworld() -> Command {
    command(distworld_path())
}

/// `distworld run -n RANKS -- RANK_PROGRAM`, to which the caller adds a scenario.
pub fn distworld_run(ranks: usize) -> Command {
    let mut command = distworld();
    command.args(["run", "-n", &ranks.to_string(), "--"]).arg(rank_path());
    command
}

/// A [`command`] for one scenario of the rank program, with no launcher.
pub fn rank(scenario: &str) -> Command {
    let mut command = command(rank_path());
    command.arg(scenario);
    command
}

/// The rank program, `src/bin/rank`, which cargo builds before this package's tests.
pub fn rank_path() -> PathBuf {
    let test = std::env::current_exe().expect("the test has a path");
    let found = test.ancestors().skip(1).take(2).map(|dir| dir.join("rank")).find(|p| p.is_file());
    found.unwrap_or_else(|| build("--bin", "rank"))
}

/// The `distworld` program, brought up to date on first use.
pub fn distworld_path() -> PathBuf {
    build("--bin", "distworld")
}

/// An example of any crate, brought up to date on first use.
pub fn example_path(name: &str) -> PathBuf {
    build("--example", name)
}

fn build(kind: &str, name: &str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.entry(format!("{kind} {name}")).or_insert_with(|| cargo_build(kind, name)).clone()
}

fn cargo_build(kind: &str, name: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")));
    // The whole workspace and one small example keep every feature as it was built for the tests.
    cargo.args(["build", "--quiet", "--message-format=json-render-diagnostics", "--workspace"]);
    cargo.args(["--example", "my_share", kind, name]);
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    let output = cargo.output().expect("cargo starts");
    assert!(output.status.success(), "{cargo:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .flatten()
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .unwrap_or_else(|| panic!("cargo built no program named {name}"))
}
