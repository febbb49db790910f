//! Keeps a process in its job. It leaves when its last communicator goes, or when it exits.

use std::sync::{Arc, Mutex, Once, Weak};

use dist_rdzv::guest::{Origin, without_forks};

use super::ProcessState;
use crate::sys;
use crate::types::ExitReason;
use crate::util::lock;

/// `process::exit` runs no destructor, so the exit hook needs a way to every joined world.
static JOINED: Mutex<Vec<(Origin, Weak<ProcessState>)>> = Mutex::new(Vec::new());

/// The process leaves its job when this drops. Leaving waits for the library's own threads, so only the
/// user's handles hold it, and never a task or the control thread.
pub(crate) struct Membership(pub Arc<ProcessState>, Origin);

impl Membership {
    pub(super) fn new(process: Arc<ProcessState>) -> Arc<Self> {
        static HOOK: Once = Once::new();
        let (origin, mut lacks_hook) = (Origin::here(), false);
        without_forks(|| {
            HOOK.call_once(|| lacks_hook = !sys::at_exit(leave_at_exit));
            let mut joined = lock(&JOINED);
            joined.retain(|(_, process)| process.strong_count() > 0);
            joined.push((origin, Arc::downgrade(&process)));
        });
        if lacks_hook {
            tracing::warn!(
                "no exit hook could be set, so peers will take process::exit for a crash"
            );
        }
        Arc::new(Self(process, origin))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        leave(self.1, &self.0);
    }
}

extern "C" fn leave_at_exit() {
    leave_all();
}

/// Leaves every job now. It is for an exit hook that runs before this crate's, and waits for peers.
pub fn leave_all() {
    for (origin, process) in without_forks(|| lock(&JOINED).clone()) {
        process.upgrade().inspect(|process| leave(origin, process));
    }
}

fn leave(origin: Origin, process: &ProcessState) {
    // A forked child has a copy of this state, but it is no member of the job. Only the pid gives away
    // one that was made by a bare system call, which runs no fork handler.
    if !origin.is_inherited() && process.me.pid == std::process::id() {
        // In the exit hook, a thread is still panicking if its panic hook called `process::exit`.
        process.leave(if std::thread::panicking() {
            ExitReason::Panicked
        } else {
            ExitReason::Left
        });
    }
}
