//! `distworld completions`: prints a shell's completion script.

use std::io::Write;
use std::process::ExitCode;

use clap_complete::Shell;

/// Print the script that completes this command in a shell
///
/// For bash, add `source <(distworld completions bash)` to ~/.bashrc.
#[derive(clap::Args)]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn main(args: Args, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write, so it writes to memory and not to stdout.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "distworld", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
