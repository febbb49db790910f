//! A process's doorbell: a local datagram socket that its parked threads watch. To ring it is to send
//! it a byte.
//!
//! A futex would be cheaper, but with a socket one `poll` waits for shared memory and TCP alike.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use dist_rdzv::guest::CloseOnFork;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys;

pub(crate) struct Doorbell {
    socket: CloseOnFork<Socket>,
    address: SockAddr,
}

impl Doorbell {
    pub(crate) fn bind(name: &str) -> io::Result<Self> {
        let address = sys::local_address(name)?;
        let socket = unbound()?;
        socket.bind(&address)?;
        Ok(Self { socket, address })
    }

    /// Rings the doorbell at `address`. Errors are ignored: if its queue is full it has been rung
    /// already, and if it is gone there is nobody to wake.
    pub(crate) fn ring(&self, address: &SockAddr) {
        let sent = self.socket.send_to(&[0], address);
        // Unread datagrams count against their sender's buffer, so ours may be full while the
        // receiver's is empty. A fresh socket has an empty one.
        if sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && let Ok(spare) = unbound()
        {
            let _ = spare.send_to(&[0], address);
        }
    }

    pub(crate) fn ring_own(&self) {
        self.ring(&self.address);
    }

    pub(crate) fn drain(&self) {
        const MOST_RINGS: usize = 1024;
        (0..MOST_RINGS).find(|_| self.socket.recv(&mut [MaybeUninit::uninit()]).is_err());
    }
}

fn unbound() -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::open(|| Socket::new(Domain::UNIX, Type::DGRAM, None))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
