//! Finds the project's programs, and makes commands that see no launcher.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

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
    "FLUX_",
    "JSM_",
    "MV2_",
    "PALS_",
    "PET_",
    "LWS_",
    "SM_",
    "SKYPILOT_",
];
const LAUNCHER_NAMES: &[&str] =
    &["RANK", "WORLD_SIZE", "JOB_COMPLETION_INDEX", "CUDA_VISIBLE_DEVICES"];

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

/// `distworld run FLAGS --`, to which the caller adds a program.
pub fn supervised(flags: &str) -> Command {
    let mut command = distworld();
    command.arg("run").args(flags.split_whitespace()).arg("--");
    command
}

/// `distworld run -n RANKS -- RANK_PROGRAM`, to which the caller adds a scenario.
pub fn distworld_run(ranks: usize) -> Command {
    let mut command = supervised(&format!("-n {ranks}"));
    command.arg(rank_path());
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
    found.unwrap_or_else(|| program_path("rank"))
}

/// The `distworld` program, brought up to date on first use.
pub fn distworld_path() -> PathBuf {
    program_path("distworld")
}

/// An example of any crate, brought up to date on first use.
pub fn example_path(name: &str) -> PathBuf {
    // Apart from the programs, so that a test that has begun never waits for an example's build.
    static EXAMPLES: LazyLock<Built> = LazyLock::new(|| build(&["--examples"]));
    EXAMPLES.get(name).unwrap_or_else(|| panic!("there is no example named {name}")).clone()
}

/// `distworld`, `rank` or a program of `tests/rsmpi`, brought up to date on first use.
pub fn program_path(name: &str) -> PathBuf {
    // Selecting an example brings in the tests' dependencies, and so keeps their features.
    static PROGRAMS: LazyLock<Built> = LazyLock::new(|| {
        build(&["--bin=distworld", "--bin=rank", "--bin=rsmpi-*", "--example=my_share"])
    });
    PROGRAMS[name].clone()
}

/// Executables by their names.
type Built = HashMap<String, PathBuf>;

fn build(targets: &[&str]) -> Built {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")));
    // The whole workspace keeps every feature as it was built for the tests.
    cargo.args(["build", "--quiet", "--message-format=json-render-diagnostics", "--workspace"]);
    cargo.args(targets);
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    let output = cargo.output().expect("cargo starts");
    assert!(output.status.success(), "{cargo:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .flatten()
        .filter_map(|message| {
            let (name, path) = (&message["target"]["name"], &message["executable"]);
            Some((name.as_str()?.to_owned(), path.as_str()?.into()))
        })
        .collect()
}
