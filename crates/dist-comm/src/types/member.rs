//! What every process of a job knows about each of the others, and how one stops being a member.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ErrorKind, Peer, ProcessId};

/// A process of the job, this one included.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: ProcessId,
    pub pid: u32,
    /// The id of rank 0 of the world that it joined. A job has several worlds after a spawn.
    pub world: ProcessId,
    pub world_rank: usize,
    pub host_name: Arc<str>,
    /// Equal for the processes of one host.
    pub host: u64,
    /// Whether it shares memory with the other processes of its host.
    pub shares_memory: bool,
    /// Whether more ranks compete for its cores than there are cores, so that spinning only hurts.
    pub is_oversubscribed: bool,
    pub connectivity: Connectivity,
    /// Where it listens, the likeliest first. Empty if it has no control thread.
    pub addresses: Vec<SocketAddr>,
    /// Whether those are instead ports of other ranks, which relay this process's connections to it.
    pub is_relayed: bool,
    /// Set by the control thread when it learns that the process is gone.
    #[serde(skip)]
    pub exit_reason: OnceLock<ExitReason>,
}

/// How a process stopped being a member of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ExitReason {
    /// It shut down gracefully.
    Left,
    /// Its address refuses connections, and nobody saw how it ended. It may have left gracefully.
    Refused(String),
    Died,
    Panicked,
    /// It answered no heartbeat for this long.
    Silent(Duration),
    Unreachable(String),
}

/// Which processes one can reach over RDMA.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Connectivity {
    #[default]
    Nobody,
    /// It is on a switched fabric. `choices` is equal for processes that choose among ports of the same
    /// names.
    Everyone { choices: u64, local_rank: usize },
    /// It has direct cables to these peers.
    Cabled { peers: Vec<ProcessId>, prefers_ring: bool },
}

/// The two local (Unix-domain) sockets of a process.
#[derive(Clone, Copy)]
pub(crate) enum LocalSocket {
    /// Takes connections from the processes of its host.
    Listener,
    /// Takes the datagrams that wake its sleeping threads.
    Doorbell,
}

impl LocalSocket {
    /// What the socket's name begins and ends with. The process's id stands between the two.
    pub(crate) fn affixes(self, pid: u32) -> (String, &'static str) {
        (format!("distworld.{pid}."), [".door", ".bell"][self as usize])
    }

    pub(crate) fn name(self, pid: u32, id: ProcessId) -> String {
        let (prefix, suffix) = self.affixes(pid);
        format!("{prefix}{:016x}{suffix}", id.0)
    }
}

impl Member {
    /// Whether it has left the job in any way, or has been given up for lost.
    #[inline]
    pub(crate) fn has_exited(&self) -> bool {
        self.exit_reason.get().is_some()
    }

    /// Whether this process has given it up, although it may still be running.
    pub(crate) fn is_given_up(&self) -> bool {
        matches!(self.exit_reason.get(), Some(ExitReason::Silent(_) | ExitReason::Unreachable(_)))
    }

    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        self.shares_memory && other.shares_memory && self.host == other.host
    }

    pub(crate) fn socket_name(&self, socket: LocalSocket) -> String {
        socket.name(self.pid, self.id)
    }
}

impl ExitReason {
    /// Whether it fails every communicator that has the process, and not only the calls that need it.
    pub(crate) fn is_fatal(&self) -> bool {
        !matches!(self, Self::Left | Self::Refused(_))
    }

    /// The error of a call that needed `peer`, which exited for this reason.
    pub(crate) fn blame(&self, peer: Peer) -> ErrorKind {
        match self.clone() {
            Self::Left => ErrorKind::PeerLeft { peer, unmatched: None },
            Self::Died => ErrorKind::PeerDied { peer },
            Self::Panicked => ErrorKind::PeerPanicked { peer },
            Self::Silent(silence) => ErrorKind::PeerSilent { peer, silence },
            Self::Refused(reason) | Self::Unreachable(reason) => {
                ErrorKind::PeerUnreachable { peer, reason }
            }
        }
    }
}
