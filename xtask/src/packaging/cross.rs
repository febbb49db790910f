//! Compiles for other systems, with conda-forge's Rust.

use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{root, run, target};
use crate::peers;

const RUST: &str = "1.96.0";
const MACOS: &str = "aarch64-apple-darwin";

/// A cargo whose toolchain also has the package `extra`.
pub fn cargo(extra: &str) -> Result<Command> {
    let prefix = peers::folder()?.join(format!("{extra}-{RUST}"));
    if !prefix.join("bin/cargo").exists() {
        let host = format!("rust-std-{}-unknown-linux-gnu", std::env::consts::ARCH);
        let wanted = ["rust", &host, extra].map(|name| format!("{name}={RUST}"));
        // Its other dependencies are a C toolchain, and this machine's linker will do.
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--no-deps", "-c", "conda-forge", "-p"]);
        run(create.arg(&prefix).args(wanted)).context("this check needs micromamba")?;
    }
    let mut cargo = Command::new(prefix.join("bin/cargo"));
    cargo.current_dir(root()).env("RUSTC", prefix.join("bin/rustc"));
    // rustup's library path would lend this compiler the libraries of another.
    cargo.env_remove("LD_LIBRARY_PATH").env("CARGO_TARGET_DIR", target()?.join("cross"));
    Ok(cargo)
}

/// Type-checks for macOS on Arm.
pub fn check_macos() -> Result<()> {
    let mut cargo = cargo(&format!("rust-std-{MACOS}"))?;
    cargo.args(["check", "--locked", "--config=profile.dev.debug=false", "--target", MACOS]);
    cargo.env("RUSTFLAGS", "-Dwarnings");
    run(cargo.args(["--workspace", "--all-features", "--all-targets", "--exclude=xtask"]))
}
