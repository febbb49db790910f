//! The settings of a world, passed as values: this crate reads no variable.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_env::{Backend, Cabling, Endpoint, Key, RdmaPort, Settings};

/// Longer than any job, and short enough to add to an `Instant`.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);

/// What a hook set by [`Options::on_call`] does to its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Fault {
    /// The call goes ahead.
    None,
    /// The rank drops its connections with no graceful shutdown, as a killed process would, and the call fails.
    Die,
}

type Hook<In, Out> = Arc<dyn Fn(In) -> Out + Send + Sync>;

/// How to [`join`](crate::Communicator::join) a world.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) backend: Backend,
    pub(crate) deadline: Option<Instant>,
    pub(crate) peer_timeout: Duration,
    pub(crate) op_timeout: Option<Duration>,
    pub(crate) key: Option<Key>,
    pub(crate) encrypts: bool,
    pub(crate) interface: Option<String>,
    pub(crate) rdma: RdmaOptions,
    pub(crate) cabling: Option<Cabling>,
    pub(crate) job_id: String,
    pub(crate) seed: Option<u64>,
    pub(crate) listen: Option<Endpoint>,
    pub(crate) host_id_override: u64,
    pub(crate) on_call: Option<Hook<u64, Fault>>,
    pub(crate) on_failure: Option<Hook<usize, ()>>,
    pub(crate) on_post_mortem: Option<Hook<String, ()>>,
}

#[derive(Clone, Default)]
pub(crate) struct RdmaOptions {
    pub devices: Vec<RdmaPort>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub partition_key: Option<u16>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Any,
            deadline: None,
            peer_timeout: Settings::DEFAULT_PEER_TIMEOUT,
            op_timeout: None,
            key: None,
            encrypts: false,
            interface: None,
            rdma: RdmaOptions::default(),
            cabling: None,
            job_id: String::new(),
            seed: None,
            listen: None,
            host_id_override: 0,
            on_call: None,
            on_failure: None,
            on_post_mortem: None,
        }
    }
}

impl Options {
    pub(crate) fn join_deadline(&self) -> Instant {
        self.deadline.unwrap_or_else(|| Instant::now() + Settings::DEFAULT_INIT_TIMEOUT)
    }

    /// Writes to `settings` what a newcomer has taken over from its job.
    pub(crate) fn describe(&self, settings: &mut Settings) {
        (settings.job_id, settings.seed) = (self.job_id.parse().ok(), self.seed);
        (settings.backend, settings.encrypt) = (Some(self.backend), Some(self.encrypts));
        (settings.peer_timeout, settings.op_timeout) = (Some(self.peer_timeout), self.op_timeout);
    }

    /// Forces a transport. By default ranks of one host share memory, and the rest use TCP.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// When joining must be over. The default is 120 s after it starts.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// How long a peer may be silent before it counts as lost. The default is 30 s; values under
    /// half a second count as half a second. A peer that computes is never silent.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: timeout.clamp(Duration::from_millis(500), LONGEST_TIMEOUT), ..self }
    }

    /// How long one call may wait. By default there is no limit.
    pub fn op_timeout(self, timeout: Duration) -> Self {
        Self { op_timeout: Some(timeout), ..self }
    }

    /// The secret that every connection must prove. Without one, rank 0 draws a secret and
    /// publishes it through the store.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Whether to encrypt and authenticate all TCP traffic between ranks. All must give the same. It
    /// needs a [`key`](Self::key), and rules out RDMA, NCCL between hosts, and ranks that run MLX.
    pub fn encrypt(self, is_on: bool) -> Self {
        Self { encrypts: is_on, ..self }
    }

    /// The network interfaces by which other hosts reach this one, written as in `DIST_IFACE`.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// The ports that [`Backend::Rdma`] uses on a switched fabric. By default it picks among the fastest.
    pub fn rdma_devices(mut self, ports: impl IntoIterator<Item = RdmaPort>) -> Self {
        self.rdma.devices = ports.into_iter().collect();
        self
    }

    /// The traffic class of RDMA packets: on RoCE v2, four times their DSCP. The default is 0.
    pub fn rdma_traffic_class(mut self, class: u8) -> Self {
        self.rdma.traffic_class = class;
        self
    }

    /// The service level of RDMA packets, from 0 (the default) to 15.
    pub fn rdma_service_level(mut self, level: u8) -> Self {
        self.rdma.service_level = level;
        self
    }

    /// The InfiniBand partition of RDMA links, by its key and not by an index. By default each port
    /// uses the first in its table.
    pub fn rdma_partition_key(mut self, key: u16) -> Self {
        self.rdma.partition_key = Some(key);
        self
    }

    /// Which RDMA ports are cabled to which ranks. With this, [`Backend::Any`] uses RDMA too.
    #[doc(alias = "rdma_topology")]
    pub fn cabling(self, cabling: Cabling) -> Self {
        Self { cabling: Some(cabling), ..self }
    }

    /// The job's name. Ranks that give different names refuse each other.
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { job_id: id.into(), ..self }
    }

    /// Where to take requests to join, for [`grow`](crate::Communicator::grow). The host `0.0.0.0` is every
    /// interface. One rank on each host binds it, and another takes over if that one goes. It needs a
    /// [`key`](Self::key).
    pub fn listen(self, address: Endpoint) -> Self {
        Self { listen: Some(address), ..self }
    }

    /// The job's seed, which is only passed on to newcomers.
    #[doc(hidden)]
    pub fn seed(self, seed: Option<u64>) -> Self {
        Self { seed, ..self }
    }

    /// For tests: ranks that give different numbers act as if on different hosts, and use TCP.
    #[doc(hidden)]
    pub fn override_host_id(self, host: usize) -> Self {
        Self { host_id_override: host as u64, ..self }
    }

    /// For tests: runs at the start of each call that this rank makes, with the number made before.
    #[doc(hidden)]
    pub fn on_call(self, hook: impl Fn(u64) -> Fault + Send + Sync + 'static) -> Self {
        Self { on_call: Some(Arc::new(hook)), ..self }
    }

    /// Runs, on any thread, before a call returns an error that blames a rank. It is given that
    /// process's rank in the joined world, and must not block.
    #[doc(hidden)]
    pub fn on_failure(self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        Self { on_failure: Some(Arc::new(hook)), ..self }
    }

    /// Turns post-mortems on. When a rank leaves after an error or a panic, one rank of its world runs
    /// `hook` on what each did last. It must not block.
    #[doc(hidden)]
    pub fn on_post_mortem(self, hook: impl Fn(String) + Send + Sync + 'static) -> Self {
        Self { on_post_mortem: Some(Arc::new(hook)), ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("backend", &self.backend)
            .field("peer_timeout", &self.peer_timeout)
            .field("op_timeout", &self.op_timeout)
            .field("encrypts", &self.encrypts)
            .field("interface", &self.interface)
            .field("job_id", &self.job_id)
            .finish_non_exhaustive()
    }
}
