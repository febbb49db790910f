//! Builds for other systems, with conda-forge's Rust and its standard libraries for them.

use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{root, run, target};
use crate::interop::packages;
use crate::peers;

pub fn macos() -> Result<()> {
    let mut check = cargo_for("1.96.0", "aarch64-apple-darwin", "check")?;
    run(check
        .args(["--workspace", "--all-features", "--exclude=xtask"])
        .env("RUSTFLAGS", "-Dwarnings"))
}

pub fn neon() -> Result<()> {
    packages::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"])?;
    let mut test = cargo_for("1.94.0", "aarch64-unknown-linux-gnu", "test")?;
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    test.env(
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER",
        "qemu-aarch64 -L /usr/aarch64-linux-gnu",
    );
    run(test.args(["--ignore-rust-version", "-p", "dist-comm", "--lib", "reduce::"]))
}

/// One of cargo's commands for a target, whose toolchain is installed on first use.
fn cargo_for(rust: &str, triple: &str, verb: &str) -> Result<Command> {
    let prefix = peers::folder().join(format!("rust-{rust}-{triple}"));
    if !prefix.join("lib/rustlib").join(triple).exists() {
        let host = format!("rust-std-{}-unknown-linux-gnu", std::env::consts::ARCH);
        let wanted =
            ["rust", &host, &format!("rust-std-{triple}")].map(|name| format!("{name}={rust}"));
        // Its other dependencies are a C toolchain, and this machine's linker will do.
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--no-deps", "-c", "conda-forge", "-p"]);
        run(create.arg(&prefix).args(wanted)).context("this check needs micromamba")?;
    }
    let mut cargo = Command::new(prefix.join("bin/cargo"));
    cargo.current_dir(root()).env("RUSTC", prefix.join("bin/rustc"));
    // rustup's library path would lend this compiler the libraries of another.
    cargo.env_remove("LD_LIBRARY_PATH").env("CARGO_TARGET_DIR", target()?.join("cross"));
    cargo.args([verb, "--locked", "--config=profile.dev.debug=false", "--target", triple]);
    Ok(cargo)
}
