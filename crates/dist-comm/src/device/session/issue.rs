//! Queues calls on the caller's thread. It waits for NCCL to take each, and never for the GPU or
//! for the host communicator.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaEvent, CudaStream, DriverError, result};

use super::monitor::Notice;
use super::relay::Relay;
use super::{Scratch, Session, poll_for, poll_until};
use crate::device::audit::Claimed;
use crate::device::fold::Variant;
use crate::device::gpu::describe;
use crate::device::nccl::{Failure, Operation, Progress, UniqueId};
use crate::device::plan::Step;
use crate::types::{Call, Error, ErrorKind, Fingerprint, Result, Site};
use crate::util::lock;

/// Past this many calls that have not retired, a call waits. CUDA's own queue is far shorter.
const MOST_UNRETIRED: u64 = 1 << 16;

/// What passes from one call to the next.
pub(super) struct Line {
    collectives: u64,
    /// Follows the last call. Each call waits for it, so calls on different streams keep their order
    /// and can share the scratch.
    pub last: Option<Arc<CudaEvent>>,
    /// Gone once the watchdog has freed it, or if it can never be known to be unused.
    pub scratch: Option<Scratch>,
    /// Made when first needed.
    relay: Option<Relay>,
}

impl Line {
    pub(super) fn new(scratch: Scratch) -> Self {
        Self { collectives: 0, last: None, scratch: Some(scratch), relay: None }
    }
}

/// What a call does on the GPU.
pub(crate) enum Work<'a> {
    Nccl(Operation),
    Plan(Variant, &'a mut dyn Iterator<Item = Step>),
}

/// The right to make the next call.
pub(crate) struct Issuer<'a> {
    session: &'a Session,
    line: MutexGuard<'a, Line>,
}

/// Why a call stopped halfway.
enum Halt {
    /// The session has failed.
    Failed,
    Trouble(Failure),
}

impl From<DriverError> for Halt {
    fn from(error: DriverError) -> Self {
        Self::Trouble(Failure { text: describe(error), may_be_a_peers: false })
    }
}

impl Session {
    pub(crate) fn issuer(&self) -> Result<Issuer<'_>> {
        let line = lock(&self.line);
        if let Some(old) = self.made.load(Ordering::Relaxed).checked_sub(MOST_UNRETIRED)
            && !self.has_retired(old)
        {
            self.drive_until(|| self.has_retired(old));
        }
        self.health()?;
        if self.is_closing.load(Ordering::Acquire) {
            return Err(self.host.comm().error(ErrorKind::Closed, None));
        }
        Ok(Issuer { session: self, line })
    }

    /// Joins the other ranks' NCCL.
    pub(crate) fn connect(&self, id: UniqueId, deadline: Instant, call: Call) -> Result<()> {
        let start = Instant::now();
        let connect = || {
            self.gpu.make_current()?;
            self.settle(self.nccl.start(id, self.host.rank(), self.host.size()), Some(deadline))
        };
        connect().map_err(|halt| {
            let halt = match halt {
                Halt::Failed if self.failure().is_none() => Halt::Trouble(Failure {
                    text: format!(
                        "NCCL had not connected to the other ranks after {:.1?}; NCCL_DEBUG=INFO \
                         shows why, and NCCL_SOCKET_IFNAME chooses its network",
                        start.elapsed()
                    ),
                    may_be_a_peers: false,
                }),
                halt => halt,
            };
            self.halt(halt, call)
        })
    }

    /// Waits until NCCL is ready for the next call. The monitor enforces all deadlines but a join's.
    fn settle(&self, mut progress: Progress, deadline: Option<Instant>) -> Result<(), Halt> {
        poll_until(|| {
            if matches!(progress, Progress::Pending) {
                progress = self.nccl.poll().unwrap_or(Progress::Pending);
            }
            !matches!(progress, Progress::Pending)
                || self.failure().is_some()
                || deadline.is_some_and(|deadline| Instant::now() >= deadline)
        });
        match progress {
            Progress::Ready => Ok(()),
            Progress::Failed(failure) => Err(Halt::Trouble(failure)),
            Progress::Pending | Progress::Ended => Err(Halt::Failed),
        }
    }

    /// Waits for NCCL to end, since until then a thread of its own may yet queue work on the caller's
    /// buffers. If the abort hangs, this gives up after `patience`, and that risk remains.
    #[cold]
    fn halt(&self, halt: Halt, call: Call) -> Error {
        if let Halt::Trouble(failure) = halt {
            self.notify(Notice::Trouble(failure));
        }
        self.drive_until(|| self.has_nccl_ended.load(Ordering::Acquire));
        self.wake_watchdog();
        poll_for(self.patience(), || self.has_nccl_ended.load(Ordering::Acquire));
        self.report(self.failure().cloned().unwrap_or(ErrorKind::Closed), Some(call))
    }
}

impl Issuer<'_> {
    /// Why `stream` cannot take a call on the buffers that `owners` has the names and streams of.
    pub(crate) fn check(
        &self,
        stream: &CudaStream,
        owners: &[(&str, &CudaStream)],
    ) -> Result<(), String> {
        self.session.gpu.check_owners(stream, owners)?;
        // SAFETY: the stream is borrowed, so it is live.
        let ask = |()| unsafe { result::stream::is_capturing(stream.cu_stream()) };
        match self.session.gpu.make_current().and_then(ask) {
            // A GPU that has failed is no fault of the arguments. Queueing will report it.
            Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) | Err(_) => Ok(()),
            Ok(_) => {
                Err("the stream is capturing a CUDA graph, whose replays nothing could check or \
                      time out; make the call outside the graph"
                    .to_owned())
            }
        }
    }

    pub(crate) fn number(&mut self, mut fingerprint: Fingerprint, site: Site) -> Call {
        self.line.collectives += 1;
        fingerprint.seq = self.line.collectives as u32;
        Call { fingerprint, seq: self.line.collectives, site }
    }

    /// Counts a collective that does nothing on the GPU.
    pub(crate) fn mention(&mut self, call: Call) {
        self.announce(call, Claimed::Collective, None);
        self.session.notify(Notice::Queued(None));
    }

    /// A refused collective still counts. So if all ranks refuse it they stay in step, and if only
    /// some do, the rest get a mismatch rather than pairing up with a later call.
    #[cold]
    pub(crate) fn refuse(&mut self, fingerprint: Fingerprint, site: Site, why: String) -> Error {
        let call = self.number(fingerprint.refused(), site);
        self.mention(call);
        self.session.host.comm().error(ErrorKind::InvalidArgument(why), Some(call))
    }

    /// # Safety
    /// `stream` has passed [`check`](Self::check). `work` names only ranks of this communicator, and
    /// only memory of its GPU that `stream` may use until all that is queued here has run.
    pub(crate) unsafe fn issue(
        &mut self,
        call: Call,
        claimed: Claimed,
        stream: &CudaStream,
        work: Work<'_>,
    ) -> Result<()> {
        let session = self.session;
        let prepared = self.prepare(stream);
        // Before NCCL hears of it, since NCCL may wait for a rank that is making another call.
        self.announce(call, claimed, prepared.as_ref().ok().cloned().flatten());
        let relay = self.line.relay.as_ref().filter(|_| Relay::is_needed_for(stream));
        let carrier = relay.map_or(stream, Relay::stream);
        // SAFETY: the caller's promise. A relay follows `stream`, which waits for it in turn.
        let queued =
            prepared.map_err(Halt::from).and_then(|_| unsafe { self.queue(work, carrier) });
        let outcome = queued.map_err(|halt| session.halt(halt, call));
        let hand_back =
            |end: Arc<CudaEvent>| relay.map_or(Ok(()), |_| stream.wait(&end)).map(|()| end);
        match self.mark(carrier).and_then(hand_back) {
            Ok(end) => {
                self.line.last = Some(Arc::clone(&end));
                session.notify(Notice::Queued(Some(end)));
                outcome
            }
            Err(error) => {
                std::mem::forget(self.line.scratch.take());
                outcome.and_then(|()| Err(session.halt(error.into(), call)))
            }
        }
    }

    /// Under a deadline, returns an event that shows whether the stream has got this far.
    fn prepare(&mut self, stream: &CudaStream) -> Result<Option<Arc<CudaEvent>>, DriverError> {
        // This also finds what went wrong while cudarc ordered the buffers on the stream.
        stream.context().bind_to_thread()?;
        self.line.last.as_ref().map_or(Ok(()), |last| stream.wait(last))?;
        if Relay::is_needed_for(stream) {
            let relay = self.line.relay.take().map_or_else(|| Relay::new(&self.session.gpu), Ok)?;
            self.line.relay.insert(relay).follow(stream)?;
        }
        let limit = self.session.host.comm().process.options.op_timeout;
        limit.map(|_| self.mark(stream)).transpose()
    }

    fn announce(&self, call: Call, claimed: Claimed, start: Option<Arc<CudaEvent>>) {
        let ticket = self.session.made.fetch_add(1, Ordering::SeqCst) + 1;
        self.session.notify(Notice::Called { ticket, call, claimed, start });
    }

    /// # Safety
    /// As [`issue`](Self::issue).
    unsafe fn queue(&self, work: Work<'_>, stream: &CudaStream) -> Result<(), Halt> {
        let session = self.session;
        let queue = |operation: Operation| {
            if operation.is_empty() {
                return Ok(());
            }
            // SAFETY: every call before settled, or else failed the session. `halt` keeps the
            // caller's memory until NCCL has ended, unless the abort hangs, which `DeviceComm`'s docs
            // warn of. The scratch outlives `Line::last`.
            session.settle(unsafe { session.nccl.queue(&operation, stream) }, None)
        };
        match work {
            Work::Nccl(operation) => queue(operation),
            Work::Plan(variant, steps) => {
                for step in steps {
                    match step {
                        Step::Nccl(operation) => queue(operation)?,
                        // SAFETY: a plan stays within the caller's memory and the scratch, and NCCL
                        // has put the step before on the stream.
                        Step::Fold { rows, out } => unsafe {
                            session.gpu.kernels.launch(variant, rows, out, stream)?
                        },
                    }
                }
                Ok(())
            }
        }
    }

    /// An event that completes when `stream` has run all that it has now.
    fn mark(&self, stream: &CudaStream) -> Result<Arc<CudaEvent>, DriverError> {
        let event = match self.session.spare_events.try_recv() {
            Ok(event) => event,
            Err(_) => Arc::new(self.session.gpu.context().new_event(None)?),
        };
        event.record(stream).map(|()| event)
    }
}
