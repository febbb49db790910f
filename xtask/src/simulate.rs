//! Runs the simulator of `crates/dist-comm/src/control/simulator`.

use anyhow::Result;

use crate::command::{cargo, run};

/// Runs the control plane on a virtual network with faults, once for each seed.
#[derive(clap::Args)]
pub struct Args {
    /// How many seeds to run.
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// The first seed; the others count up from it.
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

pub fn main(Args { seeds, seed }: Args) -> Result<()> {
    let mut tests = cargo(&["test", "--release", "--package", "dist-comm", "--lib", "--"]);
    tests.args(["control::simulator::many_seeds", "--ignored", "--nocapture"]);
    run(tests.env("SIMULATE_SEEDS", seeds.to_string()).env("SIMULATE_SEED", seed.to_string()))
}
