//! Errors that say who noticed, during what, who is at fault and what to try.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::types::Call;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text is complete; [`kind`](Self::kind) has the same facts as fields.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    /// The rank that noticed, and its communicator's size.
    reporter: Option<(usize, usize)>,
    call: Option<Call>,
    /// Why the cause may not be the whole truth.
    caveat: Option<Box<str>>,
}

/// The cause of an [`Error`]. Ranks are those of the communicator whose call failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A process ended without shutting down gracefully.
    #[error(
        "{peer} died: it was killed, or crashed; see its output, and its host's log for an out-of-memory kill"
    )]
    #[non_exhaustive]
    PeerDied {
        /// Who died.
        peer: Peer,
    },
    /// A rank's communicator was dropped by a panic, or its reduction operator panicked.
    #[error("{peer} panicked; see its output")]
    #[non_exhaustive]
    PeerPanicked {
        /// Who panicked.
        peer: Peer,
    },
    /// A process stopped answering.
    #[error(
        "{peer} was silent for {silence:.1?}: it is stopped or cut off; if it was paused on purpose, raise \
         DIST_PEER_TIMEOUT"
    )]
    #[non_exhaustive]
    PeerSilent {
        /// Who is silent.
        peer: Peer,
        /// How long it was given.
        silence: Duration,
    },
    /// No connection to a process could be made or kept.
    #[error(
        "{peer} cannot be reached: {reason}; unless it has exited, check firewalls, or set DIST_IFACE"
    )]
    #[non_exhaustive]
    PeerUnreachable {
        /// Who cannot be reached.
        peer: Peer,
        /// What happened to the connection.
        reason: String,
    },
    /// A rank left in good order, but this call needs it.
    #[error("{peer} has exited or closed the communicator, {}", explain_left(unmatched))]
    #[non_exhaustive]
    PeerLeft {
        /// Who left.
        peer: Peer,
        /// For a receive: a message that is waiting, but has another tag. Such as `tag 7 from rank 0, sent
        /// at main.rs:12`.
        unmatched: Option<String>,
    },
    /// A rank could not go on, for a reason of its own.
    #[error("{peer} failed: {reason}")]
    #[non_exhaustive]
    PeerFailed {
        /// Who failed.
        peer: Peer,
        /// What it reported.
        reason: String,
    },
    /// Two ranks made different calls where they had to make the same, or were set up differently.
    #[error("ranks disagree: {theirs}, but {ours}; they must agree")]
    #[non_exhaustive]
    Mismatch {
        /// A rank that differs from this one.
        theirs: Box<Party>,
        /// This rank, or another that differs from `theirs`.
        ours: Box<Party>,
    },
    /// An operation outlasted its handle's timeout or `DIST_OP_TIMEOUT`, or joining outlasted `DIST_INIT_TIMEOUT`.
    #[error("timed out after {after:.1?}: {}", describe_missing(missing))]
    #[non_exhaustive]
    Timeout {
        /// The ranks that had not made the call.
        missing: Vec<Peer>,
        /// The limit.
        after: Duration,
    },
    /// The others declared this process lost while it was stopped or cut off.
    #[error(
        "the other ranks gave this one up while it was silent; if it was paused on purpose, raise DIST_PEER_TIMEOUT"
    )]
    Fenced,
    /// This rank is alive, but the survivors of a failure excluded it when they shrank.
    #[doc(alias = "Excluded")]
    #[error(
        "the others shrank the communicator without this rank: it called shrink too late for \
         DIST_OP_TIMEOUT, or a link to it broke"
    )]
    LeftOut,
    /// This rank cannot shrink, since the ranks that it does not hear from may be going on without it.
    #[error(
        "no majority is left to shrink with: {} did not answer, and may be going on without this rank",
        list(absent)
    )]
    #[non_exhaustive]
    NoQuorum {
        /// Who is silent, but not known to be dead.
        absent: Vec<Peer>,
    },
    /// Children could not be spawned. Every parent gets the same text.
    #[error("spawn failed: {reason}")]
    #[non_exhaustive]
    Spawn {
        /// What the root saw.
        reason: String,
    },
    /// This rank has closed the communicator.
    #[error("the communicator is closed")]
    Closed,
    /// This process is a fork of a rank, and so has a copy of its handles but no place in its job.
    #[error(
        "this process was forked from a rank, and cannot take part in its job; make the call in the parent \
         and pass data through a pipe, or start further ranks with `spawn`"
    )]
    Forked,
    /// The receive was cancelled before a message matched it.
    #[error("the receive was cancelled")]
    Cancelled,
    /// The call was refused before it began.
    #[error("{0}")]
    InvalidArgument(String),
    /// The chosen backend cannot do what was asked.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// The operating system refused something.
    #[error("cannot {action}: {cause}{}", advise(cause))]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        cause: Arc<std::io::Error>,
    },
    /// The launcher's variables make no sense.
    #[error(transparent)]
    Environment(Arc<dist_env::Error>),
    /// The ranks could not meet.
    #[error(transparent)]
    Rendezvous(Arc<dist_rdzv::Error>),
    /// The ranks could not be started or supervised. Unless it is bare text, it downcasts to
    /// dist-spawn's `Error`, which the facade calls `LaunchError`.
    #[error(transparent)]
    Launch(Arc<dyn std::error::Error + Send + Sync>),
    /// Ranks wait for each other, with every one of their threads and with no deadline. No single rank is
    /// at fault, so there is no [`culprit`](Error::culprit).
    #[error("deadlock: {report}")]
    #[non_exhaustive]
    Deadlock {
        /// The ranks of this communicator that can never go on.
        stuck: Arc<[Peer]>,
        /// Their calls and lines, the messages that no receive has matched, and what to try. It names ranks
        /// as their world does, since the calls may be on several communicators.
        report: Arc<str>,
    },
    /// This process was to join a running job, and has not: no member answered or called
    /// [`grow`](crate::Communicator::grow) in time, or the job has another key, name or version.
    #[error("cannot join the running job: {reason}")]
    #[non_exhaustive]
    NotAdmitted {
        /// Which of those, and at what address.
        reason: String,
    },
}

/// A rank that an error names.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Peer {
    /// Its rank.
    pub rank: usize,
    /// The name of its host.
    pub host: Arc<str>,
    /// Whether that is a rank of the other side of an intercommunicator.
    pub is_remote: bool,
    /// Its rank in the world, if that is another number than `rank` and the world is this process's.
    pub world_rank: Option<usize>,
}

/// What one of two disagreeing ranks did.
#[doc(alias = "MismatchedCall")]
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Party {
    /// Who did it.
    pub peer: Peer,
    /// Such as `called all_reduce(1000 x f32, sum)`.
    pub action: String,
    /// The file and line, where known.
    pub location: Option<String>,
}

impl Peer {
    pub(crate) fn new(rank: usize, host: impl Into<Arc<str>>) -> Self {
        Self { rank, host: host.into(), is_remote: false, world_rank: None }
    }
}

impl Party {
    /// A mismatch, unless `describe` says the same of each of `size` ranks as of this one, `own`.
    pub(crate) fn agree(
        own: usize,
        size: usize,
        peer: impl Fn(usize) -> Peer,
        describe: impl Fn(usize) -> String,
    ) -> Result<(), ErrorKind> {
        let party =
            |rank| Box::new(Self { peer: peer(rank), action: describe(rank), location: None });
        let ours = party(own);
        let other = (0..size).find(|&rank| describe(rank) != ours.action);
        other.map_or(Ok(()), |other| Err(ErrorKind::Mismatch { theirs: party(other), ours }))
    }
}

impl ErrorKind {
    pub(crate) fn system(action: &'static str, cause: std::io::Error) -> Self {
        Self::System { action, cause: Arc::new(cause) }
    }

    pub(crate) fn out_of_memory() -> Self {
        Self::system("allocate room for a peer's data", std::io::ErrorKind::OutOfMemory.into())
    }

    pub(crate) fn culprit(&self) -> Option<usize> {
        match self {
            Self::Rendezvous(error) => error.culprit(),
            _ => self.blamed().map(|peer| peer.rank),
        }
    }

    pub(crate) fn blamed(&self) -> Option<&Peer> {
        match self {
            Self::PeerDied { peer }
            | Self::PeerPanicked { peer }
            | Self::PeerSilent { peer, .. }
            | Self::PeerUnreachable { peer, .. }
            | Self::PeerLeft { peer, .. }
            | Self::PeerFailed { peer, .. } => Some(peer),
            Self::Mismatch { theirs, .. } => Some(&theirs.peer),
            Self::Timeout { missing: peers, .. } | Self::NoQuorum { absent: peers } => {
                peers.first()
            }
            _ => None,
        }
    }
}

impl Error {
    pub(crate) fn on_rank(
        kind: ErrorKind,
        rank: usize,
        size: usize,
        call: Option<Call>,
        caveat: Option<Box<str>>,
    ) -> Self {
        Self(Box::new(Details { kind, reporter: Some((rank, size)), call, caveat }))
    }

    pub(crate) fn call(&self) -> Option<Call> {
        self.0.call
    }

    /// Wraps an error of a layer that starts processes.
    #[doc(hidden)]
    pub fn launch(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        ErrorKind::Launch(error.into().into()).into()
    }

    /// The cause, in fields that a program can match on.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The rank at fault, or the first of them, if the cause lies with a rank. On an
    /// intercommunicator it may be a rank of either side; [`peer`](Self::peer) says which.
    #[doc(alias = "failed_rank")]
    pub fn culprit(&self) -> Option<usize> {
        self.0.kind.culprit()
    }

    /// The [`culprit`](Self::culprit) with its host and side. One that never joined has neither.
    pub fn peer(&self) -> Option<&Peer> {
        self.0.kind.blamed()
    }

    /// The name of the call that failed, such as `all_reduce`.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.call.map(|call| call.fingerprint.name())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The cause leads, so that the first rank that the text names is the one at fault.
        write!(f, "{}", self.0.kind)?;
        self.0.caveat.iter().try_for_each(|caveat| write!(f, " ({caveat})"))?;
        match (self.0.reporter, self.0.call) {
            (Some((rank, size)), Some(call)) => write!(f, " [{call}, on rank {rank} of {size}]"),
            (Some((rank, size)), None) => write!(f, " [on rank {rank} of {size}]"),
            (None, _) => Ok(()),
        }
    }
}

/// The same as `Display`, since this is what a `main` that returns an error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(Details { kind, reporter: None, call: None, caveat: None }))
    }
}

impl From<dist_env::Error> for Error {
    fn from(error: dist_env::Error) -> Self {
        ErrorKind::Environment(Arc::new(error)).into()
    }
}

impl From<dist_rdzv::Error> for Error {
    fn from(error: dist_rdzv::Error) -> Self {
        ErrorKind::Rendezvous(Arc::new(error)).into()
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.is_remote { "remote " } else { "" };
        write!(f, "{side}rank {} on {}", self.rank, self.host)?;
        self.world_rank.map_or(Ok(()), |rank| write!(f, " (world rank {rank})"))
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.peer, self.action)?;
        self.location.as_ref().map_or(Ok(()), |location| write!(f, " at {location}"))
    }
}

fn explain_left(unmatched: &Option<String>) -> String {
    match unmatched {
        Some(message) => format!(
            "and did not send what this call waits for, but a message is waiting: {message}; check the tags"
        ),
        None => "but this call needs it; see why it stopped early".to_owned(),
    }
}

fn describe_missing(missing: &[Peer]) -> String {
    if missing.is_empty() {
        return "no rank is missing, but the call did not finish; raise the limit if it moves much data".to_owned();
    }
    let names = list(missing);
    format!(
        "{names} did not make the matching call; look for a branch that skips it, or raise the limit"
    )
}

fn list(peers: &[Peer]) -> String {
    const NAMED: usize = 8;
    let names = peers.iter().take(NAMED).map(Peer::to_string).collect::<Vec<_>>().join(", ");
    if peers.len() > NAMED { format!("{names} and {} more", peers.len() - NAMED) } else { names }
}

fn advise(cause: &std::io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise `ulimit -n`",
        Some(libc::EFBIG) => "; raise `ulimit -f`",
        _ => "",
    }
}

/// Allocates for a length that a peer chose, so running out of memory is an error and not an abort.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>, ErrorKind> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| ErrorKind::out_of_memory())
}
