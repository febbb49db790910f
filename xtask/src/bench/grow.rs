//! Times the admission of hosts to a running job.

use std::process::Command;

use anyhow::Result;

use crate::command::{cargo, run, target};
use crate::interop::packages;

/// Times the pause in which a job admits a host, on network namespaces. Needs root.
#[derive(clap::Args)]
pub struct Args {
    /// How many hosts the job grows to, one at a time
    #[arg(long, default_value_t = 8)]
    hosts: u8,
    /// The ranks on each host
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: u32,
}

pub fn main(Args { hosts, ranks }: Args) -> Result<()> {
    packages::install(&["iproute2", "nftables"])?;
    run(&mut cargo(&[
        "build",
        "--release",
        "--bin",
        "time-grow",
        "--bin",
        "distworld",
        "--workspace",
    ]))?;
    let built = target()?.join("release");
    for setting in ["off", "on"] {
        println!("DIST_ENCRYPT={setting}");
        let mut job = Command::new(built.join("time-grow"));
        job.args([hosts.to_string(), ranks.to_string()]).arg(built.join("distworld"));
        run(job.env("DIST_ENCRYPT", setting))?;
    }
    Ok(())
}
