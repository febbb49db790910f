//! Runs a job from start to end: one generation of ranks, and another after each restart.
//!
//! Every generation gets a new store and a new secret, so nothing of an earlier one can
//! be read, and none of its stragglers can join.

pub(crate) mod environment;
mod generation;
mod nodes;
mod signals;
mod tally;
mod venue;
mod watch;

use std::os::unix::process::CommandExt;
use std::process::Command;

use dist_env::{Settings, Vars};
use rustix::process::{Resource, Rlimit};

use crate::output::say;
use crate::{Config, Error, Report};
use generation::Generation;
use nodes::Nodes;
use venue::Venue;

/// What stays the same through all generations.
struct Job<'a> {
    config: &'a Config,
    /// The config, merged with the variables.
    settings: Settings,
    nodes: Nodes,
    /// By local rank.
    devices: Vec<Option<usize>>,
    cpus: Vec<Vec<usize>>,
}

/// Runs `command` once per rank, and waits until the ranks and their children have ended.
///
/// `Ok` means that the job ran; the [`Report`] says how well. Settings are read from `vars`, as is
/// an outer launcher that started one supervisor per node. While this runs, the signals that
/// would end or stop this process go to the ranks instead.
pub fn supervise(
    config: &Config,
    vars: &Vars,
    mut command: impl FnMut() -> Command,
) -> Result<Report, Error> {
    let mut settings = config.settings(vars)?;
    let devices = config.local_devices(vars)?;
    let cpus = config.bind.plan(devices.len()).map_err(Error::io("bind ranks to cores"))?;
    let nodes = Nodes::meet(config, vars, &mut settings, devices.len())?;
    reserve_descriptors(config, devices.len(), nodes.world)?;
    config.output.create_logs(nodes.first_rank..nodes.first_rank + devices.len())?;
    let job = Job { config, settings, nodes, devices, cpus };
    let mut restarts = 0;
    loop {
        let venue = Venue::open(&job)?;
        let outcome = Generation::run(&job, venue, restarts, &mut command)?;
        let report = job.nodes.report(outcome, restarts)?;
        if !report.is_retriable() || job.nodes.has_lost_some() || restarts >= config.max_restarts {
            return Ok(report);
        }
        restarts += 1;
        say(format_args!("{report}\n  restart {restarts} of {}", config.max_restarts));
    }
}

/// [`supervise`]s this very program, with the arguments that it was given.
///
/// Returns `None`, having started nothing, if the config describes a plain world of one.
pub fn supervise_self(config: &Config, vars: &Vars) -> Result<Option<Report>, Error> {
    config.settings(vars)?;
    let is_plain = config.max_restarts == 0
        && config.nodes.is_none_or(|(count, _)| count == 1)
        && !config.output.relays_stdout()
        && config.env.is_empty();
    if is_plain && config.local_devices(vars)?.len() == 1 {
        return Ok(None);
    }
    let program = std::env::current_exe().map_err(Error::io("find this program's file"))?;
    let this_program = || {
        let mut command = Command::new(&program);
        let mut args = std::env::args_os();
        command.arg0(args.next().unwrap_or_default()).args(args);
        command
    };
    supervise(config, vars, this_program).map(Some)
}

/// Raises the limit on open files if the job needs more, or says at once that it cannot.
fn reserve_descriptors(config: &Config, local_ranks: usize, world: usize) -> Result<(), Error> {
    const SPARE: usize = 64;
    let pipes = local_ranks * (1 + usize::from(config.output.relays_stdout()));
    // Node 0's store holds a connection from every rank.
    let needed = (pipes + world + SPARE) as u64;
    let limit = rustix::process::getrlimit(Resource::Nofile);
    if limit.current.is_none_or(|current| current >= needed) {
        return Ok(());
    }
    let raised = Rlimit { current: Some(needed), maximum: limit.maximum };
    rustix::process::setrlimit(Resource::Nofile, raised).map_err(|_| {
        Error::Config(format!(
            "supervising {local_ranks} rank(s) takes {needed} open files, but the limit is {}; \
             raise `ulimit -n`",
            limit.maximum.or(limit.current).unwrap_or_default()
        ))
    })
}

/// Hexadecimal text of `BYTES` random bytes.
pub(crate) fn random_text<const BYTES: usize>() -> Result<String, Error> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| Error::io("draw random bytes")(error.into()))?;
    Ok(hex::encode(bytes))
}
