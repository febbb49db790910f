//! Keeps a process in its job. It leaves when its last communicator goes, or when it exits.

use std::sync::{Arc, Mutex, Once, Weak};

use super::ProcessState;
use crate::sys;
use crate::types::ExitReason;
use crate::util::lock;

/// `process::exit` runs no destructor, so the exit hook needs a way to every joined world.
static JOINED: Mutex<Vec<Weak<ProcessState>>> = Mutex::new(Vec::new());

/// The process leaves its job when this drops. Leaving waits for the library's own threads, so only the
/// user's handles hold it, and never a task or the control thread.
pub(crate) struct Membership(pub Arc<ProcessState>);

impl Membership {
    pub(super) fn new(process: Arc<ProcessState>) -> Arc<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            if !sys::at_exit(leave_at_exit) {
                tracing::warn!(
                    "no exit hook could be set, so peers will take process::exit for a crash"
                );
            }
        });
        let mut joined = lock(&JOINED);
        joined.retain(|process| process.strong_count() > 0);
        joined.push(Arc::downgrade(&process));
        Arc::new(Self(process))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        leave(&self.0);
    }
}

extern "C" fn leave_at_exit() {
    leave_all();
}

/// Leaves every job now. It is for an exit hook that runs before this crate's, and waits for peers.
pub fn leave_all() {
    let joined: Vec<_> = lock(&JOINED).iter().filter_map(Weak::upgrade).collect();
    joined.iter().for_each(|process| leave(process));
}

fn leave(process: &ProcessState) {
    // A forked child has a copy of this state and shares its sockets, but it is no member of the job.
    if process.me.pid == std::process::id() {
        // In the exit hook, a thread is still panicking if its panic hook called `process::exit`.
        process.leave(if std::thread::panicking() {
            ExitReason::Panicked
        } else {
            ExitReason::Left
        });
    }
}
