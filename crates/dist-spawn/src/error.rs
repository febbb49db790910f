//! Why a world could not be started or joined. A rank that fails after it has started is no error
//! here: it appears in the [`Report`](crate::Report).

use std::io;
use std::path::PathBuf;

use dist_env::Launcher;

/// A failure to start, supervise or join a world.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is malformed, out of range, or at odds with another.
    #[error("{reason}")]
    #[non_exhaustive]
    Config {
        /// Which setting, and what is wrong with it.
        reason: String,
    },
    /// All GPUs were asked for, and there is none.
    #[error(
        "all devices were asked for, but there is no GPU: {reason}; give a number of ranks instead"
    )]
    #[non_exhaustive]
    NoGpu {
        /// What the driver or `CUDA_VISIBLE_DEVICES` says.
        reason: String,
    },
    /// The program expected a launcher, and none started it.
    #[error(
        "no launcher started this process; run it with `distworld run -n N -- PROGRAM`, torchrun, \
         mpirun, srun or mlx.launch"
    )]
    NoLauncher,
    /// The program is configured for one number of ranks, and the launcher started another.
    #[error(
        "the program is configured for {configured} rank(s), but {launcher} started {started}; \
         make them agree, or leave the number to the launcher"
    )]
    #[non_exhaustive]
    WrongSize {
        /// What the config asks for.
        configured: usize,
        /// What the launcher started.
        started: usize,
        /// The launcher.
        launcher: Launcher,
    },
    /// A rank's program could not be started. The ranks before it have been ended.
    #[error("cannot start {} as rank {rank}: {cause}{}", .program.display(), advice(.cause))]
    #[non_exhaustive]
    Spawn {
        /// The rank.
        rank: usize,
        /// The program.
        program: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The supervisors of several nodes failed to meet, or one was lost.
    #[error("{}: {cause}", nodes_summary(.cause))]
    #[non_exhaustive]
    Nodes {
        /// The error of the supervisors' own communicator, whose ranks are the nodes.
        cause: dist_comm::Error,
    },
    /// The operating system refused.
    #[error("cannot {doing}: {cause}{}", advice(.cause))]
    #[non_exhaustive]
    Io {
        /// What was being done.
        doing: String,
        /// The system's error.
        cause: io::Error,
    },
    /// The launcher's variables, or ours, are faulty.
    #[error(transparent)]
    Environment(#[from] dist_env::Error),
    /// The store could not be served or reached.
    #[error(transparent)]
    Rendezvous(#[from] dist_rdzv::Error),
    /// This process descends from a rank that holds its world, and has only inherited its variables.
    #[error(
        "this process inherited the variables of rank {rank} from process {pid}, which runs as \
         that rank; start it with DIST_LAUNCHER=none to run it apart from that job"
    )]
    #[non_exhaustive]
    Nested {
        /// The rank that the variables name.
        rank: usize,
        /// The process that is that rank.
        pid: u32,
    },
}

impl Error {
    pub(crate) fn config(reason: impl Into<String>) -> Self {
        Self::Config { reason: reason.into() }
    }

    /// For `map_err`: says what could not be done.
    pub(crate) fn io(doing: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { doing: doing.into(), cause }
    }

    pub(crate) fn nodes(cause: impl Into<dist_comm::Error>) -> Self {
        Self::Nodes { cause: cause.into() }
    }
}

impl From<Error> for dist_comm::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Environment(error) => error.into(),
            Error::Rendezvous(error) => error.into(),
            other => Self::launch(other),
        }
    }
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise `ulimit -n`",
        Some(libc::EAGAIN) => "; raise `ulimit -u`",
        _ => "",
    }
}

fn nodes_summary(cause: &dist_comm::Error) -> String {
    let is_duplicate = matches!(cause.kind(), dist_comm::ErrorKind::Rendezvous(cause)
        if matches!(**cause, dist_rdzv::Error::Duplicate { .. }));
    let summary = match cause.culprit() {
        Some(node) if is_duplicate => format!("two supervisors were given --node-rank {node}"),
        Some(node) => format!("the supervisor of node {node} is missing"),
        None => "the nodes' supervisors cannot work together".into(),
    };
    summary + " (in what follows, a rank is a node)"
}
