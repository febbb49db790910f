//! The `distworld` program. Each subcommand is a module with its `Args` and a `main`.

use std::process::ExitCode;

use clap::Parser;

mod bench;
mod doctor;
mod env;
mod run;
mod whereabouts;

/// Starts, inspects and measures worlds of cooperating processes.
#[derive(Parser)]
#[command(name = "distworld", version)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one value")]
enum Cli {
    Run(run::Args),
    Env(env::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Where(whereabouts::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse() {
        Cli::Run(args) => run::main(args),
        Cli::Env(args) => env::main(args),
        Cli::Bench(args) => bench::main(args),
        Cli::Doctor(args) => doctor::main(args),
        Cli::Where(args) => whereabouts::main(args),
    };
    result.unwrap_or_else(|error| {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("distworld: {error:#}\n");
        eprint!("{line}");
        ExitCode::FAILURE
    })
}
