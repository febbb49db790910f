//! The `distworld` program. Each subcommand is a module with its `Args` and a `main`.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

mod bench;
mod completions;
mod doctor;
mod env;
mod job_status;
mod run;

const EXAMPLES: &str = "\
Examples:
  distworld run -n 4 -- ./train data.txt    four ranks on this machine
  distworld bench -n 2 --bind core          how fast is all_reduce here?
  srun -N 2 distworld doctor                can these hosts reach each other?
  distworld where 12345                     what is that job waiting for?

DIST_LOG=debug turns logs on. `distworld env` shows the DIST_* variables that are set.";

/// Start, inspect and measure worlds of cooperating processes
#[derive(Parser)]
#[command(name = "distworld", version, after_help = EXAMPLES)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one value")]
enum Cli {
    Run(run::Args),
    Env(env::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Where(job_status::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    distworld::start_logs();
    let result = match Cli::parse() {
        Cli::Run(args) => run::main(args),
        Cli::Env(args) => env::main(args),
        Cli::Bench(args) => bench::main(args),
        Cli::Doctor(args) => doctor::main(args),
        Cli::Where(args) => job_status::main(args),
        Cli::Completions(args) => completions::main(args, Cli::command()),
    };
    result.unwrap_or_else(|error| {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("distworld: {error:#}\n");
        eprint!("{line}");
        ExitCode::FAILURE
    })
}
