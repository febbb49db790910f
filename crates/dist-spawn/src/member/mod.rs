//! A rank's side of this crate: [`Member`], a process that has joined its world, and the calls that
//! make one or spawn children from it.

mod attach;
mod device_binding;

use std::process::Command;
use std::time::{Duration, Instant};

use dist_comm::{Communicator, InterCommunicator, Options, grow, spawning};
use dist_env::{Backend, Contract, Endpoint, JobId, Launcher, Settings, Vars, device_for};
use dist_rdzv::{Exchange, MemoryStore, StoreExchange};

use crate::blame::Reporter;
use crate::config::Config;
use crate::error::Error;
use crate::inherit::UNNAMED;
use crate::launched::check_is_alone;
use crate::options::{base_options, init_timeout, is_growing, join_deadline, with_growth};
use crate::spawn::{Children, PendingChildren};
pub use attach::{attach, attach_with};
use device_binding::DeviceBinding;

/// A process that has joined its world: the world's communicator, and what the launcher said of
/// this rank.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Member {
    /// Fields drop in order. This one is first, so that pending GPU calls finish before
    /// `communicator` shuts down.
    #[cfg_attr(not(feature = "nccl"), expect(dead_code))]
    device_binding: DeviceBinding,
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
    /// The intercommunicator to the ranks that spawned this process, if any did.
    pub parents: Option<InterCommunicator>,
    /// Whether it joined a job that was running. `communicator` is then the one that admitted it.
    pub is_newcomer: bool,
    /// The settings that this process passes to the children that it spawns.
    settings: Settings,
    reporter: Reporter,
    is_started_by_node: bool,
}

impl Member {
    /// A world of one, which starts no process, thread or socket, unless its backend is `nccl` or it
    /// is to grow. With `DIST_JOIN`, this process joins that job by itself instead.
    #[doc(hidden)]
    pub fn singleton(config: &Config, vars: &Vars) -> dist_comm::Result<Self> {
        let settings = config.settings(vars)?;
        if config.nodes.is_none() {
            check_is_alone(vars, &settings)?;
        }
        let device = |local_rank| match config.devices {
            Some(_) => Ok(config.local_devices(vars)?[0]),
            None => Ok(device_for(Some(local_rank), vars)?),
        };
        let deadline = join_deadline(&settings);
        let mut options = with_growth(base_options(&settings, deadline), &settings);
        if let Some(id) = settings.job_id.as_ref().filter(|_| is_growing(&settings)) {
            options = options.job_id(id.as_str());
        }
        if settings.join.is_some() {
            let mut alone = StoreExchange::new(MemoryStore::new(), 0, 1);
            return Self::newcomer(&mut alone, options, settings, device);
        }
        let communicator = attach::singleton(options)?;
        let device = device(communicator.local_rank())?;
        Self::unlaunched(communicator, device, settings, deadline)
    }

    /// Joins the job of `DIST_JOIN`, together with the other processes of `exchange`.
    fn newcomer(
        exchange: &mut dyn Exchange,
        options: Options,
        mut settings: Settings,
        device: impl Fn(usize) -> dist_comm::Result<Option<usize>>,
    ) -> dist_comm::Result<Self> {
        // Only the user's word says which job is meant. A launcher's name is for these processes alone.
        let wanted =
            settings.job_id.as_ref().map(JobId::as_str).filter(|id| !id.starts_with(UNNAMED));
        let (options, listeners) =
            (options.job_id(wanted.unwrap_or("")), settings.join.clone().unwrap_or_default());
        // Failing after the admission would fail the job's new world.
        device(0)?;
        let communicator = grow::join(exchange, options, &listeners, &mut settings)?;
        // The members do not form their device communicator anew until they need it.
        let backend =
            settings.backend.take_if(|backend| *backend == Backend::Nccl).or(settings.backend);
        let (device, deadline) = (device(communicator.local_rank())?, join_deadline(&settings));
        let mut member = Self::unlaunched(communicator, device, settings, deadline)?;
        (member.settings.backend, member.backend) = (backend, backend.unwrap_or_default());
        Ok(Self { launcher: Some(Launcher::Distworld), is_newcomer: true, ..member })
    }

    /// Joins as `rank` of a world that has one rank for each row of addresses. Reads no variable.
    #[doc(hidden)]
    pub fn from_hosts(
        hosts: Vec<Vec<Endpoint>>,
        rank: usize,
        config: &Config,
    ) -> dist_comm::Result<Self> {
        let vars = Vars::new();
        let settings = config.settings(&vars)?;
        let contract = Contract::from_hosts(hosts, rank, &settings)
            .map_err(|why| dist_comm::ErrorKind::InvalidArgument(why.to_string()))?;
        let member = attach::join(contract, config, &settings, &vars, |options| options)?;
        Ok(Self { launcher: None, ..member })
    }

    /// Joins through a store of the caller's, whatever launcher `vars` show.
    #[doc(hidden)]
    pub fn from_exchange(
        exchange: &mut dyn Exchange,
        config: &Config,
        vars: &Vars,
    ) -> dist_comm::Result<Self> {
        let settings = config.settings(vars)?;
        let deadline = join_deadline(&settings);
        // A supervisor knows ranks by their numbers, so it is told only of the world that it started.
        let place = (exchange.rank(), Some(exchange.size()));
        let contract = Contract::detect_with(vars, &settings).ok().flatten();
        let contract = contract.filter(|it| (it.rank, it.world) == place);
        let reporter = contract.map_or(Reporter::default(), |it| Reporter::new(&it, vars));
        let options = reporter.attach(base_options(&settings, deadline));
        let communicator = Communicator::join(exchange, options)?;
        let device = device_for(Some(communicator.local_rank()), vars)?;
        Ok(Self { reporter, ..Self::unlaunched(communicator, device, settings, deadline)? })
    }

    fn unlaunched(
        communicator: Communicator,
        device: Option<usize>,
        settings: Settings,
        deadline: Instant,
    ) -> dist_comm::Result<Self> {
        Ok(Self {
            device_binding: DeviceBinding::new(&communicator, device, &settings, deadline)?,
            launcher: None,
            backend: settings.backend.unwrap_or_default(),
            job_id: settings.job_id.clone(),
            seed: settings.seed.unwrap_or(0),
            device,
            local_rank: communicator.local_rank(),
            local_size: communicator.local_size(),
            parents: None,
            is_newcomer: false,
            settings,
            reporter: Reporter::default(),
            is_started_by_node: false,
            communicator,
        })
    }

    /// Starts each command its number of times on `root`'s host, all as one new world. Collective
    /// over `parents`, a communicator of this process; only the root's `commands` are used.
    ///
    /// Returns the intercommunicator to the children and, on the root, their processes.
    ///
    /// # Errors
    /// The same on every parent, if a child cannot be started, or exits or stalls before it has
    /// joined. No child is left then, and `parents` stays usable.
    #[track_caller]
    pub fn spawn(
        &self,
        parents: &Communicator,
        root: usize,
        commands: impl IntoIterator<Item = (Command, usize)>,
    ) -> dist_comm::Result<(InterCommunicator, Option<Children>)> {
        let deadline = join_deadline(&self.settings);
        let mut pending =
            PendingChildren::new(commands.into_iter().collect(), &self.settings, deadline);
        let options = base_options(&self.settings, deadline);
        let children = spawning::accept(parents, root, &mut pending, options)?;
        Ok((children, pending.into_children()))
    }

    /// How long to wait for ranks that are still to come.
    #[doc(hidden)]
    pub fn init_timeout(&self) -> Duration {
        init_timeout(&self.settings)
    }

    /// Tells our supervisor that this rank has gone on after its failures so far, so that its report
    /// does not blame them for whatever ends this rank later.
    #[doc(hidden)]
    pub fn report_recovery(&self) {
        self.reporter.report(None);
    }

    /// Fails if `config` asks for another number of ranks than the launcher started.
    #[doc(hidden)]
    pub fn check_size(&self, config: &Config) -> Result<(), Error> {
        let launcher = self.launcher.ok_or(Error::NoLauncher)?;
        if self.parents.is_some() || self.is_newcomer {
            return Ok(());
        }
        attach::check_size(
            config,
            (launcher, self.is_started_by_node),
            self.communicator.size(),
            Some(self.local_size),
        )
    }
}
