//! The thread that ends NCCL when a session fails or closes, whatever its user is doing.
//!
//! NCCL's endings can block, and so can freeing device memory. They run only here, and those who
//! wait for them give up in time.

use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::{Scratch, Session, poll_for, poll_until};
use crate::api::Communicator;
use crate::device::Gpu;
use crate::device::nccl::Library;
use crate::types::{Cause, ErrorKind, Result};
use crate::util::lock;

/// How often it looks while calls are being made, and for how long after the last.
const BUSY_TICK: Duration = Duration::from_millis(1);
const BUSY_FOR: Duration = Duration::from_millis(500);
const IDLE_TICK: Duration = Duration::from_millis(50);

/// `process::exit` runs no destructor, so the exit hook needs a way to every session.
static OWNERS: Mutex<Vec<Weak<Owner>>> = Mutex::new(Vec::new());

/// Held by user-facing handles only. Dropping it closes the session.
pub(crate) struct Owner {
    session: Arc<Session>,
    thread: JoinHandle<()>,
}

impl Owner {
    /// `host` is a communicator that nothing else uses.
    pub(crate) fn start(
        host: Communicator,
        gpu: Gpu,
        library: Library,
        scratch: Scratch,
    ) -> Result<Arc<Self>> {
        let session = Arc::new(Session::new(host, gpu, library, scratch));
        let watched = Arc::clone(&session);
        let thread =
            std::thread::Builder::new().name("dist-gpu".into()).spawn(move || watched.watch());
        let thread = thread.map_err(|cause| {
            session.host.comm().fail_with(ErrorKind::system("start the GPU's watchdog", cause))
        })?;
        session.watchdog.get_or_init(|| thread.thread().clone());
        let owner = Arc::new(Self { session, thread });
        let mut owners = lock(&OWNERS);
        owners.retain(|owner| owner.strong_count() > 0);
        owners.push(Arc::downgrade(&owner));
        Ok(owner)
    }

    /// Hooks run last first. So, called once NCCL has started, this comes before its own teardown
    /// and CUDA's, and before the host's goodbye.
    pub(crate) fn close_at_exit() {
        extern "C" fn close_all() {
            let owners: Vec<_> = lock(&OWNERS).iter().filter_map(Weak::upgrade).collect();
            owners.iter().for_each(|owner| owner.close());
        }
        static HOOK: Once = Once::new();
        HOOK.call_once(|| _ = crate::sys::at_exit(close_all));
    }

    fn close(&self) {
        let (session, comm) = (&*self.session, self.session.host.comm());
        let process = &comm.process;
        // A forked child has our memory, but neither our threads nor our GPU.
        if process.me.pid != std::process::id() || session.is_closing.load(Ordering::Acquire) {
            return;
        }
        let limit = process.options.peer_timeout;
        if std::thread::panicking() {
            comm.fail_by_panic();
        } else if !poll_for(limit, || session.is_idle() || session.failure().is_some()) {
            let reason = format!(
                "it closed its device communicator, and {limit:.1?} later its calls had not finished"
            );
            comm.fail(Cause::Failed(comm.group.rank, reason));
        }
        let is_lost = !session.is_idle() && !session.is_failure_known.load(Ordering::Relaxed);
        if is_lost
            && !std::thread::panicking()
            && let Err(error) = session.health()
        {
            crate::util::notify(format_args!("GPU calls that nobody waited for failed: {error}"));
        }
        session.is_closing.store(true, Ordering::Release);
        session.wake_watchdog();
        if !poll_for(session.patience(), || self.thread.is_finished()) {
            tracing::warn!("NCCL or the GPU is slow to stop, and is left to the watchdog");
        }
        session.host.close();
    }
}

impl Deref for Owner {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close();
    }
}

impl Session {
    fn watch(&self) {
        // Otherwise this thread's queries would spoil a graph that the user captures meanwhile.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` outlives the call.
        let _ =
            (self.gpu.make_current(), unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) });
        self.monitor_until_the_end();
        self.end_nccl();
        self.has_nccl_ended.store(true, Ordering::Release);
        self.free_scratch();
        while !self.is_closing.load(Ordering::Acquire) {
            std::thread::park();
        }
        lock(&self.monitor).end_audit();
    }

    fn monitor_until_the_end(&self) {
        let (mut seen, mut busy_at) = (0, Instant::now());
        loop {
            self.advance();
            if self.failure().is_some() || self.is_closing.load(Ordering::Acquire) {
                return;
            }
            if !self.is_idle() {
                busy_at = Instant::now();
            }
            let may_doze = busy_at.elapsed() > BUSY_FOR;
            // A new call either sees the flag, or is seen here.
            self.is_dozing.store(may_doze, Ordering::SeqCst);
            let made = self.made.load(Ordering::SeqCst);
            if made != std::mem::replace(&mut seen, made) {
                busy_at = Instant::now();
            } else if may_doze {
                std::thread::park_timeout(IDLE_TICK);
                continue;
            }
            std::thread::park_timeout(BUSY_TICK);
        }
    }

    /// NCCL forbids an abort while another thread is inside it, so this waits for that one to return.
    fn end_nccl(&self) {
        let start = Instant::now();
        let keep_waiting = || {
            std::thread::sleep(BUSY_TICK);
            self.failure().is_none() && start.elapsed() < self.patience() / 2
        };
        let end = || match self.failure() {
            None => self.nccl.finish(keep_waiting),
            Some(_) => self.nccl.abort(),
        };
        if !poll_for(self.patience(), end) {
            let cause = self.failure().unwrap_or(&ErrorKind::Closed);
            crate::util::notify(format_args!(
                "a call is stuck inside NCCL, which cannot be aborted: {cause}"
            ));
            poll_until(end);
        }
    }

    /// Folds may still be on a stream after an abort, and leaking is better than freeing under them.
    fn free_scratch(&self) {
        // No later call queues anything, and none should wait for the lock to learn that.
        let (last, scratch) = {
            let mut line = lock(&self.line);
            (line.last.clone(), line.scratch.take())
        };
        let has_run = || last.as_ref().is_none_or(|last| last.try_is_complete() != Ok(false));
        if !poll_for(self.patience(), has_run) {
            std::mem::forget(scratch);
        }
    }
}
