//! Checks the adapters for candle and burn, which are workspaces of their own, and builds their examples.

pub mod rsmpi;
pub mod torch;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{cargo, root, run, target};

pub const CANDLE: Adapter =
    Adapter { name: "dist-candle", example: "finetune", variable: "INTEROP_FINETUNE" };
const BURN: Adapter =
    Adapter { name: "dist-burn", example: "classify", variable: "INTEROP_CLASSIFY" };
pub const ADAPTERS: [Adapter; 2] = [CANDLE, BURN];

pub struct Adapter {
    pub name: &'static str,
    example: &'static str,
    /// Tells the tests where the example is.
    pub variable: &'static str,
}

impl Adapter {
    pub fn folder(&self) -> PathBuf {
        root().join("crates").join(self.name)
    }

    /// Not `--locked`: its lock file also lists what the libraries depend on.
    fn cargo(&self, args: &[&str]) -> Result<Command> {
        let mut cargo = cargo(args);
        cargo.current_dir(self.folder()).env("CARGO_TARGET_DIR", target()?.join("adapters"));
        Ok(cargo)
    }

    /// Lints and tests it, and returns its example.
    pub fn check(&self) -> Result<PathBuf> {
        run(&mut self.cargo(&["fmt", "--check"])?)?;
        for features in [&["--all-features", "--all-targets"][..], &["--no-default-features"]] {
            let mut lint = self.cargo(&["clippy"])?;
            lint.env("NVCC", root().join("xtask/src/adapters/nvcc.sh"));
            lint.envs([("CUDA_COMPUTE_CAP", "90"), ("CUDARC_CUDA_VERSION", "12080")]);
            run(lint.args(features).args(["--", "-Dwarnings"]))?;
        }
        run(&mut self.cargo(&["test", "--no-fail-fast"])?)?;
        Ok(target()?.join("adapters/debug/examples").join(self.example))
    }

    /// An example with the feature `cuda`, for which the CUDA toolkit must be installed.
    pub fn build_for_cuda(&self, example: &str) -> Result<PathBuf> {
        Command::new("nvcc").arg("--version").output().context("no nvcc is on the PATH")?;
        // A folder of its own, since `check` leaves empty kernels in the usual one.
        let folder = target()?.join("candle-cuda");
        let mut build = self.cargo(&["build", "--features", "cuda", "--example", example])?;
        run(build.env("CARGO_TARGET_DIR", &folder))?;
        Ok(folder.join("debug/examples").join(example))
    }

    /// The example with optimisations, without which a real model takes too long.
    pub fn build_release(&self) -> Result<PathBuf> {
        run(&mut self.cargo(&["build", "--release", "--example", self.example])?)?;
        Ok(target()?.join("adapters/release/examples").join(self.example))
    }
}
