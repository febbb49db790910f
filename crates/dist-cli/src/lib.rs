//! The `distworld` program. Each subcommand is a module with its `Args` and a `main`.
//!
//! It is a library only so that the Python package can carry it, and has no stable interface.

use std::ffi::OsString;
use std::io::{self, Write};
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
  distworld run --hosts a,b -n 4 -- ./train four on each of two, through ssh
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
    #[command(name = dist_spawn::ssh::SUBCOMMAND, hide = true)]
    Node,
}

/// How a shell reports a program that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;

/// Runs the program. The first of `args` is its name.
#[doc(hidden)]
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    distworld::start_logs();
    dispatch(args).unwrap_or_else(|error| {
        // The reader of our output has left, as `head` does, and needs no message.
        if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
            return BROKEN_PIPE.into();
        }
        // One write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("distworld: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}

fn dispatch(args: impl IntoIterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let words = Vec::from_iter(args);
    match Cli::try_parse_from(&words) {
        Ok(Cli::Run(args)) => run::main(args, &words),
        Ok(Cli::Node) => run::node(),
        Ok(Cli::Env(args)) => env::main(args),
        Ok(Cli::Bench(args)) => bench::main(args),
        Ok(Cli::Doctor(args)) => doctor::main(args),
        Ok(Cli::Where(args)) => job_status::main(args),
        Ok(Cli::Completions(args)) => completions::main(args, Cli::command()),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        // The help or the version. `exit` would report success even if it could not be written.
        Err(text) => Ok(text.print().map(|()| ExitCode::SUCCESS)?),
    }
}
