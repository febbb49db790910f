//! The launchers that are known. One whose variables need no rule of their own is a [`Row`] of the
//! table at the end of this file; the others have a reader in `launchers`.
//!
//! A launcher starts either a process for each rank, called a *task*, or one process on each *node*.
//! A node's process may be a rank too, or may start that node's ranks.

use std::fmt;
use std::str::FromStr;

use crate::error::ParseError;

/// In place of a variable that a launcher lacks. No variable has this name, so it reads as unset.
pub(crate) const NONE: &str = "";

/// The names of a launcher's variables.
pub(crate) struct Row {
    /// This process's index, from 0.
    pub rank: &'static str,
    pub size: Size,
    pub meets: Meets,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// The number of nodes.
    pub nodes: &'static str,
    /// A name for the job, the same in all of its processes.
    pub job: &'static str,
}

/// Where the number of processes is.
#[derive(Clone, Copy)]
pub(crate) enum Size {
    Count(&'static str),
    /// A list with a host for each.
    Hosts(&'static str),
    /// The launcher does not say, so the user sets `DIST_WORLD`.
    Given,
}

/// How the processes find each other, unless the user sets `DIST_RENDEZVOUS`.
#[derive(Clone, Copy)]
pub(crate) enum Meets {
    /// Through PMIx where the launcher offers it, or else in a store if all are on one host.
    ByPmix,
    /// In a store that process 0 serves, at this host and port.
    At([&'static str; 2]),
    /// The same, on the first host that this variable lists, at a port that all can derive.
    On(&'static str),
    /// The launcher does not say.
    Nowhere,
}

const fn row(rank: &'static str, size: Size, meets: Meets) -> Row {
    Row { rank, size, meets, local_rank: NONE, local_size: NONE, nodes: NONE, job: NONE }
}

macro_rules! launchers {
    (
        tasks { $($(#[$task_doc:meta])* $task:ident $task_name:literal $task_row:expr;)* }
        nodes { $($(#[$node_doc:meta])* $node:ident $node_name:literal $node_row:expr;)* }
    ) => {
        /// The launcher whose variables a contract was read from.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Launcher {
            /// Our own supervisor, or `DIST_RANK` and `DIST_WORLD` set by hand.
            Distworld,
            /// torchrun, or anything else that sets `RANK` and `WORLD_SIZE`.
            Torchrun,
            /// `mlx.launch`.
            Mlx,
            /// Open MPI's `mpirun`.
            OpenMpi,
            /// MPICH's `mpiexec`, or another launcher that speaks PMI-1.
            Hydra,
            /// A step that `srun` started.
            Slurm,
            /// `prterun`, Cray's PALS, or another launcher that offers PMIx and no size.
            Pmix,
            $($(#[$task_doc])* $task,)*
            $($(#[$node_doc])* $node,)*
        }

        impl Launcher {
            /// Every launcher, in order of precedence: if several have left variables, the earliest
            /// in this list is chosen.
            pub const ALL: &[Self] = &[
                Self::Distworld, Self::Torchrun, Self::Mlx, Self::OpenMpi, Self::Hydra,
                $(Self::$task,)* Self::Pmix, Self::Slurm, $(Self::$node,)*
            ];

            /// The name that `DIST_LAUNCHER` takes.
            pub fn name(self) -> &'static str {
                match self {
                    Self::Distworld => "distworld",
                    Self::Torchrun => "torchrun",
                    Self::Mlx => "mlx",
                    Self::OpenMpi => "openmpi",
                    Self::Hydra => "hydra",
                    Self::Slurm => "slurm",
                    Self::Pmix => "pmix",
                    $(Self::$task => $task_name,)*
                    $(Self::$node => $node_name,)*
                }
            }

            /// Whether it starts one process on each node, and not one for each rank.
            #[doc(hidden)]
            pub fn starts_nodes(self) -> bool {
                matches!(self, $(Self::$node)|*)
            }

            pub(crate) fn row(self) -> Option<Row> {
                match self {
                    $(Self::$task => Some($task_row),)*
                    $(Self::$node => Some($node_row),)*
                    _ => None,
                }
            }
        }
    };
}

launchers! {
    tasks {
        /// `flux run`, with its PMI-1 turned off.
        Flux "flux" Row {
            local_rank: "FLUX_TASK_LOCAL_ID",
            nodes: "FLUX_JOB_NNODES",
            job: "FLUX_JOB_ID",
            ..row("FLUX_TASK_RANK", Size::Count("FLUX_JOB_SIZE"), Meets::ByPmix)
        };
        /// IBM's `jsrun`.
        Jsrun "jsrun" Row {
            local_rank: "JSM_NAMESPACE_LOCAL_RANK",
            local_size: "JSM_NAMESPACE_LOCAL_SIZE",
            ..row("JSM_NAMESPACE_RANK", Size::Count("JSM_NAMESPACE_SIZE"), Meets::ByPmix)
        };
        /// MVAPICH's `mpirun_rsh`, where it offers no PMI-1.
        Mvapich "mvapich" Row {
            local_rank: "MV2_COMM_WORLD_LOCAL_RANK",
            local_size: "MV2_COMM_WORLD_LOCAL_SIZE",
            ..row("MV2_COMM_WORLD_RANK", Size::Count("MV2_COMM_WORLD_SIZE"), Meets::Nowhere)
        };
    }
    nodes {
        /// A Kubernetes Indexed Job or JobSet that is given `DIST_WORLD`.
        IndexedJob "indexed-job" row("JOB_COMPLETION_INDEX", Size::Given, Meets::Nowhere);
        /// Kubeflow's Trainer or PyTorchJob.
        Kubeflow "kubeflow" row(
            "PET_NODE_RANK",
            Size::Count("PET_NNODES"),
            Meets::At(["PET_MASTER_ADDR", "PET_MASTER_PORT"]),
        );
        /// A group of a Kubernetes LeaderWorkerSet.
        LeaderWorkerSet "lws" row(
            "LWS_WORKER_INDEX",
            Size::Count("LWS_GROUP_SIZE"),
            Meets::On("LWS_LEADER_ADDRESS"),
        );
        /// A SageMaker training job.
        SageMaker "sagemaker" row(
            "SM_CURRENT_HOST_RANK",
            Size::Count("SM_HOST_COUNT"),
            Meets::At(["SM_MASTER_ADDR", "SM_MASTER_PORT"]),
        );
        /// A SkyPilot task.
        SkyPilot "skypilot" Row {
            job: "SKYPILOT_TASK_ID",
            ..row("SKYPILOT_NODE_RANK", Size::Hosts("SKYPILOT_NODE_IPS"), Meets::On("SKYPILOT_NODE_IPS"))
        };
    }
}

impl FromStr for Launcher {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let found = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            ParseError::new(format!("expected one of {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
