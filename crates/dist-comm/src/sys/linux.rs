//! The Linux versions: memfds and abstract sockets, neither of which can leave a file behind.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CpuSet;
use socket2::SockAddr;

/// Zeroed shared memory, which unlike `/dev/shm` has no size limit of its own. Its size is sealed,
/// because a peer that shrank it would cause a SIGBUS in this process.
pub(super) fn shared_memory(len: usize) -> io::Result<OwnedFd> {
    // Past this limit the kernel would end the process with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| len as u64 > most) {
        return Err(io::Error::from_raw_os_error(libc::EFBIG));
    }
    let fd =
        rustix::fs::memfd_create("distworld", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&fd, len as u64)?;
    rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// Leaves a mapping out of forked children. If that fails, a child merely has a copy that it never uses.
///
/// # Safety
/// No child may touch the range.
pub(super) unsafe fn withhold_from_forks(base: *mut libc::c_void, len: usize) {
    // SAFETY: the advice changes nothing in this process, and the caller answers for its children.
    let _ = unsafe { rustix::mm::madvise(base, len, rustix::mm::Advice::LinuxDontFork) };
}

pub(crate) fn local_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

/// Does nothing, since an abstract name goes away with its socket.
pub(crate) fn remove_local_name(_name: &str) {}

/// The names that local sockets are bound to now.
pub(crate) fn local_names() -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    Ok(table.lines().filter_map(|line| Some(line.split_once(" @")?.1.to_owned())).collect())
}

/// Whether the other end of a local socket belongs to this user or to root.
pub(crate) fn is_same_user(socket: BorrowedFd<'_>) -> bool {
    // The peer's pid is 0 for a TCP socket or across containers. rustix's wrapper has a type that
    // cannot hold that, so this calls libc.
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, place) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the call writes at most `len` bytes to `peer`, for which any bytes are valid.
    let status =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len) };
    status == 0 && (peer.uid == 0 || peer.uid == rustix::process::geteuid().as_raw())
}

/// Identifies the running kernel, so it is equal for processes that compete for the same cores.
pub(crate) fn kernel_identity() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Tells the cgroups of one kernel apart. Each container sees its own as the root, so the path alone
/// would not.
pub(crate) fn cgroup_identity() -> Vec<u8> {
    let root = std::fs::metadata("/sys/fs/cgroup").map_or(0, |root| root.ino());
    [std::fs::read("/proc/self/cgroup").unwrap_or_default(), root.to_le_bytes().into()].concat()
}

/// Tells the network namespaces of one kernel apart.
pub(crate) fn network_identity() -> u64 {
    std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino())
}

/// The cores that this thread may run on, as a bit map; empty if unknown.
pub(crate) fn allowed_cpus() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    let mut words = Vec::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)) {
        words.resize(cpu / 64 + 1, 0);
        words[cpu / 64] |= 1 << (cpu % 64);
    }
    words
}

/// How many bytes written to a TCP socket the peer's kernel has not yet acknowledged.
pub(crate) fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket TIOCOUTQ is SIOCOUTQ, which writes one int through the pointer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    (status == 0).then_some(bytes as usize)
}

/// The `send` flag that keeps a write to a closed socket from raising SIGPIPE.
pub(crate) const NO_SIGPIPE: libc::c_int = libc::MSG_NOSIGNAL;

/// The `recvmsg` flag that keeps a received descriptor from being inherited by a child process.
pub(crate) const RECEIVE_FLAGS: rustix::net::RecvFlags = rustix::net::RecvFlags::CMSG_CLOEXEC;

/// Fills each buffer from its address in another process. Returns whether all were filled.
pub(crate) fn read_process_memory(pid: u32, pieces: [(usize, &mut [u8]); 2]) -> bool {
    let vector = |base, iov_len| libc::iovec { iov_base: base, iov_len };
    let total = pieces.iter().map(|(_, into)| into.len()).sum::<usize>();
    let remote = pieces.each_ref().map(|(at, into)| vector(*at as *mut _, into.len()));
    let local = pieces.map(|(_, into)| vector(into.as_mut_ptr().cast(), into.len()));
    // SAFETY: the call writes only to the two buffers, which are borrowed mutably. The kernel checks the
    // other process's addresses.
    let read =
        unsafe { libc::process_vm_readv(pid as _, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
    read == total as isize
}
