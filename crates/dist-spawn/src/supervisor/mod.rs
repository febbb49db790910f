//! Runs a job from start to end. A *generation* is one start of all the ranks: a job has one, and
//! another after each restart.
//!
//! Every generation gets a new store and a new secret, so no value of an earlier generation can be
//! read, and no process left over from one can join.

mod environment;
mod generation;
mod job_store;
mod node_monitor;
mod nodes;
mod rank_counts;

use std::os::unix::process::CommandExt;
use std::process::Command;

use dist_env::{Contract, Settings, Vars, var};
use dist_rdzv::Exchange;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};

use crate::config::Config;
use crate::error::Error;
use crate::launched::is_task;
use crate::options::check_key;
use crate::output::{print_message, warn};
use crate::process::Bind;
use crate::report::Report;
use generation::Generation;
use job_store::JobStore;
use nodes::Nodes;

/// What stays the same through all generations.
struct Job<'a> {
    config: &'a Config,
    /// The config, merged with the variables.
    settings: Settings,
    nodes: Nodes,
    /// By local rank.
    devices: Vec<Option<usize>>,
    cpus: Vec<Vec<usize>>,
    is_over_ssh: bool,
}

/// Runs a command for each rank, and waits until the ranks and their children have ended.
///
/// `command` is given the rank in the whole world, and is called again after a restart. Its stdin
/// and stderr are replaced, and with an option for output its stdout too.
///
/// `Ok` means that the job ran; the [`Report`] says how well. Settings are read from `vars`, as is
/// an outer launcher that started one supervisor per node.
///
/// While this runs, the signals that would end or stop this process go to the ranks instead. The
/// handlers stay installed: afterwards a signal that had its default action keeps it, even if the
/// program then registers a handler through signal-hook or tokio. So register those first.
///
/// # Errors
/// If `config` or the variables are faulty, a rank cannot be started, or the nodes cannot meet or
/// lose one of them. No rank is left then.
pub fn supervise(
    config: &Config,
    vars: &Vars,
    mut command: impl FnMut(usize) -> Command,
) -> Result<Report, Error> {
    supervise_node(config, vars, None, &mut command)
}

/// [`supervise`], where a node of a job over ssh meets the others through its launcher's `relay`.
pub(crate) fn supervise_node(
    config: &Config,
    vars: &Vars,
    relay: Option<&mut dyn Exchange>,
    command: &mut dyn FnMut(usize) -> Command,
) -> Result<Report, Error> {
    let is_over_ssh = relay.is_some();
    let mut settings = config.settings(vars)?;
    check_key(&settings)?;
    let devices = config.local_devices(vars)?;
    warn_of_ignored_device(config, vars, devices.len());
    let cpus = config.bind.plan(devices.len()).map_err(Error::io("bind ranks to cores"))?;
    let nodes = Nodes::join(config, vars, &mut settings, relay, devices.len())?;
    reserve_descriptors(config, devices.len(), nodes.world)?;
    config.output.create_logs(nodes.first_rank..nodes.first_rank + devices.len())?;
    let job = Job { config, settings, nodes, devices, cpus, is_over_ssh };
    let (mut restarts, mut lost_output) = (0, None);
    loop {
        let job_store = JobStore::open(&job)?;
        tracing::info!(
            job_id = job.nodes.job_id,
            world = job.nodes.world,
            nodes = job.nodes.count,
            node = job.nodes.index,
            restarts,
            rendezvous = %job_store.rendezvous,
            "starting the ranks"
        );
        let mut outcome = Generation::run(&job, job_store, restarts, command)?;
        // A restart does not bring back what an earlier generation lost.
        lost_output = lost_output.or(outcome.lost_output);
        outcome.lost_output = lost_output.clone();
        let report = job.nodes.report(outcome, restarts)?;
        if !report.is_retriable() || job.nodes.has_lost_nodes() || restarts >= config.max_restarts {
            return Ok(report);
        }
        restarts += 1;
        // Over ssh, all nodes write to one terminal.
        if !is_over_ssh || job.nodes.index == 0 {
            print_message(format_args!(
                "{report}\n  restart {restarts} of {}",
                config.max_restarts
            ));
        }
    }
}

/// [`supervise`]s this very program, with the arguments that it was given.
///
/// Returns `None`, having started nothing, if the config describes a plain world of one.
#[doc(hidden)]
pub fn supervise_self(config: &Config, vars: &Vars) -> Result<Option<Report>, Error> {
    // A rank must not start copies of itself: each copy would be a rank too, take the same path,
    // and start more copies.
    if is_task(config, vars)? {
        return Err(Error::config("this process is already a rank; call `attach` first"));
    }
    let is_only_node = match config.nodes {
        Some((count, _)) => count == 1,
        None => Contract::detect_with(vars, &config.settings(vars)?)?.is_none(),
    };
    let is_plain = is_only_node
        && config.max_restarts == 0
        && config.bind == Bind::None
        && !config.output.forwards_stdout()
        && config.env.is_empty();
    if is_plain && config.local_devices(vars)?.len() == 1 {
        return Ok(None);
    }
    let program = std::env::current_exe().map_err(Error::io("find this program's file"))?;
    let this_program = |_rank| {
        let mut command = Command::new(&program);
        let mut args = std::env::args_os();
        command.arg0(args.next().unwrap_or_default()).args(args);
        command
    };
    supervise(config, vars, this_program).map(Some)
}

/// Says so if the user set `DIST_DEVICE` for several ranks. An outer supervisor sets it unasked.
fn warn_of_ignored_device(config: &Config, vars: &Vars, ranks: usize) {
    let device = vars.display_value(var::DEVICE);
    let is_users = !device.trim().is_empty() && vars.get(var::SUPERVISOR_FD).is_none();
    if is_users && ranks > 1 && config.devices.is_none() {
        warn(format_args!(
            "{}={device} is ignored, since it names the device of one rank and there are {ranks}; \
             list their devices with --devices",
            var::DEVICE
        ));
    }
}

/// Raises the limit on open files if the job needs more, or says at once that it cannot.
fn reserve_descriptors(config: &Config, local_ranks: usize, world: usize) -> Result<(), Error> {
    /// The supervisor's own, with those of its store and of its connections to other nodes.
    const OWN: usize = 48;
    let pipes = local_ranks * (1 + usize::from(config.output.forwards_stdout()));
    // Node 0's store holds a connection from every rank.
    let needed = (pipes + world + OWN) as u64;
    // Strangers who connect to the store may hold an eighth of the limit.
    let wanted = needed + needed / 4;
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    let Some(current) = current.filter(|&current| current < wanted) else { return Ok(()) };
    let most = maximum.unwrap_or(u64::MAX);
    let raised = Rlimit { current: Some(wanted.min(most).max(needed)), maximum };
    if rustix::process::setrlimit(Resource::Nofile, raised).is_ok() || current >= needed {
        return Ok(());
    }
    let most = maximum.unwrap_or(current);
    let doing = format!(
        "supervise {local_ranks} rank(s), which takes {needed} open files of at most {most}"
    );
    Err(Error::io(doing)(Errno::MFILE.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_does_not_supervise_copies_of_itself() {
        let vars = Vars::from_iter([("DIST_RANK", "0"), ("DIST_WORLD", "1")]);
        let error = supervise_self(&Config::new(), &vars).unwrap_err();
        assert!(error.to_string().contains("already a rank"), "{error}");
    }
}
