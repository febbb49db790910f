//! The checks that need only Rust.
//!
//! Every command selects the whole workspace. Cargo unifies features over the
//! selected packages, so a narrower selection would build dependencies again.

use anyhow::{Result, ensure};

use crate::command::{cargo, output, run};

/// Runs the tests that use real processes.
#[derive(clap::Args)]
pub struct MultiprocArgs {
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    /// Options for the test runner, such as `--nocapture`.
    #[arg(last = true)]
    runner: Vec<String>,
}

pub fn all() -> Result<()> {
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    run(&mut cargo(&["fmt", "--manifest-path=tests/fuzz/Cargo.toml", "--check"]))?;
    // `--all-targets` leaves out the interoperation tests, which are off by default.
    for targets in ["--all-targets", "--test=*"] {
        run(
            cargo(&["clippy", "--workspace", "--all-features", targets]).args(["--", "-Dwarnings"])
        )?;
    }
    run(&mut cargo(&["check", "--workspace"]))?;
    run(&mut cargo(&["test", "--workspace", "--no-fail-fast"]))
}

pub fn multiproc(args: MultiprocArgs) -> Result<()> {
    let tests = || cargo(&["test", "--workspace", "--test", "multiproc", "--"]);
    run(tests().args(&args.filter).args(&args.runner))?;
    if let Some(filter) = &args.filter {
        let listed = output(tests().args([filter, "--list"]))?;
        ensure!(listed.contains(": test"), "no multi-process test has {filter:?} in its name");
    }
    Ok(())
}
