//! Keeps a process in its job. It leaves when its last communicator goes, or when it exits.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use dist_rdzv::dial::{Linger, Relay};
use dist_rdzv::guest::{Origin, without_forks};

use super::ProcessState;
use crate::sys;
use crate::types::ExitReason;
use crate::util::{lock, notify};

/// `process::exit` runs no destructor, so the exit hook needs a way to every joined world.
static JOINED: Mutex<Vec<(Origin, Weak<ProcessState>)>> = Mutex::new(Vec::new());

/// The relays of jobs that this process has left, and that other ranks may still need.
static RETIRED: Mutex<Vec<Relay>> = Mutex::new(Vec::new());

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
    let relays = without_forks(|| std::mem::take(&mut *lock(&RETIRED)));
    let patience = Instant::now() + Duration::from_secs(5);
    while !relays.iter().all(Relay::has_ended) {
        if Instant::now() >= patience {
            // Dropping them waits on.
            return notify(format_args!(
                "this rank has ended, and stays to relay for ranks that have not"
            ));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Keeps the relay of a job that this process has left. Its neighbours now connect to each other through
/// it, and the heartbeats on that connection keep it for as long as both run.
pub(super) fn keep_relaying(relay: Relay, peer_timeout: Duration) {
    relay.retire(Linger { unused: Duration::from_secs(1), silent: peer_timeout });
    without_forks(|| {
        let mut retired = lock(&RETIRED);
        retired.retain(|relay| !relay.has_ended());
        retired.push(relay);
    });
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
