//! Transports: each is an ordered, reliable, nonblocking stream of bytes to one peer, both ways.
//!
//! [`Transport`] is the stream, and [`Connector`] makes one out of a connection that the control
//! thread has authenticated. [`CONNECTORS`] is the only list of them, so the layers above never know
//! which one a link has. `conformance.rs` checks every one against the rules below.

#[cfg(test)]
mod conformance;
mod encrypted;
#[cfg(test)]
pub(crate) mod memory;
pub(crate) mod rdma;
mod selection;
mod shm;
mod tcp;

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use selection::Transport as TransportKind;
pub(crate) use selection::{choose_rdma, classify, is_cabled_ring, replaces_shared_memory};
#[cfg(any(test, fuzzing))]
pub(crate) use {shm::fuzz, tcp::Tcp};

use dist_rdzv::dial::Encryptable;
use dist_rdzv::guest::CloseOnFork;

use crate::progress::{Doorbell, Interest, ProgressEngine};
use crate::types::{ErrorKind, Member, Options};

/// Every transport, the preferred first. A link takes the first that reaches its peer.
const CONNECTORS: &[&dyn Connector] = &[
    #[cfg(test)]
    &memory::MemoryConnector,
    &shm::ShmConnector,
    &rdma::RdmaConnector,
    &encrypted::EncryptedConnector,
    &tcp::TcpConnector,
];

/// One end of a stream. No method waits.
pub(crate) trait Transport: Send {
    /// Writes a prefix of `head` followed by `body`. Less than all means that the stream is full, or
    /// has ended; only `read` reports the end. The next write must begin with the bytes that were left.
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize;

    /// Fills a prefix of `into`, which is not empty. 0 means that nothing has arrived. When the peer
    /// shuts down gracefully, the error comes after every byte that it wrote.
    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError>;

    /// Whether it holds received bytes that would wake no parked thread, and so must be read now.
    fn has_buffered(&self) -> bool;

    /// A descriptor that is ready whenever reading, or writing if the caller `wants_write`, would
    /// achieve anything. With it, one system call tests many streams. With none, the caller just tries.
    fn readiness(&self, _wants_write: bool) -> Option<Interest> {
        None
    }

    /// Does the upkeep that reads and writes leave out. It is called now and then while a thread waits.
    fn poll(&mut self) {}

    /// Takes the place of `poll` before a thread parks. Afterwards new bytes, and new room if the caller
    /// `wants_write`, must ring the process's doorbell or make one of `interests` ready. The caller
    /// tries to read and write once more before it sleeps.
    fn arm_wakeup(&mut self, wants_write: bool, interests: &mut Vec<Interest>);

    /// The control plane has learnt that the peer is gone. A transport that cannot see that by itself
    /// must now report the end, after the bytes that it has.
    fn on_peer_exit(&mut self);

    /// This process is leaving, and writes no more.
    fn shutdown_write(&mut self);

    /// Whether closing now could lose written bytes.
    fn has_unacked(&self) -> bool;

    /// Ends the stream now. Dropping it is not enough for a peer that waits, since a parked thread may
    /// keep a descriptor from `arm_wakeup` open a little longer.
    fn close(&mut self);

    /// Whether it can stop carrying bytes while both its ends run, and so needs heartbeats.
    fn can_stall(&self) -> bool {
        true
    }

    /// Like `write`, but the peer may go on reading `body` where it lies. Later writes count what it has
    /// taken, as usual. Until they have counted all, `body` must stay as it is, unless it is recalled. The
    /// peer must get it with `read`, since `peek` need not show it.
    fn write_or_lend(&mut self, head: &[u8], body: &[u8]) -> usize {
        self.write(head, body)
    }

    /// Takes back what is lent. The next write still begins at the first byte that none has counted.
    fn recall(&mut self) {}

    /// Whether each write is a system call, so that short ones are worth gathering.
    fn is_write_costly(&self) -> bool {
        false
    }

    /// Writes all of `head` and `body`, or nothing. A transport may always decline.
    fn write_whole(&mut self, _head: &[u64], _body: &[u8]) -> bool {
        false
    }

    /// The next bytes of the stream, where they lie: none if nothing has arrived. They stay in the stream
    /// until they are consumed or read. A transport may always answer `None`, and the caller then reads.
    fn peek(&mut self) -> Result<Option<&[u8]>, LinkError> {
        Ok(None)
    }

    /// Takes the first `len` of the bytes that `peek` has just shown.
    fn consume(&mut self, _len: usize) {}
}

/// Sets up one kind of transport. Both ends of a link must choose the same.
pub(crate) trait Connector: Sync {
    fn reaches(&self, local: &LocalEnd, peer: &Member) -> bool;

    /// On the dialling end: memory to share with the peer, which is one of `on_host` processes of this
    /// host. If there is any, the connection is a local socket, and carries it.
    fn allocate(&self, _on_host: usize) -> io::Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// On both ends: makes the transport and gives it to `local.owner`, now or from another thread.
    /// It runs on the control thread, which must not wait.
    fn open(&self, local: &Arc<LocalEnd>, connected: Connected) -> io::Result<()>;
}

/// An authenticated connection, on which nothing more has been sent.
pub(crate) struct Connected {
    pub peer: Arc<Member>,
    /// Nonblocking. It is encrypted if it is TCP and the options ask for that.
    pub socket: Encryptable<CloseOnFork<TcpStream>>,
    /// What [`Connector::allocate`] gave, on either end.
    pub memory: io::Result<Arc<OwnedFd>>,
}

/// What connectors know of this process.
pub(crate) struct LocalEnd {
    pub me: Arc<Member>,
    pub options: Options,
    pub doorbell: Arc<Doorbell>,
    pub fabric: rdma::Fabric,
    pub progress: Arc<ProgressEngine>,
    pub owner: Arc<dyn Owner>,
}

impl LocalEnd {
    pub(crate) fn connector_for(&self, peer: &Member) -> &'static dyn Connector {
        *CONNECTORS.iter().find(|it| it.reaches(self, peer)).expect("TCP reaches every peer")
    }
}

/// The process that transports are made for.
pub(crate) trait Owner: Send + Sync {
    fn add_transport(&self, peer: Arc<Member>, transport: Box<dyn Transport>);

    /// This process cannot do its part: fails all its communicators, and tells their other ranks why.
    fn break_down(&self, cause: ErrorKind);

    /// Whether it has left the job or failed as a whole, and so will use no new transport.
    fn has_stopped(&self) -> bool;
}

/// Why a link ended, or one communicator's use of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("its connection closed")]
    Closed,
    #[error("it closed the communicator")]
    Left,
    #[error("it sent {0}")]
    Protocol(&'static str),
    #[error("bytes from it were altered on the way, and fail authentication")]
    Altered,
    #[error("RDMA to it failed ({0}); see the cables, and DIST_RDMA_DEVICES")]
    Rdma(&'static str),
}
