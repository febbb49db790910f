//! `distworld run`: turns flags into a config, and supervises the ranks of any program.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use dist_env::{JobId, ParseError, Rendezvous, Vars, var};
use dist_spawn::{Bind, Config, Devices};

/// Start a program once per rank, and supervise the ranks
///
/// The first rank to fail ends the rest, unless --min-ranks is given. The exit code is the root
/// cause's, or 128 plus the number of the signal that was the cause.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks on this node
    #[arg(short = 'n', long, value_name = "N", required_unless_present = "devices")]
    ranks: Option<usize>,
    /// A rank for each device: a count (4), a list (0,2-3), one device (cuda:2), or `all`
    #[arg(long)]
    devices: Option<Devices>,
    /// Pin each rank to a `core`, or `none`
    #[arg(long, default_value_t, value_name = "TO")]
    bind: Bind,
    /// Start each line of output with its rank
    #[arg(long)]
    prefix_output: bool,
    /// Also write each rank's output to DIR/rank-N.log
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// After a failure, start all ranks again, up to this many times
    #[arg(long, default_value_t = 0, value_name = "N")]
    max_restarts: usize,
    /// Let the job live on while this many ranks do, so that survivors can shrink
    #[arg(long, value_name = "K")]
    min_ranks: Option<usize>,
    /// The time between SIGTERM and SIGKILL [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = parse_grace)]
    grace: Option<Duration>,
    /// The job's name [default: a random one]
    #[arg(long, value_name = "ID")]
    job_id: Option<JobId>,
    /// The seed that every rank reads
    #[arg(long)]
    seed: Option<u64>,
    /// The number of nodes, each with its own `distworld run` [default: an outer launcher's tasks, or 1]
    #[arg(long, value_name = "M", help_heading = "Several nodes")]
    nodes: Option<usize>,
    /// This node's index, from 0
    #[arg(long, value_name = "I", requires = "nodes", help_heading = "Several nodes")]
    node_rank: Option<usize>,
    /// Where the nodes meet: an address of node 0, or the absolute path of a shared folder
    #[arg(long, value_name = "HOST:PORT", help_heading = "Several nodes")]
    store: Option<Rendezvous>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn parse_grace(text: &str) -> Result<Duration, ParseError> {
    // `parse_timeout` refuses zero, but zero in any unit is a valid grace period.
    if text.trim().trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0) {
        Ok(Duration::ZERO)
    } else {
        dist_env::parse_timeout(text)
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut vars = Vars::from_process();
    let mut config = Config::new()
        .bind(args.bind)
        .prefix_output(args.prefix_output)
        .max_restarts(args.max_restarts);
    config = config.ranks(args.ranks).min_ranks(args.min_ranks);
    config = args.devices.into_iter().fold(config, Config::devices);
    config = args.log_dir.into_iter().fold(config, Config::log_dir);
    config = args.grace.into_iter().fold(config, Config::grace);
    config = match (args.nodes, args.node_rank) {
        (Some(count), Some(index)) => config.nodes(count, index),
        (Some(1), None) => config.nodes(1, 0),
        (Some(count), None) => anyhow::bail!("--nodes {count} needs --node-rank"),
        (None, _) => config,
    };
    // A variable overrides a program's config, but not a flag that was typed for this run.
    if let Some(id) = args.job_id {
        vars.remove(var::JOB_ID);
        config = config.job_id(id.as_str());
    }
    if let Some(seed) = args.seed {
        vars.remove(var::SEED);
        config = config.seed(seed);
    }
    if let Some(store) = args.store {
        vars.remove(var::RENDEZVOUS);
        config = config.rendezvous(store);
    }

    let report = dist_spawn::supervise(&config, &vars, |_rank| {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        command
    })?;
    Ok(report.conclude())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grace_period_may_be_zero() {
        for text in ["0", "0.0", " 0s ", "0ms", "0 sec"] {
            assert_eq!(parse_grace(text), Ok(Duration::ZERO), "{text:?}");
        }
        assert_eq!(parse_grace("10ms"), Ok(Duration::from_millis(10)));
        assert!(parse_grace("soon").is_err());
    }
}
