//! Builds the candle example, which is outside the workspace, and has it download its model.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::command::{cargo, run, target};

const MANIFEST: &str = "--manifest-path=examples/generate/Cargo.toml";

/// Returns the program. Not `--locked`: its lock file also lists what the libraries depend on.
pub fn build() -> Result<PathBuf> {
    let target = target()?.join("generate");
    run(&mut cargo(&["fmt", MANIFEST, "--check"]))?;
    // Lints as it builds, since `cargo clippy` would go through all of candle again.
    let mut build = cargo(&["rustc", MANIFEST, "--target-dir"]);
    build.arg(&target).env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    run(build.args(["--", "-Dwarnings"]))?;
    Ok(target.join("debug/generate"))
}

/// With no prompt, the program loads its model and exits.
pub fn download(program: PathBuf) -> Result<PathBuf> {
    run(Command::new(&program).args(["-n", "1"]).stdin(Stdio::null())).map(|()| program)
}
