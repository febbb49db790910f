//! Joins the world that a launcher's variables describe: reads the contract, checks it against the
//! config, and forms the world's communicator.

use dist_comm::{Communicator, Options};
use dist_env::{Backend, Contract, Launcher, Settings, Vars, device_for, var};
use dist_rdzv::{MemoryStore, StoreExchange};

use super::{DeviceBinding, Member};
use crate::blame::Reporter;
use crate::config::Config;
use crate::devices::Devices;
use crate::error::Error;
use crate::launched;
use crate::options::{launch_deadline, options, with_growth};
use crate::output::warn;
use crate::spawn;

/// Joins the world that `vars` describe, or returns `None` if they describe no rank.
///
/// Warnings, such as that launchers are nested, are printed on stderr.
///
/// # Errors
/// If `config` or the variables are faulty, the launcher started another number of ranks than
/// `config` asks for, or the ranks cannot join. This crate's own [`Error`], such as
/// [`Error::WrongSize`], comes inside [`ErrorKind::Launch`](dist_comm::ErrorKind::Launch), where
/// `downcast_ref` finds it.
pub fn attach(config: &Config, vars: &Vars) -> dist_comm::Result<Option<Member>> {
    attach_with(config, vars, |options| options)
}

/// [`attach`], where `adjust` may change the communicator's options just before joining.
#[doc(hidden)]
pub fn attach_with(
    config: &Config,
    vars: &Vars,
    adjust: impl FnOnce(Options) -> Options,
) -> dist_comm::Result<Option<Member>> {
    let settings = config.settings(vars)?;
    let Some(contract) = launched::contract(config, vars, &settings)? else {
        return settings.join.is_some().then(|| Member::singleton(config, vars)).transpose();
    };
    let launcher = contract.launcher;
    let member = join(contract, config, &settings, vars, adjust)?;
    Ok(Some(member).filter(|member| !is_alone(launcher, member.communicator.size())))
}

/// Only joining shows that such a launcher has started one process, which is then no rank: it is free to
/// start its own.
fn is_alone(launcher: Launcher, world: usize) -> bool {
    launcher == Launcher::Pmix && world == 1
}

pub(super) fn join(
    contract: Contract,
    config: &Config,
    settings: &Settings,
    vars: &Vars,
    adjust: impl FnOnce(Options) -> Options,
) -> dist_comm::Result<Member> {
    contract.warnings.iter().for_each(warn);
    let is_spawned = contract.launcher == Launcher::Distworld && vars.get(var::SPAWNED).is_some();
    let origin = (contract.launcher, contract.is_started_by_node);
    // Check the size before joining if it is known, so that a mismatch fails without waiting for
    // the other ranks. A spawned child is exempt, since its parent chose its world's size.
    if let Some(world) = contract.world.filter(|_| !is_spawned) {
        check_size(config, origin, world, contract.local_world)?;
    }
    let (deadline, mut parents) = (launch_deadline(&contract, settings), None);
    let reporter = Reporter::new(&contract, vars);
    let options =
        || with_growth(options(&contract, settings, deadline), settings).seed(contract.seed);
    let device = |found| {
        let local_rank = contract.local_rank.unwrap_or(found);
        let named = config.devices.as_ref().and_then(|devices| devices.named(local_rank));
        Ok(named.or(device_for(Some(local_rank), vars)?))
    };
    if settings.join.is_some() {
        let mut exchange = match contract.world {
            Some(1) => Box::new(StoreExchange::new(MemoryStore::new(), 0, 1)),
            _ => dist_rdzv::join_with(&contract, settings, deadline, warn)?,
        };
        let options = adjust(reporter.attach(options()));
        let member = Member::newcomer(&mut *exchange, options, settings.clone(), device)?;
        return Ok(Member { launcher: Some(contract.launcher), reporter, ..member });
    }
    let communicator = if is_spawned {
        let options = adjust(options());
        let (world, intercommunicator) = spawn::join(&contract, settings, options, deadline)?;
        parents = Some(intercommunicator);
        world
    } else if contract.world == Some(1) {
        singleton(adjust(options()))?
    } else if settings.backend == Some(Backend::MlxRing) && !contract.hosts.is_empty() {
        let options = adjust(options());
        Communicator::join_mlx_ring(&contract.hosts, contract.rank, options)?
    } else {
        let blame = move |culprit| reporter.report(Some(culprit));
        let blame_culprit = |error: &dist_comm::Error| error.culprit().into_iter().for_each(blame);
        let mut exchange = dist_rdzv::join_with(&contract, settings, deadline, warn)
            .inspect_err(|error| suggest_mlx_ring(vars, error))
            .map_err(dist_comm::Error::from)
            .inspect_err(blame_culprit)?;
        if !is_alone(contract.launcher, exchange.size()) {
            check_size(config, origin, exchange.size(), contract.local_world)?;
        }
        let options = reporter.attach(options());
        Communicator::join(&mut *exchange, adjust(options)).inspect_err(blame_culprit)?
    };
    let local_rank = contract.local_rank.unwrap_or(communicator.local_rank());
    let mut for_children = settings.clone();
    for_children.job_id.clone_from(&contract.job_id);
    let device = device(communicator.local_rank())?;
    Ok(Member {
        device_binding: DeviceBinding::new(&communicator, device, settings, deadline)?,
        launcher: Some(contract.launcher),
        is_started_by_node: contract.is_started_by_node,
        backend: settings.backend.unwrap_or_default(),
        settings: for_children,
        parents,
        is_newcomer: false,
        reporter,
        job_id: contract.job_id,
        seed: contract.seed.unwrap_or(0),
        device,
        local_rank,
        local_size: contract.local_world.unwrap_or(communicator.local_size().max(local_rank + 1)),
        communicator,
    })
}

/// A world of one with `options`, which `Communicator::alone` does not take. Joining with one rank
/// opens no socket.
pub(super) fn singleton(options: Options) -> dist_comm::Result<Communicator> {
    Communicator::join(&mut StoreExchange::new(MemoryStore::new(), 0, 1), options)
}

/// Adds a hint to a failed join under `mlx.launch`. A peer that speaks MLX's ring protocol never
/// connects to the store, so the error reports it as if it had not been started.
fn suggest_mlx_ring(vars: &Vars, error: &dist_rdzv::Error) {
    if vars.get("MLX_HOSTFILE").is_some() && error.culprit().is_some() {
        warn(
            "if any rank runs MLX or asks for the backend mlx-ring, this one needs DIST_BACKEND=mlx-ring",
        );
    }
}

/// Fails if the config's number of ranks or of devices disagrees with what the launcher started. Where
/// that started nodes, the number may be a node's.
pub(super) fn check_size(
    config: &Config,
    (launcher, is_started_by_node): (Launcher, bool),
    world: usize,
    local_world: Option<usize>,
) -> Result<(), Error> {
    let several_nodes = config.nodes.is_some_and(|(count, _)| count > 1);
    let here = local_world.unwrap_or(world);
    let started = if several_nodes { here } else { world };
    // The config's devices are those of one node, so their count may match the local size even if
    // the config does not mention several nodes.
    let devices = config.devices.as_ref().and_then(Devices::count);
    let wrong = match (config.ranks, devices) {
        (Some(ranks), _) if ranks != started && !(is_started_by_node && ranks == here) => {
            Some((ranks, started))
        }
        (_, Some(count)) if count != here && count != world => Some((count, here)),
        _ => None,
    };
    wrong.map_or(Ok(()), |(configured, started)| {
        Err(Error::WrongSize { configured, started, launcher })
    })
}
