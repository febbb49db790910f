//! A blocking stream socket on which every read and write keeps to one deadline.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::deadline::time_left;
use crate::guest::CloseOnFork;

/// Linux rounds a socket's timeout up by as much as an eighth, so a long one would overshoot the
/// deadline by seconds. A long wait is therefore a series of short ones.
const MAX_SOCKET_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct DeadlineSocket {
    socket: CloseOnFork<Socket>,
    pub deadline: Instant,
}

impl DeadlineSocket {
    pub fn new(socket: CloseOnFork<Socket>, deadline: Instant) -> Self {
        Self { socket, deadline }
    }

    /// Repeats `attempt`, which is given the time left, until it ends other than by a timeout.
    fn until_deadline(
        &self,
        mut attempt: impl FnMut(Duration) -> io::Result<usize>,
    ) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        if self.socket.is_inherited() {
            return Err(io::Error::other(
                "a forked child cannot use its parent's connection; connect again",
            ));
        }
        loop {
            let left = time_left(self.deadline);
            // Less than a microsecond would round to zero, which means no timeout.
            if left < Duration::from_micros(1) {
                return Err(TimedOut.into());
            }
            match attempt(left.min(MAX_SOCKET_TIMEOUT)) {
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => {}
                result => return result,
            }
        }
    }
}

impl Read for DeadlineSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.until_deadline(|left| {
            // macOS refuses to set options once the peer has closed. The error is safe to ignore,
            // since a read from such a socket cannot block.
            let _ = self.socket.set_read_timeout(Some(left));
            (&*self.socket).read(buffer)
        })
    }
}

impl Write for DeadlineSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.until_deadline(|left| {
            let _ = self.socket.set_write_timeout(Some(left));
            self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether `error` means that the peer closed or reset the connection.
pub(crate) fn is_disconnect(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}
