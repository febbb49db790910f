//! The processes of a job, and how each stops being one.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::{ErrorKind, Peer, ProcessId};

/// What the names of our local sockets begin with. A process's pid and id follow.
pub(crate) const SOCKET_PREFIX: &str = "distworld";

/// A process of the job, this one included.
#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: ProcessId,
    pub pid: u32,
    /// The first process of the world that it joined, and its own rank there.
    pub world: ProcessId,
    pub world_rank: usize,
    pub host_name: Arc<str>,
    /// Equal for the processes of one host.
    pub host: u64,
    /// Whether it shares memory with the other processes of its host.
    pub shares_memory: bool,
    /// Whether it competes for its cores with more ranks than there are cores.
    pub is_oversubscribed: bool,
    /// To whom it has an RDMA port.
    pub connectivity: Connectivity,
    /// Where it listens, the likeliest first.
    pub addresses: Vec<SocketAddr>,
    #[serde(skip)]
    pub exit_reason: OnceLock<ExitReason>,
}

/// How a process stopped being part of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ExitReason {
    Left,
    /// Nothing listens at its address, and nobody saw it go. It may well have left in good order.
    Vanished(String),
    Died,
    Panicked,
    Silent(Duration),
    Unreachable(String),
}

impl Member {
    pub(crate) fn has_exited(&self) -> bool {
        self.exit_reason.get().is_some()
    }

    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        self.shares_memory && other.shares_memory && self.host == other.host
    }

    pub(crate) fn listener_name(&self) -> String {
        listener_name(self.pid, self.id)
    }

    pub(crate) fn doorbell_name(&self) -> String {
        doorbell_name(self.pid, self.id)
    }
}

/// The local socket on which a process takes connections.
pub(crate) fn listener_name(pid: u32, id: ProcessId) -> String {
    format!("{SOCKET_PREFIX}.{pid}.{:016x}.door", id.0)
}

pub(crate) fn doorbell_name(pid: u32, id: ProcessId) -> String {
    format!("{SOCKET_PREFIX}.{pid}.{:016x}.bell", id.0)
}

impl ExitReason {
    /// Whether it fails every communicator of the process, rather than the calls that need it.
    pub(crate) fn is_fatal(&self) -> bool {
        !matches!(self, Self::Left | Self::Vanished(_))
    }

    /// Whether the process may yet be running.
    pub(crate) fn is_unconfirmed(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Unreachable(_))
    }

    pub(crate) fn blame(&self, peer: Peer) -> ErrorKind {
        match self.clone() {
            Self::Left => ErrorKind::PeerLeft { peer },
            Self::Died => ErrorKind::PeerDied { peer },
            Self::Panicked => ErrorKind::PeerPanicked { peer },
            Self::Silent(silence) => ErrorKind::PeerSilent { peer, silence },
            Self::Vanished(reason) | Self::Unreachable(reason) => {
                ErrorKind::PeerUnreachable { peer, reason }
            }
        }
    }
}

/// To whom a process has an RDMA port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Connectivity {
    #[default]
    Nobody,
    /// It is on a switched fabric.
    Everyone,
    Cabled {
        peers: Vec<ProcessId>,
        prefers_ring: bool,
    },
}

impl Connectivity {
    pub(crate) fn includes(&self, peer: &Member) -> bool {
        match self {
            Self::Nobody => false,
            Self::Everyone => true,
            Self::Cabled { peers, .. } => peers.contains(&peer.id),
        }
    }
}
