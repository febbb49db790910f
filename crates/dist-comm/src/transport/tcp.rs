//! The TCP transport. It reads a small frame in one system call, and a large one in place.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use socket2::SockRef;

use super::{Connected, Connector, LinkError, LocalEnd, Transport};
use crate::progress::Interest;
use crate::sys;
use crate::types::Member;
use crate::util::is_transient;

/// Up to this size, copying a frame is cheaper than another system call or a vectored one.
const SMALL: usize = 4096;

pub(super) struct TcpConnector;

impl Connector for TcpConnector {
    fn reaches(&self, _: &LocalEnd, _: &Member) -> bool {
        true
    }

    fn open(&self, local: &Arc<LocalEnd>, connected: Connected) -> io::Result<()> {
        local.owner.add_transport(connected.peer, Box::new(Tcp::new(connected.socket)));
        Ok(())
    }
}

pub(crate) struct Tcp {
    /// Shared with a parked thread, which keeps the descriptor open while it polls.
    socket: Arc<TcpStream>,
    read_ahead: Box<[u8; SMALL]>,
    /// The part of `read_ahead` that the caller has not had yet.
    unread: Range<usize>,
    gathered: Vec<u8>,
    /// Also set by a failed write. What the peer sent before it left can still be read.
    is_write_closed: bool,
}

impl Tcp {
    /// `socket` is nonblocking.
    pub(crate) fn new(socket: TcpStream) -> Self {
        let (socket, read_ahead) = (Arc::new(socket), Box::new([0; SMALL]));
        Self { socket, read_ahead, unread: 0..0, gathered: Vec::new(), is_write_closed: false }
    }
}

impl Transport for Tcp {
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        if self.is_write_closed {
            return 0;
        }
        let socket = SockRef::from(&*self.socket);
        let written = if head.len() + body.len() <= SMALL {
            self.gathered.clear();
            self.gathered.extend_from_slice(head);
            self.gathered.extend_from_slice(body);
            socket.send_with_flags(&self.gathered, sys::NO_SIGPIPE)
        } else {
            socket.send_vectored_with_flags(&[head, body].map(IoSlice::new), sys::NO_SIGPIPE)
        };
        written.inspect_err(|error| self.is_write_closed = !is_transient(error)).unwrap_or(0)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        if self.unread.is_empty() {
            let (mut socket, ahead) = (&*self.socket, &mut self.read_ahead[..]);
            let direct = if into.len() < SMALL { 0 } else { into.len() };
            let result = match direct {
                0 => socket.read(ahead),
                _ => socket.read_vectored(&mut [&mut *into, ahead].map(IoSliceMut::new)),
            };
            let read = match result {
                Ok(read @ 1..) => read,
                Err(error) if is_transient(&error) => return Ok(0),
                _ => return Err(LinkError::Closed),
            };
            self.unread = 0..read.saturating_sub(direct);
            if direct > 0 {
                return Ok(read.min(direct));
            }
        }
        let len = into.len().min(self.unread.len());
        into[..len].copy_from_slice(&self.read_ahead[self.unread.start..][..len]);
        self.unread.start += len;
        Ok(len)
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
