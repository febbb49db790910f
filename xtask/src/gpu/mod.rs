//! The checks and the benchmark that need a GPU: runs them here, or bundles them for elsewhere.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::adapters::CANDLE;
use crate::command::{cargo, run, target};
use crate::peers::{self, Peer};

const RUN_SCRIPT: &str = include_str!("run.sh");
const MAX_BUNDLE: u64 = 40 << 20;

/// Runs the device tests and the benchmark on this machine's GPUs.
#[derive(clap::Args)]
pub struct Args {
    /// Write them to this folder instead, for a machine with no Rust and no network. If `nvcc` is on
    /// the PATH, a program that trains through dist-candle goes with them.
    #[arg(long, value_name = "DIR", exclusive = true)]
    bundle: Option<PathBuf>,
    /// Only compile fold.cu to the PTX that ships. This needs no GPU.
    #[arg(long, exclusive = true)]
    write_ptx: bool,
    /// Only print `NODESxGPUS RATIO PEERS` for a long f32 sum in the default order: the busiest node's
    /// network bytes over a ring's, and the most NCCL peers of any rank. This needs no GPU.
    #[arg(long, num_args = 0.., value_name = "NODESxGPUS", conflicts_with_all = ["filters", "quick"])]
    costs: Option<Vec<String>>,
    /// With --costs: of a half type instead.
    #[arg(long, requires = "costs")]
    half: bool,
    /// Use small buffers and fewer cases. The times then mean nothing.
    #[arg(long)]
    quick: bool,
    /// Run only the checks whose names contain one of these.
    filters: Vec<String>,
    /// A command that starts a rank for each GPU of several hosts, such as `srun -N 2 --ntasks-per-node 8`.
    #[arg(last = true)]
    launcher: Vec<String>,
}

pub fn main(args: Args) -> Result<()> {
    if let Some(layouts) = args.costs {
        let mut costs = cargo(&["run", "--quiet", "--package", "dist-tests", "--bin", "gpu", "--"]);
        return run(costs.args(args.half.then_some("--half")).arg("--costs").args(layouts));
    }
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
    let mut checks = Command::new(folder.join("run"));
    checks.arg("--report").arg(folder.join("gpu-report.txt")).args(args.quick.then_some("--quick"));
    run(checks.args(args.filters).arg("--").args(args.launcher))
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
    match CANDLE.build_for_cuda("on_gpu") {
        Ok(program) => drop(fs::copy(program, folder.join("on_gpu"))?),
        Err(why) => eprintln!("the bundle will not train through dist-candle: {why:#}"),
    }
    eprintln!("on the GPU's machine, run {}", script.display());
    Ok(())
}
