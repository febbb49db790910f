//! Wakes a sleeping process of this host.
//!
//! A datagram socket rather than a futex, so that one `poll` covers shared memory and TCP alike.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys;

pub(crate) struct Doorbell {
    socket: Socket,
    address: SockAddr,
}

impl Doorbell {
    pub(crate) fn bind(name: &str) -> io::Result<Self> {
        let address = sys::local_address(name)?;
        let socket = unbound()?;
        socket.bind(&address)?;
        Ok(Self { socket, address })
    }

    /// Errors are of no use here: a full queue has a ring pending, and a missing one has no sleeper.
    pub(crate) fn ring(&self, address: &SockAddr) {
        let sent = self.socket.send_to(&[0], address);
        // Rings that nobody has collected count against the sender, so it may be our queue that is full.
        if sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && let Ok(spare) = unbound()
        {
            let _ = spare.send_to(&[0], address);
        }
    }

    pub(super) fn ring_own(&self) {
        self.ring(&self.address);
    }

    pub(super) fn silence(&self) {
        const MOST_RINGS: usize = 1024;
        (0..MOST_RINGS).find(|_| self.socket.recv(&mut [MaybeUninit::uninit()]).is_err());
    }
}

fn unbound() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
