//! The `distworld` program. Each subcommand is a module with its `Args` and a `main`.

use std::process::ExitCode;

use clap::Parser;

mod env;
mod run;

/// Starts, inspects and measures worlds of cooperating processes.
#[derive(Parser)]
#[command(name = "distworld", version)]
enum Cli {
    Run(run::Args),
    Env(env::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse() {
        Cli::Run(args) => run::main(args),
        Cli::Env(args) => env::main(args),
    };
    result.unwrap_or_else(|error| {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("distworld: {error:#}\n");
        eprint!("{line}");
        ExitCode::FAILURE
    })
}
