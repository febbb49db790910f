//! The watchdog: a thread for each session that drives the monitor, and shuts NCCL down when the
//! session fails or closes, whatever the user's threads are doing.
//!
//! Aborting or destroying NCCL's communicator can block, and so can freeing device memory. So they
//! run only on this thread, and other threads wait for them with a timeout.

use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use dist_rdzv::guest::{LeakOnFork, spawn_thread, without_forks};

use super::{Resources, Session, poll_for, poll_until};
use crate::api::Communicator;
use crate::device::gpu::CallersContext;
use crate::types::{Cause, ErrorKind, Result};
use crate::util::lock;

/// The watchdog polls every `BUSY_TICK` while calls are pending and for `BUSY_FOR` afterwards, and
/// otherwise every `IDLE_TICK`.
const BUSY_TICK: Duration = Duration::from_millis(1);
const BUSY_FOR: Duration = Duration::from_millis(500);
const IDLE_TICK: Duration = Duration::from_millis(50);

/// Every open session. `process::exit` runs no destructor, so an exit hook closes them instead.
static GUARDS: Mutex<Vec<Weak<SessionGuard>>> = Mutex::new(Vec::new());

/// Closes its session when dropped. The user's handles share it, while the watchdog holds the
/// session directly and so does not keep it open.
pub(crate) struct SessionGuard {
    /// A forked child has our memory, but neither our threads nor our GPU.
    session: LeakOnFork<Arc<Session>>,
    thread: LeakOnFork<JoinHandle<()>>,
    /// Set as the guard is dropped. It comes last, since dropping the session changes the context.
    callers: Option<CallersContext>,
}

impl SessionGuard {
    /// Starts a session and its watchdog. Nothing else may use `host`.
    pub(crate) fn start(host: Communicator, resources: Resources) -> Result<Arc<Self>> {
        let session = Arc::new(Session::new(host, resources));
        let watched = Arc::clone(&session);
        let thread = spawn_thread("dist-gpu", move || watched.watch()).map_err(|cause| {
            session.host.comm().fail_with(ErrorKind::system("start the GPU's watchdog", cause))
        })?;
        session.watchdog.get_or_init(|| thread.thread().clone());
        let (session, thread) = (LeakOnFork::new(session), LeakOnFork::new(thread));
        let guard = Arc::new(Self { session, thread, callers: None });
        without_forks(|| {
            let mut guards = lock(&GUARDS);
            guards.retain(|guard| guard.strong_count() > 0);
            guards.push(Arc::downgrade(&guard));
        });
        Ok(guard)
    }

    /// Registers the exit hook. Hooks run in reverse order of registration, so call this once NCCL
    /// has started: sessions then close before NCCL and CUDA tear themselves down, and before the
    /// host communicator's graceful shutdown.
    pub(crate) fn close_at_exit() {
        extern "C" fn close_all() {
            let guards = without_forks(|| lock(&GUARDS).clone());
            guards.iter().filter_map(Weak::upgrade).for_each(|guard| guard.close());
        }
        static HOOK: Once = Once::new();
        without_forks(|| HOOK.call_once(|| _ = crate::sys::at_exit(close_all)));
    }

    fn close(&self) {
        // A child that was made without the handlers of `fork` runs the exit hook too.
        let is_child = || self.session.host.comm().process.me.pid != std::process::id();
        if self.session.is_inherited() || is_child() || self.is_closing.load(Ordering::Acquire) {
            return;
        }
        let (session, comm) = (&**self.session, self.session.host.comm());
        let limit = comm.process.options.peer_timeout;
        if std::thread::panicking() {
            comm.fail_by_panic();
        } else if !poll_for(limit, || session.is_idle() || session.failure().is_some()) {
            let reason = format!(
                "it closed its device communicator, and {limit:.1?} later its calls had not finished"
            );
            comm.fail(Cause::Failed(comm.group.rank, reason));
        }
        let is_unreported =
            !session.is_idle() && !session.is_failure_reported.load(Ordering::Relaxed);
        if is_unreported
            && !std::thread::panicking()
            && let Err(error) = session.check_failure()
        {
            crate::util::notify(format_args!("GPU calls that nobody waited for failed: {error}"));
        }
        session.is_closing.store(true, Ordering::Release);
        session.wake_watchdog();
        if !poll_for(session.shutdown_timeout(), || self.thread.is_finished()) {
            tracing::warn!("NCCL or the GPU is slow to stop, and is left to the watchdog");
        }
        session.host.close();
    }
}

impl Deref for SessionGuard {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.callers = (!self.session.is_inherited()).then(CallersContext::keep);
        self.close();
    }
}

impl Session {
    fn watch(&self) {
        // In the default capture mode, this thread's event queries would invalidate a CUDA graph
        // that another thread is capturing.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` outlives the call.
        let _ =
            (self.gpu.make_current(), unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) });
        self.drive_monitor();
        self.end_nccl();
        self.has_nccl_ended.store(true, Ordering::Release);
        self.free_scratch();
        while !self.is_closing.load(Ordering::Acquire) {
            std::thread::park();
        }
        lock(&self.monitor).stop();
    }

    fn drive_monitor(&self) {
        let (mut seen, mut busy_at) = (0, Instant::now());
        loop {
            self.advance();
            if self.failure().is_some() || self.is_closing.load(Ordering::Acquire) {
                return;
            }
            if !self.is_idle() {
                busy_at = Instant::now();
            }
            let is_idle = busy_at.elapsed() > BUSY_FOR;
            // A caller increments `issued` and then reads the flag, and this thread does the
            // reverse. So either the caller wakes this thread, or this thread sees the new call.
            self.is_watchdog_idle.store(is_idle, Ordering::SeqCst);
            let issued = self.issued.load(Ordering::SeqCst);
            if issued != std::mem::replace(&mut seen, issued) {
                busy_at = Instant::now();
            } else if is_idle {
                std::thread::park_timeout(IDLE_TICK);
                continue;
            }
            std::thread::park_timeout(BUSY_TICK);
        }
    }

    /// Destroys NCCL's communicator, or aborts it after a failure. NCCL forbids both while another
    /// thread is inside one of its functions, so this waits for such a thread to return.
    fn end_nccl(&self) {
        let start = Instant::now();
        let keep_waiting = || {
            std::thread::sleep(BUSY_TICK);
            self.failure().is_none() && start.elapsed() < self.shutdown_timeout() / 2
        };
        let end = || match self.failure() {
            None => self.nccl.finalize(keep_waiting),
            Some(_) => self.nccl.abort(),
        };
        if !poll_for(self.shutdown_timeout(), end) {
            let cause = self.failure().unwrap_or(&ErrorKind::Closed);
            crate::util::notify(format_args!(
                "a call is stuck inside NCCL, which cannot be aborted: {cause}"
            ));
            poll_until(end);
        }
    }

    /// Frees the scratch once the last call has run. Our kernels may still be queued after an
    /// abort, so if they do not finish in time the scratch is leaked instead.
    fn free_scratch(&self) {
        // Release the lock before waiting, so that a later call gets its error at once.
        let (last, scratch) = {
            let mut state = lock(&self.issue_state);
            (state.last.clone(), state.scratch.take())
        };
        let has_run = || last.as_ref().is_none_or(|last| last.try_is_complete() != Ok(false));
        if !poll_for(self.shutdown_timeout(), has_run) {
            std::mem::forget(scratch);
        }
    }
}
