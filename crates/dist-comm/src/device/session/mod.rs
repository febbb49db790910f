//! One device communicator's state in one process.
//!
//! The caller's thread queues work and posts notices of it (`issue`). The `monitor` follows them
//! until each call is known to match its peers', and to have run with no abort here or there. Whoever
//! waits drives the monitor, and so does the `watchdog`, the only thread that ends NCCL.
//!
//! Invariant: the session has failed exactly when its private host communicator has. That is what
//! carries a failure to the other ranks, and brings theirs.

mod issue;
mod monitor;
mod relay;
mod scratch;
mod watchdog;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::CudaEvent;

pub(super) use issue::{Issuer, Work};
pub(super) use scratch::Scratch;
pub(super) use watchdog::Owner;

use super::nccl::{Handle, Library};
use super::plan::Planner;
use super::{Gpu, try_lock};
use crate::api::Communicator;
use crate::types::{Call, Error, ErrorKind, Result};
use crate::util::lock;
use monitor::{Monitor, Notice};

pub(crate) struct Session {
    pub host: Communicator,
    pub gpu: Gpu,
    pub planner: Planner,
    nccl: Handle,
    /// Held for the whole of a call.
    line: Mutex<issue::Line>,
    monitor: Mutex<Monitor>,
    notices: Sender<Notice>,
    /// The events of retired calls.
    spare_events: Receiver<Arc<CudaEvent>>,
    /// How many calls have been made. A call's ticket is this count with the call included.
    made: AtomicU64,
    /// How many of those are known to have succeeded.
    retired: AtomicU64,
    watchdog: OnceLock<Thread>,
    /// Whether the watchdog must be woken for a new call.
    is_dozing: AtomicBool,
    is_closing: AtomicBool,
    /// Whether NCCL will touch no buffer any more.
    has_nccl_ended: AtomicBool,
    /// Whether a caller has been given the failure.
    is_failure_known: AtomicBool,
}

impl Session {
    fn new(host: Communicator, gpu: Gpu, library: Library, scratch: Scratch) -> Self {
        let ((notices, inbox), (recycler, spare_events)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        Self {
            planner: Planner {
                rank: host.rank(),
                size: host.size(),
                scratch: scratch.address(),
                scratch_bytes: scratch.bytes(),
            },
            monitor: Mutex::new(Monitor::new(&host, inbox, recycler)),
            host,
            gpu,
            nccl: Handle::new(library),
            line: Mutex::new(issue::Line::new(scratch)),
            notices,
            spare_events,
            made: 0.into(),
            retired: 0.into(),
            watchdog: OnceLock::new(),
            is_dozing: false.into(),
            is_closing: false.into(),
            has_nccl_ended: false.into(),
            is_failure_known: false.into(),
        }
    }

    /// Waits until the calls made so far have retired.
    pub(super) fn wait(&self) -> Result<()> {
        let made = self.made.load(Ordering::Acquire);
        self.drive_until(|| self.has_retired(made));
        self.health()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub(super) fn test(&self) -> Result<bool> {
        let made = self.made.load(Ordering::Acquire);
        self.advance();
        let has_retired = self.has_retired(made);
        self.health().map(|()| has_retired)
    }

    pub(super) fn health(&self) -> Result<()> {
        let Some(kind) = self.failure() else { return Ok(()) };
        let call = lock(&self.monitor).call_at_fault(self.host.comm());
        Err(self.report(kind.clone(), call))
    }

    fn report(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        self.is_failure_known.store(true, Ordering::Relaxed);
        self.host.comm().error(kind, call)
    }

    fn failure(&self) -> Option<&ErrorKind> {
        self.host.comm().failure()
    }

    fn has_retired(&self, ticket: u64) -> bool {
        self.retired.load(Ordering::Acquire) >= ticket
    }

    fn is_idle(&self) -> bool {
        self.has_retired(self.made.load(Ordering::Acquire))
    }

    fn advance(&self) {
        if let Some(mut monitor) = try_lock(&self.monitor) {
            monitor.advance(self);
        }
    }

    /// Also ends once the session has failed.
    fn drive_until(&self, mut is_over: impl FnMut() -> bool) {
        poll_until(|| {
            self.advance();
            self.failure().is_some() || is_over()
        });
    }

    fn notify(&self, notice: Notice) {
        // The receiver lives as long as this sender.
        let _ = self.notices.send(notice);
        if self.is_dozing.load(Ordering::SeqCst) {
            self.wake_watchdog();
        }
    }

    fn wake_watchdog(&self) {
        self.watchdog.get().into_iter().for_each(Thread::unpark);
    }

    /// How long an ending waits for NCCL.
    fn patience(&self) -> Duration {
        self.host.comm().process.options.peer_timeout.min(Duration::from_secs(10))
    }
}

/// NCCL and CUDA events can only be polled. Naps grow with the wait, and add about 1% to it.
fn poll_until(mut is_over: impl FnMut() -> bool) {
    const YIELD_FOR: Duration = Duration::from_millis(5);
    const LONGEST_NAP: Duration = Duration::from_millis(2);
    let start = Instant::now();
    while !is_over() {
        match start.elapsed() {
            waited if waited < YIELD_FOR => std::thread::yield_now(),
            waited => std::thread::sleep(LONGEST_NAP.min(waited / 100)),
        }
    }
}

/// Whether `is_over` came true within `limit`.
fn poll_for(limit: Duration, mut is_over: impl FnMut() -> bool) -> bool {
    let (start, mut came_true) = (Instant::now(), false);
    poll_until(|| {
        came_true = is_over();
        came_true || start.elapsed() >= limit
    });
    came_true
}
