//! The connection between a newcomer and a listener. It carries the job's secret, so it is encrypted
//! with the job's key whatever `DIST_ENCRYPT` says. Its socket is nonblocking.
//!
//! Each end first sends the mark of its build in the clear, so that any two versions can tell that they
//! differ. A listener that cannot decrypt what follows answers with bytes that the newcomer cannot
//! either, so a wrong key does not look like a lost connection.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use dist_env::Key;
use dist_rdzv::dial::{Encryptable, Role, is_altered};
use dist_rdzv::guest::CloseOnFork;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::runtime::join::record::FORMAT;
use crate::sys::QuietSocket;

const PREFIX: usize = size_of::<u32>();
/// Room for the addresses of the largest world. Only a holder of the key can make a process allocate it.
const MAX_MESSAGE: usize = 64 << 20;

pub(super) struct Channel {
    stream: Encryptable<QuietSocket<CloseOnFork<Socket>>>,
    role: Role,
    key: Key,
    incoming: Vec<u8>,
}

/// The other end's first bytes were not the mark of this build.
#[derive(Debug, thiserror::Error)]
#[error("something that is no listener of distworld answered")]
pub(super) struct OtherMark {
    pub is_distworld: bool,
}

impl Channel {
    pub(super) fn new(socket: CloseOnFork<Socket>, role: Role, key: &Key) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        let mut socket = QuietSocket(socket);
        socket.write_all(&FORMAT)?;
        Ok(Self {
            stream: Encryptable::plain(socket),
            role,
            key: key.clone(),
            incoming: Vec::new(),
        })
    }

    /// Whether the other end has shown that it is this build of distworld. That proves nothing.
    pub(super) fn has_mark(&self) -> bool {
        self.stream.is_encrypted()
    }

    pub(super) fn local_address(&self) -> Option<SocketAddr> {
        self.stream.inner().0.local_addr().ok()?.as_socket()
    }

    /// Whether the other end, which has nothing to say at present, is still there.
    pub(super) fn is_quiet(&self) -> bool {
        let peeked = self.stream.inner().0.peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// The next message. After `WouldBlock` it may be called again.
    pub(super) fn try_receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.handshake()?;
        self.fill(PREFIX)?;
        let len = self.incoming.first_chunk().map_or(0, |it| u32::from_le_bytes(*it) as usize);
        if len > MAX_MESSAGE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
        }
        self.fill(PREFIX + len)?;
        let message = postcard::from_bytes(&std::mem::take(&mut self.incoming)[PREFIX..]);
        message.map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a garbled message"))
    }

    /// After `TimedOut` it may be called again.
    pub(super) fn receive<T: DeserializeOwned>(&mut self, deadline: Instant) -> io::Result<T> {
        self.retry(PollFlags::IN, deadline, Self::try_receive)
    }

    pub(super) fn send(&mut self, message: &impl Serialize, deadline: Instant) -> io::Result<()> {
        self.retry(PollFlags::IN, deadline, Self::handshake)?;
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let bytes = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            rest = &rest[self.retry(PollFlags::OUT, deadline, |this| this.stream.write(rest))?..];
        }
        Ok(())
    }

    fn handshake(&mut self) -> io::Result<()> {
        if !self.has_mark() {
            self.fill(FORMAT.len())?;
            let mark = std::mem::take(&mut self.incoming);
            if mark != FORMAT {
                return Err(io::Error::other(OtherMark { is_distworld: mark[..4] == FORMAT[..4] }));
            }
            self.stream.encrypt(self.role, self.key.as_bytes(), b"distworld newcomer")?;
        }
        self.stream.handshake().inspect_err(|error| {
            if self.role == Role::Server && is_altered(error) {
                let _ = self.stream.inner_mut().write(b"wrong key");
            }
        })
    }

    /// Reads until `len` bytes have come.
    fn fill(&mut self, len: usize) -> io::Result<()> {
        let missing = len.saturating_sub(self.incoming.len()) as u64;
        (&mut self.stream).take(missing).read_to_end(&mut self.incoming)?;
        if self.incoming.len() < len { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// Repeats `attempt` whenever the socket is `ready`, for as long as it would block.
    fn retry<T>(
        &mut self,
        ready: PollFlags,
        deadline: Instant,
        mut attempt: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt(self) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            // An interruption only brings the next attempt forward.
            let _ = rustix::event::poll(&mut [PollFd::new(self, ready)], Some(&left));
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.inner().0.as_fd()
    }
}
