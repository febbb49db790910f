//! `distworld run`: turns flags into a config, and supervises the ranks of any program, here or on
//! other hosts.

mod hosts;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use dist_env::{JobId, ParseError, Rendezvous, Vars, is_rank_variable, var};
use dist_spawn::ssh::{self, Job, Request};
use dist_spawn::{Bind, Config, Devices};

use self::hosts::{Host, HostFile};

/// Start a program once per rank, and supervise the ranks
///
/// The first rank to fail ends the rest, unless --min-ranks is given. The exit code is the root
/// cause's, or 128 plus the number of the signal that was the cause.
#[derive(Parser)]
pub struct Args {
    /// The number of ranks on this node, or on each of the hosts
    #[arg(short = 'n', long, value_name = "N", required_unless_present_any = ["devices", "hosts", "hostfile"])]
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
    /// Give the ranks a variable. Without a value it has the one that it has here
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Start a supervisor on each of these hosts, through ssh
    #[arg(
        long,
        value_name = "HOST[:SLOTS],...",
        value_delimiter = ',',
        help_heading = "Several nodes"
    )]
    #[arg(conflicts_with_all = ["hostfile", "nodes", "store"])]
    hosts: Vec<Host>,
    /// The same for the hosts in a file: MPI's lines, or mlx.launch's JSON
    #[arg(long, value_name = "FILE", conflicts_with_all = ["nodes", "store"], help_heading = "Several nodes")]
    hostfile: Option<PathBuf>,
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

/// `words` are all that the user typed, of which `args` is the meaning.
pub fn main(args: Args, words: &[OsString]) -> anyhow::Result<ExitCode> {
    let mut vars = Vars::from_process();
    if args.hostfile.is_some() || !args.hosts.is_empty() {
        return over_ssh(args, words, &vars);
    }
    let env = assignments(&args.env)?;
    let Job { config, command } = job(args, &env, &mut vars)?;
    let report = dist_spawn::supervise(&config, &vars, |_rank| {
        let mut rank = Command::new(&command[0]);
        rank.args(&command[1..]);
        rank
    })?;
    Ok(report.conclude())
}

fn over_ssh(args: Args, words: &[OsString], vars: &Vars) -> anyhow::Result<ExitCode> {
    let file = match &args.hostfile {
        Some(path) => HostFile::read(path)?,
        None => HostFile { hosts: args.hosts, env: Vec::new() },
    };
    // The job has a store and a key of its own.
    let is_the_jobs = |name: &OsStr| name == var::RENDEZVOUS || name == var::KEY;
    let is_setting = |name: &&str| !is_rank_variable(name) && !is_the_jobs(name.as_ref());
    let settings = var::ALL.iter().map(|known| known.name).filter(is_setting);
    let settings = settings.filter(|name| vars.get(name).is_some()).map(OsString::from);
    let env = assignments(&Vec::from_iter(settings.chain(file.env).chain(args.env)))?;
    if let Some((name, _)) = env.iter().find(|(name, _)| is_the_jobs(name)) {
        anyhow::bail!("--env {}: a job over ssh makes its own", name.display());
    }
    // The Python package's program is a script, whose executable is Python.
    let program = match Path::new(&words[0]) {
        path if path.components().count() > 1 => std::path::absolute(path),
        _ => std::env::current_exe(),
    };
    let request = |Host { name, slots }| {
        (name, Request { args: words[1..].to_vec(), slots, env: env.clone() })
    };
    Ok(ssh::launch(&program?, file.hosts.into_iter().map(request).collect(), vars, args.grace)?)
}

/// What `--hosts` starts on each host.
pub fn node() -> anyhow::Result<ExitCode> {
    let parse = |request: &Request, vars: &mut Vars| {
        let mut args = Args::try_parse_from(&request.args)?;
        args.ranks = args.ranks.or(args.devices.is_none().then_some(request.slots));
        job(args, &request.env, vars)
    };
    ssh::serve(|request, vars| parse(request, vars).map_err(|error| format!("{error:#}")))?;
    Ok(ExitCode::SUCCESS)
}

/// The name and value of each `NAME=VALUE`, or of each `NAME` that is set here.
fn assignments(words: &[OsString]) -> anyhow::Result<Vec<(OsString, OsString)>> {
    let assignment = |word: &OsString| {
        let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts
            .next()
            .filter(|name| !name.is_empty())
            .context("--env needs a variable's name")?;
        let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
        Ok((
            name.into(),
            value.with_context(|| format!("--env {}: it is not set here", name.display()))?,
        ))
    };
    words.iter().map(assignment).collect()
}

/// `env` is added to the ranks' variables, and to the supervisor's `vars`.
fn job(args: Args, env: &[(OsString, OsString)], vars: &mut Vars) -> anyhow::Result<Job> {
    vars.extend(env.iter().cloned());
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
    let kept = vars.iter().filter(|(name, _)| env.iter().any(|(given, _)| given == name));
    config = kept.fold(config, |config, (name, value)| config.env(name, value));
    Ok(Job { config, command: args.command })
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
