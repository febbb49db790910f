//! Why ranks failed to meet. Each error says who or what is at fault, and what to try.

use std::fmt::{self, Write};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// The result of a store or exchange call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to reach a store, or to meet the other ranks through it.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The deadline passed, and the store can tell who was absent.
    #[error(
        "{} of {size} never joined before the deadline; {}",
        list_ranks(.ranks),
        missing_advice(.refused)
    )]
    #[non_exhaustive]
    Missing {
        /// The ranks that never came, in order.
        ranks: Vec<usize>,
        /// Those of them that the store turned away for holding a different key, or for differing from it
        /// in whether they encrypt.
        refused: Vec<usize>,
        /// The size of the world.
        size: usize,
    },
    /// The deadline passed, and the store cannot tell who was absent.
    #[error("the deadline passed while waiting for {0}")]
    Timeout(String),
    /// A rank ended, as its supervisor declared or as the store noticed.
    #[error("rank {rank} exited before joining ({how})")]
    #[non_exhaustive]
    Exited {
        /// The rank that ended.
        rank: usize,
        /// How it ended.
        how: String,
    },
    /// Two ranks were told different sizes for the world.
    #[error("rank {rank} was started in a world of {theirs}, but rank 0 in a world of {size}")]
    #[non_exhaustive]
    SizeMismatch {
        /// The rank that disagrees with rank 0.
        rank: usize,
        /// The size that it was told.
        theirs: usize,
        /// The size that rank 0 was told.
        size: usize,
    },
    /// The store could not listen.
    #[error(
        "cannot serve the store: {address} is in use by another program or job; choose another port"
    )]
    #[non_exhaustive]
    PortBusy {
        /// The port or ports that were tried.
        address: String,
    },
    /// Nothing at the store's address answered as this job's store.
    #[error(
        "no store of this job answered at {address} before the deadline ({cause}){}",
        server_advice(*.server)
    )]
    #[non_exhaustive]
    NoStore {
        /// Where the store should be.
        address: String,
        /// What was found there instead.
        cause: String,
        /// The rank that should have served it, if a rank should.
        server: Option<usize>,
    },
    /// This process and the store of its job do not hold the same key.
    #[error(
        "the store at {address} and this process have different keys ({detail}); give every rank \
         the same DIST_KEY"
    )]
    #[non_exhaustive]
    KeyMismatch {
        /// Where the store is.
        address: String,
        /// Which side has a key.
        detail: &'static str,
    },
    /// The store went away while it was in use, or a TCP store refused a request. Its protocol has
    /// no error reply, so it refuses by closing the connection.
    #[error(
        "the store at {0} is gone, as the process that held it has ended or given up; or it hung \
         up on a request past its limits, or on an add to a key that holds no number"
    )]
    Closed(String),
    /// The caller asked for something that no store can do, such as a value past the limit.
    #[error("{0}")]
    Invalid(String),
    /// The launcher's interface is unusable, or the other side broke the protocol.
    #[error("{0}")]
    Protocol(String),
    /// The operating system refused.
    #[error("{doing}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        doing: String,
        /// The system's error.
        cause: Arc<io::Error>,
    },
    /// Two live processes came as the same rank.
    #[error(
        "rank {rank} was started twice: two processes are joining as that rank. Give each process \
         its own rank, and each job its own DIST_JOB_ID"
    )]
    #[non_exhaustive]
    Duplicate {
        /// The rank that both were given.
        rank: usize,
    },
    /// Only one of this process and the store of its job encrypts.
    #[error(
        "the store at {address} {}; give every rank, and their supervisor, the same DIST_ENCRYPT",
        if *.store_encrypts { "encrypts, but this process does not" } else { "does not encrypt, but this process does" }
    )]
    #[non_exhaustive]
    EncryptionMismatch {
        /// Where the store is.
        address: String,
        /// Whether it is the store that does.
        store_encrypts: bool,
    },
}

/// Something that does not stop a job, but that its user should see.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// A store without a key listens where other hosts can reach it.
    #[non_exhaustive]
    OpenStore {
        /// Where it listens.
        address: SocketAddr,
    },
    /// Joining takes long, and goes on. Rank 0 says so, and so does a rank that cannot reach its store.
    #[non_exhaustive]
    Waiting {
        /// The ranks that have not come, in order.
        ranks: Vec<usize>,
        /// The size of the world.
        size: usize,
        /// For how long so far.
        waited: Duration,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OpenStore { address } => write!(
                f,
                "the job's store listens on {address} without a key, so anybody who can reach it may \
                 join or disturb the job; give every rank the same DIST_KEY"
            ),
            Self::Waiting { ranks, size, waited } => write!(
                f,
                "still waiting after {} s for {} of {size} to join; DIST_INIT_TIMEOUT sets how long",
                waited.as_secs(),
                list_ranks(ranks)
            ),
        }
    }
}

impl Error {
    /// An [`Error::Io`]. A user's own store can wrap any error in one with [`io::Error::other`].
    pub fn io(doing: impl Into<String>, cause: io::Error) -> Self {
        Self::Io { doing: doing.into(), cause: Arc::new(cause) }
    }

    /// An [`Error::Missing`], with which a user's own exchange names the ranks that never came.
    pub fn missing(mut ranks: Vec<usize>, size: usize) -> Self {
        ranks.sort_unstable();
        Self::Missing { ranks, refused: Vec::new(), size }
    }

    /// The first rank at fault, where one is known.
    #[doc(alias = "failed_rank")]
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::Missing { ranks, .. } => ranks.first().copied(),
            Self::Exited { rank, .. }
            | Self::SizeMismatch { rank, .. }
            | Self::Duplicate { rank } => Some(*rank),
            Self::NoStore { server, .. } => *server,
            _ => None,
        }
    }
}

/// Names each rank as `rank 2`, so that one search finds a rank in any message.
fn list_ranks(ranks: &[usize]) -> String {
    const MAX_LISTED: usize = 16;
    let named: Vec<_> = ranks.iter().take(MAX_LISTED).map(|rank| format!("rank {rank}")).collect();
    let mut text = named.join(", ");
    if ranks.len() > MAX_LISTED {
        let _ = write!(text, " and {} more", ranks.len() - MAX_LISTED);
    }
    text
}

fn missing_advice(refused: &[usize]) -> String {
    if refused.is_empty() {
        "check that every rank was started and is running, or raise DIST_INIT_TIMEOUT".into()
    } else {
        format!(
            "{} came with a different key or setting of encryption; give every rank the same DIST_KEY and \
             DIST_ENCRYPT",
            list_ranks(refused)
        )
    }
}

fn server_advice(server: Option<usize>) -> String {
    server.map_or_else(String::new, |rank| {
        format!("; rank {rank} serves it, so check that it started and can be reached there")
    })
}
