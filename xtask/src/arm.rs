//! Builds for Linux on Arm, and runs that under qemu-user.
//!
//! Emulation shows that the code is right for that processor. It shows neither its speed nor its weaker
//! ordering of memory, which the loom models of the shared-memory protocols cover.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{cargo, output, run, target};
use crate::interop::packages;
use crate::packaging::cross;

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const QEMU: &str = "qemu-aarch64 -L /usr/aarch64-linux-gnu";

pub fn main() -> Result<()> {
    packages::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"])?;
    // conda-forge has no standard library for this system that is new enough, so it is built too.
    let for_arm = |args: &[&str]| {
        let mut cargo = cross::cargo("rust-src")?;
        cargo.args(args).args(["--locked", "--release", "-Zbuild-std", "--target", TRIPLE]);
        cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
        cargo
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", QEMU)
            .env("RUSTC_BOOTSTRAP", "1");
        anyhow::Ok(cargo)
    };
    run(for_arm(&["test", "-p", "dist-comm", "--lib"])?.args(["--", "reduce::"]))?;
    run(&mut for_arm(&["build", "-p", "distworld", "--example", "train"])?)?;
    run(&mut cargo(&[
        "build",
        "--release",
        "-p",
        "distworld",
        "--example",
        "train",
        "-p",
        "dist-cli",
        "--bins",
    ]))?;
    let arm = target()?.join("cross").join(TRIPLE).join("release/examples/train");
    check_neon(&arm)?;

    let (native, mut hashes) = (target()?.join("release"), Vec::new());
    // Each pattern matches the ranks that run on Arm.
    for (ranks, on_arm, backend) in
        [(3, "none", "shm"), (3, "*", "shm"), (4, "[13]", "shm"), (4, "[03]", "tcp")]
    {
        let script =
            format!(r#"case $DIST_RANK in {on_arm}) set {QEMU} "$0";; esac; exec "$@" --steps 50"#);
        let mut job = Command::new(native.join("distworld"));
        job.args(["run", "-n", &ranks.to_string(), "sh", "-c", &script])
            .env("DIST_BACKEND", backend);
        let printed = output(job.arg(&arm).arg(native.join("examples/train")))?;
        let hash = printed.split_once("weights hash ").and_then(|(_, rest)| rest.get(..16));
        let hash = hash.context("train printed no hash")?;
        println!("{ranks} ranks, {backend}, those on Arm being {on_arm}: {hash}");
        hashes.push(hash.to_owned());
    }
    ensure!(hashes.iter().all(|hash| *hash == hashes[0]), "the hashes differ");
    Ok(())
}

/// Fails unless the kernels that are chosen on Arm add four floats at a time.
fn check_neon(program: &Path) -> Result<()> {
    let listing = output(
        Command::new("aarch64-linux-gnu-objdump").args(["-dC", "--no-show-raw-insn"]).arg(program),
    )?;
    let kernels = listing
        .split("\n\n")
        .filter(|code| code.lines().next().is_some_and(|it| it.contains("Neon")));
    let count = kernels
        .flat_map(str::lines)
        .filter(|line| line.contains("fadd\tv") && line.contains(".4s"))
        .count();
    println!("the NEON kernels have {count} additions of four floats");
    ensure!(count > 0, "the kernels do not use NEON");
    Ok(())
}
