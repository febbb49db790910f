//! The system calls behind [`Family`](super::Family), with what differs by system kept below.
//!
//! Whatever runs in a forked child here makes plain system calls and never allocates.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod procfs;
#[cfg(not(target_os = "linux"))]
mod unix;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

#[cfg(target_os = "linux")]
use linux as os;
#[cfg(not(target_os = "linux"))]
use unix as os;

pub(super) use os::{add_descendants, allowed_cores, any_alive};

/// Starts `command` as the leader of a process group that the guardian knows of.
pub(super) fn spawn(
    command: &mut Command,
    lifeline: BorrowedFd<'_>,
    pass: BorrowedFd<'_>,
    cpus: &[usize],
    has_terminal: bool,
) -> io::Result<Child> {
    let descriptors = [lifeline.as_raw_fd(), pass.as_raw_fd()];
    let cpus = cpus.to_vec();
    let prepare = move || {
        // SAFETY: both were borrowed, and so open, when `spawn` below copied this process.
        let [lifeline, pass] = descriptors.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        os::lead_own_group(has_terminal)?;
        super::guardian::announce(lifeline, rustix::process::getpid());
        rustix::io::fcntl_setfd(pass, rustix::io::FdFlags::empty())?;
        if cpus.is_empty() { Ok(()) } else { os::bind_to(&cpus) }
    };
    // SAFETY: `prepare` makes only system calls, with no allocation or lock.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Makes a forked process deaf to signals, and lets go of every descriptor but `keep`: a
/// copy held here would hide the parent's closing of a socket or pipe from its peer.
pub(super) fn become_guardian(keep: BorrowedFd<'_>) {
    let mut all = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `sigfillset` initialises the set before `sigprocmask` reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), std::ptr::null_mut());
    }
    let keep = keep.as_raw_fd();
    if !os::close_all_except(keep) {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        for fd in (0..limit.unwrap_or(u64::MAX).min(1 << 20) as i32).filter(|&fd| fd != keep) {
            // SAFETY: the owners of these descriptors never run again in this process.
            unsafe { libc::close(fd) };
        }
    }
    os::rename(c"dist-guardian");
}
