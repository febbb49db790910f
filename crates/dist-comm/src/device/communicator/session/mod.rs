//! A *session* is the state of one device communicator in one process.
//!
//! The caller's thread queues each call on a stream (`issue`), and gives it an *id* that counts
//! this rank's calls from 1. The `monitor` tracks the call until it *retires*: it matches the other
//! ranks' calls, and has run with no abort on any rank that it depends on. The monitor has no
//! thread. It is driven by whichever thread waits, and by the `watchdog`, which is also the only
//! thread that aborts or destroys NCCL's communicator.
//!
//! Invariant: the session has failed exactly when its private host communicator has. So the host
//! communicator carries a failure here to the other ranks, and theirs to this one.

mod connect;
mod fold_stream;
mod issue;
mod launch_order;
mod monitor;
mod scratch;
mod side_stream;
mod watchdog;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::{CudaEvent, DriverError};

pub(super) use issue::{Issuer, Work};
pub(super) use watchdog::SessionGuard;

use super::plan::Planner;
use crate::api::Communicator;
use crate::device::gpu::CallersContext;
use crate::device::nccl::{Library, NcclComm};
use crate::device::{Gpu, try_lock};
use crate::types::{Call, Error, ErrorKind, Result};
use crate::util::lock;
use fold_stream::FoldStream;
use launch_order::LaunchOrder;
use monitor::{Monitor, Update};
use scratch::Scratch;

/// What a rank gets ready before it knows whether the others can form a communicator.
pub(crate) struct Resources {
    gpu: Gpu,
    pub library: Library,
    scratch: Scratch,
    fold_stream: FoldStream,
}

impl Resources {
    pub(crate) fn new(
        gpu: Gpu,
        library: Library,
        scratch_bytes: usize,
    ) -> Result<Self, DriverError> {
        let (scratch, fold_stream) = (Scratch::new(&gpu, scratch_bytes)?, FoldStream::new(&gpu)?);
        Ok(Self { gpu, library, scratch, fold_stream })
    }
}

pub(crate) struct Session {
    pub host: Communicator,
    pub gpu: Gpu,
    pub planner: Planner,
    nccl: NcclComm,
    /// Locked while a call is being queued, which puts concurrent calls in one order.
    issue_state: Mutex<issue::IssueState>,
    launch_order: Arc<LaunchOrder>,
    monitor: Mutex<Monitor>,
    updates: Sender<Update>,
    /// The CUDA events of retired calls, for reuse.
    spare_events: Receiver<Arc<CudaEvent>>,
    /// How many calls have been issued, which is also the id of the latest.
    issued: AtomicU64,
    /// How many of those have retired.
    retired: AtomicU64,
    watchdog: OnceLock<Thread>,
    /// Whether the watchdog is polling slowly, and so must be woken for a new call.
    is_watchdog_idle: AtomicBool,
    is_closing: AtomicBool,
    /// Whether NCCL's communicator has been aborted or destroyed, so that it uses no buffer any
    /// more.
    has_nccl_ended: AtomicBool,
    /// Whether some call has returned the failure to the user. If none has, closing prints it.
    is_failure_reported: AtomicBool,
}

impl Session {
    fn new(host: Communicator, resources: Resources) -> Self {
        let Resources { gpu, library, scratch, fold_stream } = resources;
        let ((updates, inbox), (recycler, spare_events)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        Self {
            planner: Planner {
                rank: host.rank(),
                size: host.size(),
                scratch: scratch.address,
                scratch_bytes: scratch.bytes,
            },
            monitor: Mutex::new(Monitor::new(&host, inbox, recycler)),
            launch_order: launch_order::join(host.comm().process.me.id, gpu.index()),
            host,
            gpu,
            nccl: NcclComm::new(library),
            issue_state: Mutex::new(issue::IssueState::new(scratch, fold_stream)),
            updates,
            spare_events,
            issued: 0.into(),
            retired: 0.into(),
            watchdog: OnceLock::new(),
            is_watchdog_idle: false.into(),
            is_closing: false.into(),
            has_nccl_ended: false.into(),
            is_failure_reported: false.into(),
        }
    }

    /// Waits until the calls made so far have retired.
    pub(super) fn wait(&self) -> Result<()> {
        self.host.refuse_if_inherited()?;
        let issued = self.issued.load(Ordering::Acquire);
        self.drive_until(|| self.has_retired(issued));
        self.check_failure()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub(super) fn test(&self) -> Result<bool> {
        self.host.refuse_if_inherited()?;
        let issued = self.issued.load(Ordering::Acquire);
        self.advance();
        let has_retired = self.has_retired(issued);
        self.check_failure().map(|()| has_retired)
    }

    pub(super) fn check_failure(&self) -> Result<()> {
        let Some(kind) = self.failure() else { return Ok(()) };
        let call = lock(&self.monitor).call_at_fault(self.host.comm());
        Err(self.report(kind.clone(), call))
    }

    fn report(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        self.is_failure_reported.store(true, Ordering::Relaxed);
        self.host.comm().error(kind, call)
    }

    fn failure(&self) -> Option<&ErrorKind> {
        self.host.comm().failure()
    }

    fn has_retired(&self, id: u64) -> bool {
        self.retired.load(Ordering::Acquire) >= id
    }

    fn is_idle(&self) -> bool {
        self.has_retired(self.issued.load(Ordering::Acquire))
    }

    fn advance(&self) {
        if let Some(mut monitor) = try_lock(&self.monitor) {
            let _callers = CallersContext::keep();
            monitor.advance(self);
        }
    }

    /// Drives the monitor until `is_done` returns true or the session fails.
    fn drive_until(&self, mut is_done: impl FnMut() -> bool) {
        poll_until(|| {
            self.advance();
            self.failure().is_some() || is_done()
        });
    }

    fn tell_monitor(&self, update: Update) {
        // The receiver lives as long as this sender.
        let _ = self.updates.send(update);
        if self.is_watchdog_idle.load(Ordering::SeqCst) {
            self.wake_watchdog();
        }
    }

    fn wake_watchdog(&self) {
        self.watchdog.get().into_iter().for_each(Thread::unpark);
    }

    /// How long to wait for NCCL or the GPU to stop before giving up on it.
    fn shutdown_timeout(&self) -> Duration {
        self.host.comm().process.options.peer_timeout.min(Duration::from_secs(10))
    }
}

/// Polls `is_done`, since neither NCCL nor a CUDA event offers a wait with a timeout. Each sleep is
/// at most 1% of the time waited so far, which bounds the delay that sleeping adds.
fn poll_until(mut is_done: impl FnMut() -> bool) {
    const YIELD_FOR: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);
    let start = Instant::now();
    while !is_done() {
        match start.elapsed() {
            waited if waited < YIELD_FOR => std::thread::yield_now(),
            waited => std::thread::sleep(LONGEST_SLEEP.min(waited / 100)),
        }
    }
}

/// Polls for at most `limit`, and returns whether `is_done` came true.
fn poll_for(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let (start, mut came_true) = (Instant::now(), false);
    poll_until(|| {
        came_true = is_done();
        came_true || start.elapsed() >= limit
    });
    came_true
}
