//! `cargo xtask packaging`: checks the project as a stranger gets it.

pub mod cross;
mod features;
mod install;

use std::time::Instant;

use anyhow::Result;

use crate::api;

/// Checks that the crates document, build and install as their users need.
#[derive(clap::Args)]
pub struct Args {
    /// The checks to run
    #[arg(ignore_case = true, default_values = ["api", "features", "install", "macos"])]
    checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Check {
    /// `cargo doc` has no warnings, and the public API and the flags are those that are listed
    Api,
    /// Each crate builds without warnings, with each feature alone
    Features,
    /// From a git URL and from `cargo package`, compiling no C
    Install,
    /// The workspace type-checks for macOS on Arm. Needs micromamba
    Macos,
}

pub fn main(args: Args) -> Result<()> {
    for check in args.checks {
        let started = Instant::now();
        match check {
            Check::Api => api::check(),
            Check::Features => features::check(),
            Check::Install => install::check(),
            Check::Macos => cross::check_macos(),
        }?;
        eprintln!("the {check:?} check passed in {:.0?}", started.elapsed());
    }
    Ok(())
}
