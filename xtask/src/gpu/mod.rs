//! The checks and the benchmark that need a GPU: runs them here, or bundles them for elsewhere.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{cargo, run, target};
use crate::peers::{self, Peer};

const RUN_SCRIPT: &str = include_str!("run.sh");
const MAX_BUNDLE: u64 = 40 << 20;

/// Runs the device tests and the benchmark on this machine's GPUs.
#[derive(clap::Args)]
pub struct Args {
    /// Write them to this folder instead, for a machine with no Rust and no network.
    #[arg(long, value_name = "DIR", conflicts_with_all = ["filters", "quick"])]
    bundle: Option<PathBuf>,
    /// Only compile fold.cu to the PTX that ships. This needs no GPU.
    #[arg(long, exclusive = true)]
    write_ptx: bool,
    /// Use small buffers and fewer cases. The times then mean nothing.
    #[arg(long)]
    quick: bool,
    /// Run only the checks whose names contain one of these.
    filters: Vec<String>,
}

pub fn main(args: Args) -> Result<()> {
    if args.write_ptx {
        Peer::Nvidia.install()?;
        let mut test = cargo(&["test", "--workspace", "--test", "interop", "the_shipped_ptx"]);
        return run(test.env("INTEROP_WRITE_PTX", "1").env("PEERS", peers::folder()?));
    }
    if let Some(folder) = args.bundle {
        return bundle(&folder).with_context(|| format!("writing {}", folder.display()));
    }
    let folder = target()?.join("gpu-test");
    bundle(&folder)?;
    run(Command::new(folder.join("run")).args(args.quick.then_some("--quick")).args(args.filters))
}

fn bundle(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let script = folder.join("run");
    let is_ours =
        fs::read_to_string(&script).is_ok_and(|text| text.contains("distworld's GPU checks"));
    ensure!(
        is_ours || fs::read_dir(folder)?.next().is_none(),
        "it has other files; name an empty folder"
    );
    run(&mut cargo(&["build", "--release", "--package", "dist-tests", "--bin", "gpu"]))?;
    fs::write(&script, RUN_SCRIPT)?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    let bytes = fs::copy(target()?.join("release/gpu"), folder.join("gpu"))?;
    ensure!(bytes < MAX_BUNDLE, "the program has {bytes} bytes, and a bundle at most {MAX_BUNDLE}");
    eprintln!(
        "wrote {:.1} MiB; on the GPU's machine, run {}",
        bytes as f64 / 1048576.0,
        script.display()
    );
    Ok(())
}
