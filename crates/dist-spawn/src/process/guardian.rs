//! A tiny process that kills a family of children when their parent dies, even by SIGKILL.
//!
//! It sleeps on a pipe whose other end only the parent keeps open. `PR_SET_PDEATHSIG`
//! would not do: it follows the thread rather than the process, and misses grandchildren.
//!
//! The guardian is a fork that never calls exec, so it needs no program on disk. Other
//! threads may have held locks at the fork, so it never allocates, locks or panics.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal};

use super::{MAX_GROUPS, sys};

pub(super) struct Guardian {
    pid: Pid,
    lifeline: PipeWriter,
    /// Kept so that a write never raises SIGPIPE, should somebody kill the guardian.
    _reader: PipeReader,
}

impl Guardian {
    pub fn start() -> io::Result<Self> {
        let (reader, lifeline) = io::pipe()?;
        let groups = Vec::with_capacity(MAX_GROUPS);
        // SAFETY: the child runs only `guard`, which makes plain system calls, stays within
        // the capacity of `groups`, and leaves by `_exit`.
        let pid = match unsafe { libc::fork() } {
            0 => guard(reader.as_fd(), groups),
            pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?,
        };
        // Out of our group, so that a SIGKILL for the whole job spares it. Done on this
        // side, so that it holds before the first child starts.
        let _ = rustix::process::setpgid(Some(pid), Some(pid));
        Ok(Self { pid, lifeline, _reader: reader })
    }

    /// Where a new child announces itself with [`announce`], so that it is never unguarded.
    pub fn lifeline(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }

    pub fn watch(&self, group: Pid) {
        announce(self.lifeline(), group);
    }

    pub fn forget(&self, group: Pid) {
        send(self.lifeline(), -group.as_raw_nonzero().get());
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        super::wait_for(self.pid);
    }
}

/// Puts a group under guard. Safe to call between fork and exec.
pub(super) fn announce(lifeline: BorrowedFd<'_>, group: Pid) {
    send(lifeline, group.as_raw_nonzero().get());
}

/// A message is a group's id, negated to forget it. Pipes keep so short a write whole.
fn send(lifeline: BorrowedFd<'_>, message: i32) {
    let _ = retry_on_intr(|| rustix::io::write(lifeline, &message.to_ne_bytes()));
}

fn guard(lifeline: BorrowedFd<'_>, mut groups: Vec<Pid>) -> ! {
    sys::become_guardian(lifeline, &groups);
    let mut message = [0; 4];
    while retry_on_intr(|| rustix::io::read(lifeline, &mut message)) == Ok(message.len()) {
        let message = i32::from_ne_bytes(message);
        let Some(group) = Pid::from_raw(message.saturating_abs()) else { continue };
        if message < 0 {
            groups.retain(|&known| known != group);
        } else if groups.len() < groups.capacity() {
            groups.push(group);
        }
    }
    // Stopped first, so that no parent exits before we have found its children.
    for signal in [Signal::STOP, Signal::KILL] {
        sys::add_descendants(&mut groups);
        groups.iter().for_each(|&group| _ = rustix::process::kill_process_group(group, signal));
    }
    // SAFETY: `_exit` ends the process without running the parent's exit handlers.
    unsafe { libc::_exit(0) }
}
