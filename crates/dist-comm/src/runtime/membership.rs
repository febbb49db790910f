//! Keeps a process in its job: it says goodbye when its last communicator goes, or when it exits.

use std::sync::{Arc, Mutex, Once, Weak};

use super::{ExitReason, ProcessState};
use crate::sys;
use crate::util::lock;

/// `process::exit` runs no destructor, so the exit hook needs a way to every node.
static NODES: Mutex<Vec<Weak<ProcessState>>> = Mutex::new(Vec::new());

/// Held by user-facing handles only, so that it never drops on one of our own threads.
pub(crate) struct MembershipGuard(Arc<ProcessState>);

impl MembershipGuard {
    pub(super) fn new(process: &Arc<ProcessState>) -> Arc<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            if !sys::at_exit(leave_at_exit) {
                tracing::warn!(
                    "no exit hook could be set, so peers will take process::exit for a crash"
                );
            }
        });
        let mut nodes = lock(&NODES);
        nodes.retain(|process| process.strong_count() > 0);
        nodes.push(Arc::downgrade(process));
        Arc::new(Self(Arc::clone(process)))
    }
}

impl Drop for MembershipGuard {
    fn drop(&mut self) {
        leave(&self.0);
    }
}

extern "C" fn leave_at_exit() {
    leave_all();
}

/// Says the goodbyes of an exiting process now, for an exit hook that waits on peers and runs before ours.
pub fn leave_all() {
    let nodes: Vec<_> = lock(&NODES).iter().filter_map(Weak::upgrade).collect();
    nodes.iter().for_each(|process| leave(process));
}

/// At exit, a thread is still panicking if its panic hook called `process::exit`.
fn leave(process: &ProcessState) {
    // A forked child has our memory and sockets, but it is not us.
    if process.me.pid == std::process::id() {
        process.leave(if std::thread::panicking() {
            ExitReason::Panicked
        } else {
            ExitReason::Left
        });
    }
}
