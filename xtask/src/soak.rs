//! Runs the soak of `tests/tests/multiproc/faults/soak.rs`, or of `tests/tests/interop/hosts/soak.rs`.

use anyhow::{Result, ensure};

use crate::command::{cargo, run};
use crate::interop::packages;

/// Kills or stops a rank at a random moment, in job after job.
#[derive(clap::Args)]
pub struct Args {
    /// How many jobs to run.
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The seed of the first round; the others count up from it.
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// Also cut and reset connections, between network namespaces, and let the jobs shrink. Needs root.
    #[arg(long)]
    network: bool,
}

pub fn main(Args { rounds, seed, network }: Args) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the soak needs Linux");
    let (suite, name) = match network {
        true => ("interop", "hosts::soak::many_rounds"),
        false => ("multiproc", "faults::soak::many_rounds"),
    };
    if network {
        packages::install(&["iproute2", "nftables"])?;
    }
    let mut soak = cargo(&["test", "--workspace", "--test", suite, "--"]);
    soak.args([name, "--ignored", "--nocapture"]);
    run(soak.env("SOAK_ROUNDS", rounds.to_string()).env("SOAK_SEED", seed.to_string()))
}
