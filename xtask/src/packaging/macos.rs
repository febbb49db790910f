//! Type-checks for macOS on Arm, with conda-forge's Rust and its standard library for that system.

use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{root, run, target};
use crate::peers;

const RUST: &str = "1.96.0";
const TRIPLE: &str = "aarch64-apple-darwin";

pub fn check() -> Result<()> {
    let prefix = peers::folder()?.join(format!("rust-{RUST}-{TRIPLE}"));
    if !prefix.join("lib/rustlib").join(TRIPLE).exists() {
        let host = format!("rust-std-{}-unknown-linux-gnu", std::env::consts::ARCH);
        let wanted =
            ["rust", &host, &format!("rust-std-{TRIPLE}")].map(|name| format!("{name}={RUST}"));
        // Its other dependencies are a C toolchain, and this machine's linker will do.
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--no-deps", "-c", "conda-forge", "-p"]);
        run(create.arg(&prefix).args(wanted)).context("this check needs micromamba")?;
    }
    let mut cargo = Command::new(prefix.join("bin/cargo"));
    cargo.current_dir(root()).env("RUSTC", prefix.join("bin/rustc")).env("RUSTFLAGS", "-Dwarnings");
    // rustup's library path would lend this compiler the libraries of another.
    cargo.env_remove("LD_LIBRARY_PATH").env("CARGO_TARGET_DIR", target()?.join("cross"));
    cargo.args(["check", "--locked", "--config=profile.dev.debug=false", "--target", TRIPLE]);
    run(cargo.args(["--workspace", "--all-features", "--all-targets", "--exclude=xtask"]))
}
