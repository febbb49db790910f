//! The project's chores. Each is a module with its `Args` and a `main`.

use std::process::ExitCode;

use clap::Parser;

mod bench;
mod command;
mod fuzz;
mod interop;
mod peers;
mod soak;
mod test;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Checks format and lints, and runs the unit, doc and multi-process tests.
    Test,
    MultiprocTest(test::MultiprocArgs),
    Interop(interop::Args),
    Fuzz(fuzz::Args),
    Soak(soak::Args),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result = match Chore::parse() {
        Chore::Test => test::all(),
        Chore::MultiprocTest(args) => test::multiproc(args),
        Chore::Interop(args) => interop::main(args),
        Chore::Fuzz(args) => fuzz::main(args),
        Chore::Soak(args) => soak::main(args),
        Chore::Bench(args) => bench::main(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
