//! The tests that need other systems or root: installs those systems, and runs `tests/interop`.
//!
//! A peer that cannot be had is reported, and its tests say that they were skipped. In CI that is
//! a failure.

mod generate;
pub mod packages;
mod slurm;
pub mod soft_roce;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::slurm::Slurm;
use self::soft_roce::Guest;
use crate::adapters::{self, ADAPTERS};
use crate::api;
use crate::command::{cargo, install_cargo_tool, output, run, snapshot};
use crate::peers::{self, Peer};

/// Debian packages for the default run.
const PACKAGES: &[&str] = &[
    "iproute2",
    "nftables",
    "slurmctld",
    "slurmd",
    "slurm-client",
    "munge",
    "libibverbs-dev",
    "openssh-server",
    "strace",
];
/// What `--full` adds. Slurm's PMIx plugin loads the library by the name that `-dev` provides.
const FULL_PACKAGES: &[&str] = &["openmpi-bin", "mpich", "libpmix-dev"];

/// How the names of the tests begin that run in the soft-RoCE guest.
const IN_GUEST: &str = "rdma::soft_roce::";

/// Installs the peers, and runs the tests that need them or need root.
#[derive(clap::Args)]
pub struct Args {
    /// Run every case, not just one for each peer.
    #[arg(long)]
    full: bool,
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    /// Options for the test runner, such as `--nocapture`.
    #[arg(last = true)]
    runner: Vec<String>,
}

pub fn main(args: Args) -> Result<()> {
    let tests = || {
        let mut tests = cargo(&["test", "--workspace", "--test", "interop", "--"]);
        tests.args(&args.filter).args(args.full.then_some("--include-ignored"));
        tests
    };
    let peers = peers::folder()?;
    // Builds before anything slow. The list shows which of the costly fixtures are needed.
    run(&mut cargo(&["test", "--workspace", "--test", "interop", "--no-run"]))?;
    let listed = output(tests().arg("--list"))?;
    ensure!(listed.contains(": test"), "no interoperation test has that in its name");

    let mut wanted = PACKAGES.to_vec();
    wanted.extend(FULL_PACKAGES.iter().filter(|_| args.full));
    if output(Command::new("python3").args(["-c", "import ensurepip"])).is_err() {
        wanted.push("python3-venv");
    }
    optional(packages::install(&wanted))?;
    for peer in Peer::TESTED {
        optional(peer.install())?;
    }
    if args.full && listed.contains("::intel_mpi") {
        optional(Peer::IntelMpi.install())?;
    }
    if args.full && listed.contains("::ptxas") {
        optional(Peer::Ptxas.install())?;
    }
    if args.full && listed.lines().any(|test| test.starts_with("nextest::")) {
        optional(install_cargo_tool("nextest"))?;
    }

    let mut tests = tests();
    // Launchers leave logs and sockets in the temporary folder, so they get one that is removed.
    let scratch = tempfile::tempdir()?;
    tests.args(&args.runner).env("PEERS", &peers).env("TMPDIR", scratch.path());
    if listed.lines().any(|test| test.starts_with("generate::")) {
        let program = optional(generate::download(generate::build()?))?;
        tests.envs(program.map(|program| ("INTEROP_GENERATE", program)));
    }
    if listed.lines().any(|test| test.starts_with("training::")) {
        for adapter in ADAPTERS {
            tests.env(adapter.variable, adapter.check()?);
        }
        if args.full {
            api::check_adapters()?;
        }
    }
    if listed.lines().any(|test| test.starts_with("torch::")) {
        adapters::torch::lint()?;
        tests.envs(optional(adapters::torch::install())?.map(|site| ("INTEROP_TORCH", site)));
    }
    if args.full && listed.contains("torch::it_installs_from_a_git_url") {
        let site = optional(adapters::torch::install_from_git(&snapshot()?))?;
        tests.envs(site.map(|site| ("INTEROP_TORCH_FROM_GIT", site)));
    }
    if args.full && listed.contains("training::distilgpt2") {
        tests.env("INTEROP_FINETUNE_RELEASE", adapters::CANDLE.build_release()?);
    }
    if listed.contains("rsmpi::its_examples") {
        tests.env("INTEROP_RSMPI_EXAMPLES", adapters::rsmpi::examples()?);
    }
    if args.full && listed.contains("rsmpi::published") {
        tests.env("INTEROP_RSMPI_USERS", adapters::rsmpi::users()?);
    }
    if args.full && listed.contains("rsmpi::on_open_mpi") {
        let program = optional(adapters::rsmpi::on_open_mpi())?;
        tests.envs(program.map(|program| ("INTEROP_RSMPI_ON_OPEN_MPI", program)));
    }
    let slurm = if listed.contains("slurm") { optional(Slurm::start())? } else { None };
    if let Some(slurm) = &slurm {
        tests.env("INTEROP_SLURM_CONF", slurm.conf());
    }
    let names = listed.lines().filter_map(|line| line.strip_suffix(": test"));
    let for_guest: Vec<_> = names.filter(|name| name.starts_with(IN_GUEST)).collect();
    let guest = if for_guest.is_empty() { None } else { optional(Guest::install())? };
    let Some(guest) = guest else { return run(&mut tests) };
    let on_host = run(tests.args(["--skip", IN_GUEST]));
    drop(slurm);

    // Last and alone, since the emulator takes all the cores that it can get.
    let mut tests = cargo(&["test", "--workspace", "--test", "interop", "--config"]);
    tests.arg(guest.as_runner()?).args(["--", "--test-threads=1", "--exact"]).args(for_guest);
    tests.args(args.full.then_some("--include-ignored")).args(&args.runner);
    let in_guest = run(tests.env("PEERS", &peers));
    on_host.and(in_guest).and(check_rdma_transport(&guest))
}

/// Runs the transports' conformance suite on RDMA. The suite is one of dist-comm's unit tests, since
/// the trait that it checks is private.
fn check_rdma_transport(guest: &Guest) -> Result<()> {
    let built =
        output(&mut cargo(&["test", "--workspace", "--lib", "--no-run", "--message-format=json"]))?;
    let messages = built.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut ours = messages.filter(|message| message["target"]["name"] == "dist_comm");
    let program = ours.find_map(|message| message["executable"].as_str().map(str::to_owned));
    let program = program.context("cargo built no unit tests of dist-comm")?;
    let command = [&program, "--ignored", "--exact", "transport::conformance::rdma"];
    let listed = output(Command::new(&program).args(&command[1..]).arg("--list"))?;
    ensure!(listed.contains(": test"), "dist-comm has no test {}", command[3]);
    guest.run(&command.map(Into::into))
}

/// Outside CI, goes on without something that could not be set up.
fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if !std::env::var("CI").is_ok_and(|ci| ci == "true") => {
            eprintln!("xtask: {error:#}; the tests that need this will be skipped");
            Ok(None)
        }
        result => result.map(Some),
    }
}
