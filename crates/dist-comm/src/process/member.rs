//! The processes of a job, and how each stops being one.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Peer};
use crate::id::ProcessId;
use crate::rdma::Reach;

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
    pub is_crowded: bool,
    /// To whom it has an RDMA port.
    pub reach: Reach,
    /// Where it listens, the likeliest first.
    pub addresses: Vec<SocketAddr>,
    #[serde(skip)]
    pub departure: OnceLock<Departure>,
}

/// How a process stopped being part of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Departure {
    Left,
    /// Nothing listens at its address, and nobody saw it go. It may well have left in good order.
    Vanished(String),
    Died,
    Panicked,
    Silent(Duration),
    Unreachable(String),
}

impl Member {
    pub(crate) fn has_departed(&self) -> bool {
        self.departure.get().is_some()
    }

    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        self.shares_memory && other.shares_memory && self.host == other.host
    }

    pub(crate) fn door_name(&self) -> String {
        door_name(self.pid, self.id)
    }

    pub(crate) fn bell_name(&self) -> String {
        bell_name(self.pid, self.id)
    }
}

/// The local socket on which a process takes connections.
pub(super) fn door_name(pid: u32, id: ProcessId) -> String {
    format!("{SOCKET_PREFIX}.{pid}.{:016x}.door", id.0)
}

pub(super) fn bell_name(pid: u32, id: ProcessId) -> String {
    format!("{SOCKET_PREFIX}.{pid}.{:016x}.bell", id.0)
}

impl Departure {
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
