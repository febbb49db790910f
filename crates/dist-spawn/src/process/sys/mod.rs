//! The system calls behind [`ProcessTree`](super::ProcessTree), with what differs by system kept below.
//!
//! Whatever runs in a forked child here makes plain system calls and never allocates.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub(super) mod procfs;
#[cfg(not(target_os = "linux"))]
mod unix;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use dist_rdzv::guest::fork_with_descriptors;
#[cfg(target_os = "linux")]
use linux as os;
#[cfg(not(target_os = "linux"))]
use unix as os;

pub(super) use os::{add_descendants, allowed_cores, any_alive};

/// What is set up in a child between fork and exec.
pub(super) struct ChildSetup<'a> {
    /// A descriptor that the child must inherit.
    pub pass: Option<BorrowedFd<'a>>,
    /// Descriptors that the child must not inherit. They need not be open.
    pub withhold: &'a [RawFd],
    /// The CPUs on which the child may run; any, if empty.
    pub cpus: &'a [usize],
}

/// A command whose children each lead a process group that the watchdog knows of.
pub(super) struct PreparedCommand<'a> {
    pub command: &'a mut Command,
}

impl<'a> PreparedCommand<'a> {
    pub fn new(
        command: &'a mut Command,
        death_pipe: BorrowedFd<'a>,
        setup: ChildSetup<'a>,
        has_terminal: bool,
    ) -> Self {
        let (death_pipe, pass) = (death_pipe.as_raw_fd(), setup.pass.map(|fd| fd.as_raw_fd()));
        let (withhold, cpus) = (setup.withhold.to_vec(), setup.cpus.to_vec());
        let prepare = move || {
            os::lead_own_group(has_terminal)?;
            // SAFETY: `PreparedCommand` borrows it, so it was open when `spawn` copied this process.
            let death_pipe = unsafe { BorrowedFd::borrow_raw(death_pipe) };
            super::watchdog::register_group(death_pipe, rustix::process::getpid());
            let flags =
                withhold.iter().map(|&fd| (fd, libc::FD_CLOEXEC)).chain(pass.map(|fd| (fd, 0)));
            for (fd, flags) in flags {
                // SAFETY: this touches no memory, and fails harmlessly on a number that is not open.
                unsafe { libc::fcntl(fd, libc::F_SETFD, flags) };
            }
            if cpus.is_empty() { Ok(()) } else { os::bind_to(&cpus) }
        };
        // SAFETY: `prepare` makes only system calls, with no allocation or lock.
        Self { command: unsafe { command.pre_exec(prepare) } }
    }

    pub fn spawn(&mut self) -> io::Result<Child> {
        // The child registers itself on the death pipe, which any other fork closes.
        fork_with_descriptors(|| self.command.spawn())
    }
}

/// Turns a fresh fork into the watchdog: blocks all signals, closes every descriptor but `keep`,
/// takes a name of its own and frees the parent's memory.
///
/// If the watchdog held a copy of a socket or pipe, the peer would not see the parent close it.
pub(super) fn isolate_watchdog(keep: BorrowedFd<'_>, groups: &[rustix::process::Pid]) {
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
    os::release_memory(groups.as_ptr().addr());
}
