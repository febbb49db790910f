//! The *watchdog*: a tiny process that kills a tree of children when their parent dies, even by
//! SIGKILL.
//!
//! It sleeps on the *parent-death pipe*, whose write end only the parent keeps open, so that end of
//! file means that the parent is gone. The same pipe tells it which process groups to kill.
//! `PR_SET_PDEATHSIG` would not do: it follows the thread rather than the process, and misses
//! grandchildren.
//!
//! The watchdog is a fork that never calls exec, so it needs no program on disk. Other threads may
//! have held locks at the fork, so it never allocates, locks or panics. In `ps` it is named
//! `dist-guardian`.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};

use dist_rdzv::guest::CloseOnFork;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal};

use super::{MAX_GROUPS, sys};

pub(super) struct Watchdog {
    pid: Pid,
    death_pipe: CloseOnFork<PipeWriter>,
    /// The parent's copy of the read end. Without it, a write would raise SIGPIPE if somebody had
    /// killed the watchdog.
    _reader: PipeReader,
}

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let (death_pipe, reader) =
            CloseOnFork::open_with(|| io::pipe().map(|(read, write)| (write, read)))?;
        let groups = Vec::with_capacity(MAX_GROUPS);
        // SAFETY: the child runs only `run`, which makes plain system calls, stays within
        // the capacity of `groups`, and leaves by `_exit`.
        let pid = match unsafe { libc::fork() } {
            0 => run(reader.as_fd(), groups),
            pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?,
        };
        // Move the watchdog to a process group of its own, so that a SIGKILL for the parent's group
        // spares it. The parent does this, so that it is done before the first child starts.
        let _ = rustix::process::setpgid(Some(pid), Some(pid));
        Ok(Self { pid, death_pipe, _reader: reader })
    }

    /// The pipe's write end. A new child calls [`register_group`] on it before exec, so there is no
    /// moment at which the child runs and the watchdog does not know of it.
    pub fn death_pipe(&self) -> BorrowedFd<'_> {
        self.death_pipe.as_fd()
    }

    pub fn add_group(&self, group: Pid) {
        register_group(self.death_pipe(), group);
    }

    pub fn remove_group(&self, group: Pid) {
        send(self.death_pipe(), -group.as_raw_nonzero().get());
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        super::wait_for(self.pid);
    }
}

/// Adds `group` to those that the watchdog kills. Safe to call between fork and exec.
pub(super) fn register_group(death_pipe: BorrowedFd<'_>, group: Pid) {
    send(death_pipe, group.as_raw_nonzero().get());
}

/// A message is a group's id to add it, or the negated id to remove it. A write this short to a
/// pipe is atomic, so messages of several processes never mix.
fn send(death_pipe: BorrowedFd<'_>, message: i32) {
    let _ = retry_on_intr(|| rustix::io::write(death_pipe, &message.to_ne_bytes()));
}

/// The watchdog's whole life: keeps the list of groups until the pipe closes, and then kills them.
fn run(death_pipe: BorrowedFd<'_>, mut groups: Vec<Pid>) -> ! {
    sys::isolate_watchdog(death_pipe, &groups);
    let mut message = [0; 4];
    while retry_on_intr(|| rustix::io::read(death_pipe, &mut message)) == Ok(message.len()) {
        let message = i32::from_ne_bytes(message);
        let Some(group) = Pid::from_raw(message.saturating_abs()) else { continue };
        if message < 0 {
            groups.retain(|&known| known != group);
        } else if groups.len() < groups.capacity() {
            groups.push(group);
        }
    }
    // A descendant can be found only through its living parent. So stop every group first, and look
    // for descendants once more before killing.
    for signal in [Signal::STOP, Signal::KILL] {
        sys::add_descendants(&mut groups);
        groups.iter().for_each(|&group| _ = rustix::process::kill_process_group(group, signal));
    }
    // SAFETY: `_exit` ends the process without running the parent's exit handlers.
    unsafe { libc::_exit(0) }
}
