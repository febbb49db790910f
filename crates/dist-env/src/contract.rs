//! A process's launch information, called its *contract*: which rank it is, of how many, and how
//! the ranks find each other. Holds the types only; `detect` fills them in.

use std::fmt;

use crate::launcher::Launcher;
use crate::meeting::{Endpoint, Meeting};
use crate::rdma::Cabling;
use crate::settings::JobId;
use crate::var;

/// The largest world, which also bounds every list that is expanded from a variable.
pub const MAX_WORLD: usize = 1 << 20;

/// The launch information that a launcher gave this process. A field is `None` if the launcher did
/// not give that value.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "LaunchInfo")]
pub struct Contract {
    /// The launcher whose variables were used.
    pub launcher: Launcher,
    /// This process's rank, below `world`.
    pub rank: usize,
    /// The number of ranks. It is unknown only under `mpiexec -pmi-port` and [`Launcher::Pmix`], where
    /// the launcher gives it during joining.
    #[doc(alias = "world_size")]
    pub world: Option<usize>,
    /// This rank's index on its host. It need not follow rank order.
    pub local_rank: Option<usize>,
    /// The number of ranks on this host. Hosts may differ in it.
    #[doc(alias = "local_size")]
    pub local_world: Option<usize>,
    /// This host's index in the job.
    #[doc(alias = "node_rank")]
    pub node: Option<usize>,
    /// Whether a launcher started one process on each node: this one, or its supervisor.
    #[doc(hidden)]
    pub is_started_by_node: bool,
    /// The job id from the settings, or else the launcher's name for the job.
    pub job_id: Option<JobId>,
    /// This rank's index among the visible devices; see [`device_for`](crate::device_for).
    pub device: Option<usize>,
    /// The seed from the settings.
    pub seed: Option<u64>,
    /// How to find the other ranks.
    #[doc(alias = "bootstrap")]
    pub meeting: Meeting,
    /// The PMI or PMIx server that knows the world's size, when `world` is unknown.
    #[doc(hidden)]
    pub size_source: Option<Meeting>,
    /// Each rank's addresses from MLX's host file. Empty without one.
    pub hosts: Vec<Vec<Endpoint>>,
    /// This rank's row of JACCL's device matrix, if there is one.
    #[doc(alias = "rdma_topology")]
    pub cabling: Option<Cabling>,
    /// What the user should be told before joining.
    pub warnings: Vec<Warning>,
}

impl Contract {
    pub(crate) fn new(launcher: Launcher, rank: usize, world: Option<usize>) -> Self {
        Self {
            launcher,
            rank,
            world,
            local_rank: None,
            local_world: None,
            node: None,
            is_started_by_node: launcher.starts_nodes(),
            job_id: None,
            device: None,
            seed: None,
            meeting: Meeting::Alone,
            size_source: None,
            hosts: Vec::new(),
            cabling: None,
            warnings: Vec::new(),
        }
    }

    /// The world's size, or a lower bound where it is unknown.
    pub(crate) fn world_at_least(&self) -> usize {
        self.world.unwrap_or(self.local_world.unwrap_or(0).max(self.rank + 1))
    }
}

/// Something that does not stop a job, but that its user should see.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Launchers are nested, and one that was ignored has a larger world than the chosen one.
    #[non_exhaustive]
    Nested {
        /// The launcher that was chosen.
        chosen: Launcher,
        /// The size of its world.
        chosen_world: usize,
        /// The launcher that was ignored.
        other: Launcher,
        /// The size of its world.
        other_world: usize,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Nested { chosen, chosen_world, other, other_world } = self;
        write!(
            f,
            "launchers are nested: joining the world of {chosen_world} from {chosen}, although \
             {other} started {other_world} ranks; set {name}={other} to join those, or \
             {name}={chosen} to keep this choice",
            name = var::LAUNCHER,
        )
    }
}
