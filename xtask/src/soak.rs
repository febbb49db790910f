//! Runs the soak of `tests/tests/multiproc/faults/soak.rs`.

use anyhow::{Result, ensure};

use crate::command::{cargo, run};

/// Kills or stops a rank at a random moment, in job after job.
#[derive(clap::Args)]
pub struct Args {
    /// How many jobs to run.
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The seed of the first round; the others count up from it.
    #[arg(long, default_value_t = 0)]
    seed: u32,
}

pub fn main(Args { rounds, seed }: Args) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the soak needs Linux");
    let mut soak = cargo(&["test", "--workspace", "--test", "multiproc", "--"]);
    soak.args(["faults::soak::many_rounds", "--ignored", "--nocapture"]);
    run(soak.env("SOAK_ROUNDS", rounds.to_string()).env("SOAK_SEED", seed.to_string()))
}
