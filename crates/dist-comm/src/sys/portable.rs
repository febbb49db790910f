//! The versions for other Unix systems: POSIX shared memory that is unlinked at once, and sockets
//! named under `/tmp`. `linux.rs` documents what each item is for.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::shm;
use socket2::SockAddr;

/// This is not `$TMPDIR`, because all ranks must agree on it, and because a socket's path is
/// limited to about 100 bytes.
const SOCKET_FOLDER: &str = "/tmp";

fn socket_path(name: &str) -> PathBuf {
    Path::new(SOCKET_FOLDER).join(name)
}

pub(super) fn shared_memory(len: usize) -> io::Result<OwnedFd> {
    let name = format!("/distworld.{:016x}", super::random_id()?);
    let flags = shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR;
    let fd = shm::open(name.as_str(), flags, shm::Mode::RUSR | shm::Mode::WUSR)?;
    shm::unlink(name.as_str())?;
    rustix::fs::ftruncate(&fd, len as u64)?;
    Ok(fd)
}

/// There is no portable way, so a child has a copy that it never uses.
pub(super) unsafe fn withhold_from_forks(_base: *mut libc::c_void, _len: usize) {}

pub(crate) fn local_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(socket_path(name))
}

pub(crate) fn remove_local_name(name: &str) {
    let _ = std::fs::remove_file(socket_path(name));
}

pub(crate) fn local_names() -> io::Result<Vec<String>> {
    Ok(std::fs::read_dir(SOCKET_FOLDER)?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect())
}

pub(crate) fn is_same_user(socket: BorrowedFd<'_>) -> bool {
    let (mut user, mut group) = (0, 0);
    // SAFETY: `getpeereid` writes one id through each pointer.
    let status = unsafe { libc::getpeereid(socket.as_raw_fd(), &raw mut user, &raw mut group) };
    status == 0 && (user == 0 || user == rustix::process::geteuid().as_raw())
}

pub(crate) fn kernel_identity() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().to_vec()
}

pub(crate) fn network_identity() -> u64 {
    0
}

pub(crate) fn cgroup_identity() -> Vec<u8> {
    Vec::new()
}

pub(crate) fn allowed_cpus() -> Vec<u64> {
    Vec::new()
}

/// There is no portable way to ask, so a process that shuts down waits for its peer to close
/// instead.
pub(crate) fn unacknowledged_bytes(_socket: BorrowedFd<'_>) -> Option<usize> {
    None
}

/// No flag is needed, because sockets are made with `SO_NOSIGPIPE` here.
pub(crate) const NO_SIGPIPE: libc::c_int = 0;

pub(crate) const RECEIVE_FLAGS: rustix::net::RecvFlags = rustix::net::RecvFlags::empty();

/// There is no portable way to read another process's memory.
pub(crate) fn read_process_memory(_pid: u32, _pieces: [(usize, &mut [u8]); 2]) -> bool {
    false
}
