//! `distworld run`: supervises the ranks of any program.

use std::process::ExitCode;

/// Start a program once per rank, and supervise the ranks
#[derive(clap::Args)]
pub struct Args {}

pub fn main(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`run` is not built yet")
}
