//! Checks the Python package of the PyTorch backend, and builds it for tests and benchmarks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{cargo, root, run, target};
use crate::peers::Peer;

/// Times the PyTorch backend against Gloo, in the same processes.
#[derive(clap::Args)]
pub struct BenchArgs {
    /// The numbers of ranks
    #[arg(short = 'n', long, value_delimiter = ',', default_value = "2,4")]
    ranks: Vec<u16>,
    /// The values of DIST_BACKEND
    #[arg(long, value_delimiter = ',', default_value = "shm,tcp", value_parser = ["shm", "tcp"])]
    transport: Vec<String>,
    /// The calls to time, such as all_reduce or ddp [default: all]
    calls: Vec<String>,
}

fn folder() -> PathBuf {
    root().join("crates/dist-torch")
}

fn in_package(mut command: Command) -> Result<Command> {
    command.current_dir(folder()).env("CARGO_TARGET_DIR", target()?.join("adapters"));
    Ok(command)
}

/// Lints the package, and all other Python in the repository.
pub fn lint() -> Result<()> {
    let tools = Peer::PythonTools.install()?.join("bin");
    for args in [&["check"][..], &["format", "--check"]] {
        run(Command::new(tools.join("ruff")).args(args).arg("--no-cache").current_dir(root()))?;
    }
    let mut mypy = in_package(Command::new(tools.join("mypy")))?;
    mypy.arg("--python-executable").arg(Peer::Torch.install()?.join("bin/python"));
    run(mypy.arg("--cache-dir").arg(target()?.join("mypy")))?;
    run(&mut in_package(cargo(&["fmt", "--check"]))?)?;
    run(&mut in_package(cargo(&["clippy", "--all-targets", "--", "-Dwarnings"]))?)
}

/// Builds the wheel, and installs it in a folder that any PyTorch can have on its `PYTHONPATH`.
pub fn install() -> Result<PathBuf> {
    let (tools, built) = (Peer::PythonTools.install()?.join("bin"), target()?.join("torch"));
    if built.exists() {
        fs::remove_dir_all(&built)?;
    }
    let mut maturin = in_package(Command::new(tools.join("maturin")))?;
    run(maturin.args(["build", "--release", "--out"]).arg(&built))?;
    let wheel = fs::read_dir(&built)?.next().context("maturin made no wheel")??.path();
    pip_install(&wheel, &built.join("site"))
}

/// Installs it as a user would from a git repository, which takes a build from nothing.
pub fn install_from_git(repository: &Path) -> Result<PathBuf> {
    let url = format!("git+file://{}#subdirectory=crates/dist-torch", repository.display());
    pip_install(url.as_ref(), &target()?.join("torch/site-from-git"))
}

fn pip_install(source: &Path, site: &Path) -> Result<PathBuf> {
    let mut pip = Command::new(Peer::PythonTools.install()?.join("bin/pip"));
    pip.args(["install", "--quiet", "--disable-pip-version-check", "--target"]).arg(site);
    run(pip.arg(source).env("CARGO_TARGET_DIR", target()?.join("adapters")))?;
    Ok(site.to_owned())
}

pub fn bench(args: BenchArgs) -> Result<()> {
    let (site, python) = (install()?, Peer::Torch.install()?.join("bin/python"));
    for ranks in args.ranks {
        for transport in &args.transport {
            let mut job = Command::new(site.join("bin/distworld"));
            job.args(["run", "-n", &ranks.to_string(), "--"]).arg(&python);
            job.arg(root().join("xtask/peers/torch_backends.py")).args(&args.calls);
            job.env("GLOO_SOCKET_IFNAME", "lo").env("DIST_BACKEND", transport);
            run(job.env("PYTHONPATH", &site))?;
        }
    }
    Ok(())
}
