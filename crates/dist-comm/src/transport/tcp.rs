//! The TCP transport. It reads a small frame in one system call, and a large one in place.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use dist_rdzv::guest::CloseOnFork;
use rustix::event::PollFlags;
use socket2::SockRef;

use super::{Connected, Connector, LinkError, LocalEnd, Transport};
use crate::progress::Interest;
use crate::sys;
use crate::types::Member;
use crate::util::is_transient;

/// Up to this size, copying a frame is cheaper than another system call or a vectored one.
const SMALL: usize = 4096;
/// How much one read takes of a run of small frames.
const READ_AHEAD: usize = 64 << 10;

pub(super) struct TcpConnector;

impl Connector for TcpConnector {
    fn reaches(&self, _: &LocalEnd, _: &Member) -> bool {
        true
    }

    fn open(&self, local: &Arc<LocalEnd>, connected: Connected) -> io::Result<()> {
        local
            .owner
            .add_transport(connected.peer, Box::new(Tcp::new(connected.socket.into_inner())));
        Ok(())
    }
}

pub(crate) struct Tcp {
    /// Shared with a parked thread, which keeps the descriptor open while it polls.
    socket: Arc<CloseOnFork<TcpStream>>,
    read_ahead: Vec<u8>,
    /// The part of `read_ahead` that the caller has not had yet.
    unread: Range<usize>,
    /// Whether small frames have been arriving faster than a small read takes them.
    is_crowded: bool,
    /// Also set by a failed write. What the peer sent before it left can still be read.
    is_write_closed: bool,
}

impl Tcp {
    /// `socket` is nonblocking.
    pub(crate) fn new(socket: CloseOnFork<TcpStream>) -> Self {
        let (socket, read_ahead) = (Arc::new(socket), vec![0; SMALL]);
        Self { socket, read_ahead, unread: 0..0, is_crowded: false, is_write_closed: false }
    }
}

impl Transport for Tcp {
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        if self.is_write_closed {
            return 0;
        }
        let socket = SockRef::from(&*self.socket);
        let written = if body.is_empty() {
            socket.send_with_flags(head, sys::NO_SIGPIPE)
        } else {
            socket.send_vectored_with_flags(&[head, body].map(IoSlice::new), sys::NO_SIGPIPE)
        };
        written.inspect_err(|error| self.is_write_closed = !is_transient(error)).unwrap_or(0)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        if self.unread.is_empty() && into.len() >= SMALL {
            let (direct, ahead) = (into.len(), &mut self.read_ahead[..SMALL]);
            let read =
                count((&**self.socket).read_vectored(&mut [into, ahead].map(IoSliceMut::new)))?;
            (self.unread, self.is_crowded) = (0..read.saturating_sub(direct), false);
            return Ok(read.min(direct));
        }
        let bytes = self.peek()?.unwrap_or_default();
        let len = into.len().min(bytes.len());
        into[..len].copy_from_slice(&bytes[..len]);
        self.consume(len);
        Ok(len)
    }

    fn peek(&mut self) -> Result<Option<&[u8]>, LinkError> {
        if self.unread.is_empty() {
            let room = if self.is_crowded { READ_AHEAD } else { SMALL };
            self.read_ahead.resize(self.read_ahead.len().max(room), 0);
            self.unread = 0..count((&**self.socket).read(&mut self.read_ahead[..room]))?;
            self.is_crowded |= self.unread.len() == room;
        }
        Ok(Some(&self.read_ahead[self.unread.clone()]))
    }

    fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    fn is_write_costly(&self) -> bool {
        true
    }

    fn has_buffered(&self) -> bool {
        !self.unread.is_empty()
    }

    fn readiness(&self, wants_write: bool) -> Option<Interest> {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, wants_write && !self.is_write_closed);
        Some((self.socket.clone(), events))
    }

    fn arm_wakeup(&mut self, wants_write: bool, interests: &mut Vec<Interest>) {
        interests.extend(self.readiness(wants_write));
    }

    /// The socket reports the peer's end by itself.
    fn on_peer_exit(&mut self) {}

    fn shutdown_write(&mut self) {
        self.is_write_closed = true;
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn has_unacked(&self) -> bool {
        // The FIN counts as one byte. Its acknowledgement is often delayed, and nothing depends on it.
        sys::unacknowledged_bytes(self.socket.as_fd()).is_none_or(|bytes| bytes > 1)
    }

    fn close(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// How many bytes a read gave, which is none if it would have had to wait.
fn count(result: io::Result<usize>) -> Result<usize, LinkError> {
    match result {
        Ok(read @ 1..) => Ok(read),
        Err(error) if is_transient(&error) => Ok(0),
        _ => Err(LinkError::Closed),
    }
}
