//! The control plane's only way to the operating system. The driver implements it with sockets, and the
//! simulator with a virtual network. No method waits.

use std::any::Any;
use std::io;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use mio::Token;
use socket2::SockAddr;

use crate::types::Member;

/// Is reported when a connection may be waiting to be accepted.
pub(super) const LISTENER: Token = Token(1);

pub(super) trait Network {
    /// Begins to connect. From then on `token` is reported whenever the stream's state changes.
    fn connect(&self, address: &SockAddr, token: Token) -> io::Result<Box<dyn Stream>>;

    /// Takes a connection that waits at any of the process's listeners, and gives it `token`.
    fn accept(&self, token: Token) -> io::Result<Option<Box<dyn Stream>>>;

    fn nonce(&self) -> io::Result<[u8; 32]>;

    /// How many descriptors the process may have.
    fn max_descriptors(&self) -> usize;

    /// See [`Connector::allocate`](crate::transport::Connector::allocate).
    fn allocate(&self, peer: &Member, on_host: usize) -> io::Result<Option<OwnedFd>>;

    /// Makes an authenticated stream the link to `peer`.
    fn open_link(
        &self,
        peer: Arc<Member>,
        stream: Box<dyn Stream>,
        memory: io::Result<Arc<OwnedFd>>,
    ) -> io::Result<()>;
}

/// One end of a connection, TCP or local. Dropping it closes that. Only a local one carries descriptors.
pub(super) trait Stream: Any {
    fn read(&mut self, into: &mut [u8], attachment: &mut Option<OwnedFd>) -> io::Result<usize>;

    fn write(&mut self, bytes: &[u8], attachment: Option<BorrowedFd<'_>>) -> io::Result<usize>;

    /// Goes on agreeing on keys, where it encrypts. Nothing is to be written until this has succeeded.
    fn exchange_keys(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Whether it has connected, and waits for the other end's part of that.
    fn awaits_keys(&self) -> bool {
        false
    }

    fn peer_ip(&self) -> Option<IpAddr>;

    /// Whether it is local, and its other end belongs to this user or to root.
    fn is_same_user(&self) -> bool;
}

/// Whether a call failed for lack of descriptors or memory.
pub(super) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}
