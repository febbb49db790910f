//! A rank's side of becoming a world: from variables to a joined communicator.

use std::time::Instant;

use dist_comm::{Communicator, InterCommunicator, Options};
use dist_env::{Backend, Contract, Endpoint, JobId, Launcher, Settings, Vars, device_for, var};
use dist_rdzv::{MemoryStore, StoreExchange};

use crate::blame::{Note, Outbox};
use crate::devices::Seat;
use crate::output::say;
use crate::{Config, Devices, Error, offspring};

/// A process's place in its world.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Member {
    /// First, so that the GPU's calls finish before the world says goodbye.
    #[cfg_attr(not(feature = "nccl"), expect(dead_code))]
    pub(crate) seat: Seat,
    /// The communicator of the whole world.
    pub communicator: Communicator,
    /// What started this process, if anything did.
    pub launcher: Option<Launcher>,
    /// The backend that was asked for.
    pub backend: Backend,
    /// The job's name, if it has one.
    pub job_id: Option<JobId>,
    /// The job's seed; 0 if none was given.
    pub seed: u64,
    /// This rank's index among the visible devices.
    pub device: Option<usize>,
    /// This rank's index on its node.
    pub local_rank: usize,
    /// The number of ranks on this node.
    pub local_size: usize,
    /// The way to the ranks that spawned this process, if any did.
    pub parents: Option<InterCommunicator>,
    /// What its own children are given.
    pub(crate) settings: Settings,
}

impl Member {
    /// A world of one, which starts no process, thread or socket, unless its backend is `nccl`.
    pub fn alone(config: &Config, vars: &Vars) -> dist_comm::Result<Self> {
        let settings = config.settings(vars)?;
        let device = match config.devices {
            Some(_) => config.local_devices(vars)?[0],
            None => device_for(Some(0), vars)?,
        };
        let deadline = join_deadline(&settings);
        let communicator = alone(own_options(&settings, deadline))?;
        Ok(Self {
            seat: Seat::take(&communicator, device, &settings, deadline)?,
            communicator,
            launcher: None,
            backend: settings.backend.unwrap_or_default(),
            job_id: settings.job_id.clone(),
            seed: settings.seed.unwrap_or(0),
            device,
            local_rank: 0,
            local_size: 1,
            parents: None,
            settings,
        })
    }

    /// Joins as `rank` of a world that has one rank for each row of addresses. Reads no variable.
    pub fn among(
        hosts: Vec<Vec<Endpoint>>,
        rank: usize,
        config: &Config,
    ) -> dist_comm::Result<Self> {
        let vars = Vars::new();
        let settings = config.settings(&vars)?;
        let contract = Contract::from_hosts(hosts, rank, &settings)
            .map_err(|why| dist_comm::ErrorKind::InvalidArgument(why.to_string()))?;
        let member = join(contract, config, &settings, &vars, |options| options)?;
        Ok(Self { launcher: None, ..member })
    }

    /// Fails if `config` asks for another number of ranks than the launcher started.
    #[doc(hidden)]
    pub fn check_size(&self, config: &Config) -> Result<(), Error> {
        let launcher = self.launcher.ok_or(Error::NoLauncher)?;
        if self.parents.is_some() {
            return Ok(());
        }
        check_size(config, launcher, self.communicator.size(), Some(self.local_size))
    }
}

/// Joins the world that `vars` describe, or returns `None` if they describe no rank.
///
/// Warnings, such as that launchers are nested, are printed on stderr.
pub fn attach(config: &Config, vars: &Vars) -> dist_comm::Result<Option<Member>> {
    attach_with(config, vars, |options| options)
}

/// [`attach`], with a last say on the communicator's options.
pub fn attach_with(
    config: &Config,
    vars: &Vars,
    adjust: impl FnOnce(Options) -> Options,
) -> dist_comm::Result<Option<Member>> {
    let settings = config.settings(vars)?;
    let Some(contract) = Contract::detect_with(vars, &settings)? else { return Ok(None) };
    join(contract, config, &settings, vars, adjust).map(Some)
}

fn join(
    contract: Contract,
    config: &Config,
    settings: &Settings,
    vars: &Vars,
    adjust: impl FnOnce(Options) -> Options,
) -> dist_comm::Result<Member> {
    contract.warnings.iter().for_each(warn);
    let is_spawned = contract.launcher == Launcher::Distworld && vars.get(var::SPAWNED).is_some();
    // Before joining where possible, so that a wrong size waits for nobody. A spawn sets its own.
    if let Some(world) = contract.world.filter(|_| !is_spawned) {
        check_size(config, contract.launcher, world, contract.local_world)?;
    }
    let (deadline, mut parents) = (join_deadline(settings), None);
    let communicator = if is_spawned {
        let options = adjust(options(&contract, settings, deadline));
        let (world, sides) = offspring::join(&contract, settings, options, deadline)?;
        parents = Some(sides);
        world
    } else if contract.world == Some(1) {
        alone(adjust(options(&contract, settings, deadline)))?
    } else if settings.backend == Some(Backend::MlxRing) && !contract.hosts.is_empty() {
        let options = adjust(options(&contract, settings, deadline));
        Communicator::join_mlx_ring(&contract.hosts, contract.rank, options)?
    } else {
        let blame = blame_hook(&contract, vars);
        let tell = |error: &dist_comm::Error| error.culprit().into_iter().for_each(blame);
        let mut exchange = dist_rdzv::join(&contract, settings.key.as_ref(), deadline, warn)
            .inspect_err(|error| suggest_mlx_ring(vars, error))
            .map_err(dist_comm::Error::from)
            .inspect_err(tell)?;
        check_size(config, contract.launcher, exchange.size(), contract.local_world)?;
        let options = options(&contract, settings, deadline).on_failure(blame);
        Communicator::join(&mut *exchange, adjust(options)).inspect_err(tell)?
    };
    let local_rank = contract.local_rank.unwrap_or(communicator.local_rank());
    let named = config.devices.as_ref().and_then(|devices| devices.named(local_rank));
    let mut for_children = settings.clone();
    for_children.job_id.clone_from(&contract.job_id);
    let device = named.or(device_for(Some(local_rank), vars)?);
    Ok(Member {
        seat: Seat::take(&communicator, device, settings, deadline)?,
        launcher: Some(contract.launcher),
        backend: settings.backend.unwrap_or_default(),
        settings: for_children,
        parents,
        job_id: contract.job_id,
        seed: contract.seed.unwrap_or(0),
        device,
        local_rank,
        local_size: contract.local_world.unwrap_or(communicator.local_size().max(local_rank + 1)),
        communicator,
    })
}

/// Unlike `Communicator::alone` it takes options, and for one rank joining opens nothing.
fn alone(options: Options) -> dist_comm::Result<Communicator> {
    Communicator::join(&mut StoreExchange::new(MemoryStore::new(), 0, 1), options)
}

/// A rank on MLX's wire never comes to the store, and so looks like one that was not started.
fn suggest_mlx_ring(vars: &Vars, error: &dist_rdzv::Error) {
    if vars.get("MLX_HOSTFILE").is_some() && error.culprit().is_some() {
        warn(
            "if any rank runs MLX or asks for the backend mlx-ring, this one needs DIST_BACKEND=mlx-ring",
        );
    }
}

pub(crate) fn warn(warning: impl std::fmt::Display) {
    say(format_args!("warning: {warning}"));
}

pub(crate) fn join_deadline(settings: &Settings) -> Instant {
    Instant::now() + settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT)
}

pub(crate) fn options(contract: &Contract, settings: &Settings, deadline: Instant) -> Options {
    let mut options = own_options(settings, deadline);
    if let Some(cabling) = &contract.cabling {
        options = options.cabling(cabling.clone());
    }
    if let Some(id) = &contract.job_id {
        options = options.job_id(id.as_str());
    }
    options
}

/// The options that no launcher has a say in.
pub(crate) fn own_options(settings: &Settings, deadline: Instant) -> Options {
    let mut options = Options::default()
        .deadline(deadline)
        .backend(settings.backend.unwrap_or_default())
        .peer_timeout(settings.peer_timeout.unwrap_or(Settings::DEFAULT_PEER_TIMEOUT));
    if let Some(timeout) = settings.op_timeout {
        options = options.op_timeout(timeout);
    }
    if let Some(key) = &settings.key {
        options = options.key(key.clone());
    }
    if let Some(name) = &settings.interface {
        options = options.interface(name.as_str());
    }
    if let Some(ports) = &settings.rdma_devices {
        options = options.rdma_devices(ports.clone());
    }
    options
}

/// Tells our supervisor, if we have one, which peer made this rank fail.
fn blame_hook(contract: &Contract, vars: &Vars) -> impl Fn(usize) + Copy + Send + Sync + use<> {
    let address = vars.get(var::SUPERVISOR_FD).filter(|_| contract.launcher == Launcher::Distworld);
    let outbox = address.and_then(|address| Outbox::parse(address.to_str()?));
    let witness = contract.rank;
    move |culprit| outbox.iter().for_each(|outbox| outbox.send(&Note { witness, culprit }))
}

fn check_size(
    config: &Config,
    launcher: Launcher,
    world: usize,
    local_world: Option<usize>,
) -> Result<(), Error> {
    let several_nodes = config.nodes.is_some_and(|(count, _)| count > 1);
    let here = local_world.unwrap_or(world);
    let started = if several_nodes { here } else { world };
    // Devices describe one node, whatever the number of nodes.
    let devices = config.devices.as_ref().and_then(Devices::count);
    let wrong = match (config.ranks, devices) {
        (Some(ranks), _) if ranks != started => Some((ranks, started)),
        (_, Some(count)) if count != here && count != world => Some((count, here)),
        _ => None,
    };
    wrong.map_or(Ok(()), |(configured, started)| {
        Err(Error::WrongSize { configured, started, launcher })
    })
}
