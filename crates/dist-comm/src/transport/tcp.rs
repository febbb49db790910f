//! A TCP connection that reads a small frame in one system call, and a large one in place.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use socket2::SockRef;

use crate::sys;
use crate::transport::LinkError;

/// Up to this size, copying a frame is cheaper than another system call or a vectored one.
const SMALL: usize = 4096;

pub(crate) struct Tcp {
    /// Shared with a sleeping thread, which keeps the descriptor open while it polls.
    pub socket: Arc<TcpStream>,
    read_ahead: Box<[u8; SMALL]>,
    unread: Range<usize>,
    gathered: Vec<u8>,
    /// Set by a failed write. What the peer sent before it left can still be read.
    pub is_write_closed: bool,
}

impl Tcp {
    /// `socket` is nonblocking.
    pub(crate) fn new(socket: TcpStream) -> Self {
        let (socket, read_ahead) = (Arc::new(socket), Box::new([0; SMALL]));
        Self { socket, read_ahead, unread: 0..0, gathered: Vec::new(), is_write_closed: false }
    }

    pub(crate) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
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
            socket.send_vectored_with_flags(
                &[IoSlice::new(head), IoSlice::new(body)],
                sys::NO_SIGPIPE,
            )
        };
        written.unwrap_or_else(|error| {
            self.is_write_closed = !is_transient(&error);
            0
        })
    }

    pub(crate) fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        if self.unread.is_empty() {
            let direct = if into.len() < SMALL { 0 } else { into.len() };
            let result = match direct {
                0 => (&*self.socket).read(&mut *self.read_ahead),
                _ => (&*self.socket).read_vectored(&mut [
                    IoSliceMut::new(into),
                    IoSliceMut::new(&mut *self.read_ahead),
                ]),
            };
            let read = match result {
                Ok(0) => return Err(LinkError::Closed),
                Ok(read) => read,
                Err(error) if is_transient(&error) => return Ok(0),
                Err(_) => return Err(LinkError::Closed),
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

    pub(crate) fn has_buffered(&self) -> bool {
        !self.unread.is_empty()
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
