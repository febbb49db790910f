//! Reaches a PMI server: through the descriptor that it left us, or at its address.

use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::time::Instant;

use dist_env::Endpoint;
use socket2::{Socket, Type};

use crate::deadline::time_left;
use crate::error::{Error, Result};
use crate::guest::CloseOnFork;
use crate::stores::tcp::dial;

/// Duplicates `PMI_FD`. The original stays open, since we do not own it, but is marked
/// close-on-exec so that no child inherits it.
///
/// A rank's child therefore has the variable without the descriptor, and may have opened a socket
/// of its own at that number. Every close-on-exec descriptor is closed by exec, so one that has the
/// flag now is not as the launcher passed it, and is refused untouched. The mark set here never
/// refuses a later join of this process: [`claim_pmi`](crate::rejoin::claim_pmi) lets only the
/// first join get this far.
pub(super) fn inherited(fd: RawFd) -> Result<CloseOnFork<Socket>> {
    let unusable = |why: io::Error| {
        Error::Protocol(format!(
            "PMI_FD={fd} is no open socket ({why}). Either a wrapper closed it, or this process is \
             a rank's child; set DIST_RENDEZVOUS to meet without PMI, or DIST_LAUNCHER=none to run alone"
        ))
    };
    // SAFETY: this call takes no pointer and changes nothing.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    if flags < 0 {
        return Err(unusable(io::Error::last_os_error()));
    }
    if flags & libc::FD_CLOEXEC != 0 {
        return Err(Error::Protocol(format!(
            "PMI_FD={fd} is close-on-exec, which a descriptor inherited from the launcher cannot \
             be. Either this process is a rank's child and has reused the number, or another \
             library has taken the descriptor; set DIST_RENDEZVOUS to meet without PMI, or \
             DIST_LAUNCHER=none to run alone"
        )));
    }
    let socket = CloseOnFork::open(|| {
        // SAFETY: this call takes no pointer, and only fails if `fd` is not open.
        let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
        if copy < 0 {
            return Err(unusable(io::Error::last_os_error()));
        }
        // SAFETY: the call above has just made `copy`, so it is open and nothing else owns it.
        Ok(unsafe { Socket::from_raw_fd(copy) })
    })?;
    if socket.r#type().map_err(unusable)? != Type::STREAM {
        return Err(unusable(io::Error::other("it is not a stream")));
    }
    socket.set_nonblocking(false).map_err(unusable)?;
    // SAFETY: this call takes no pointer, and changes only what happens to `fd` on exec.
    unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    Ok(socket)
}

/// Connects to `PMI_PORT`. The launcher listens before it starts any rank, so there is no need to
/// retry: each address is tried once, with an equal share of the time left.
pub(super) fn connect(endpoint: &Endpoint, deadline: Instant) -> Result<CloseOnFork<Socket>> {
    let failed = |cause| Error::io(format!("connecting to PMI_PORT={endpoint}"), cause);
    let addresses = dial::resolve(&endpoint.host, deadline).map_err(failed)?;
    let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for (index, mut address) in addresses.iter().copied().enumerate() {
        address.set_port(endpoint.port);
        let share = time_left(deadline) / (addresses.len() - index) as u32;
        match dial::open(address, Instant::now() + share) {
            Ok((socket, _)) => return Ok(socket),
            Err(error) => cause = error,
        }
    }
    Err(failed(cause))
}
