//! Queues calls, on the caller's thread. A call waits until NCCL has put its work on the stream,
//! but not for the GPU to run it, nor for the host communicator.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaEvent, CudaStream, DriverError, result};

use super::fold_stream::FoldStream;
use super::monitor::Update;
use super::side_stream::SideStream;
use super::{Scratch, Session, poll_for, poll_until};
use crate::device::communicator::consistency::CallType;
use crate::device::communicator::plan::{Fold, Plan, Step};
use crate::device::gpu::{CallersContext, describe};
use crate::device::kernel::Variant;
use crate::device::nccl::{AsyncState, Failure, Operation};
use crate::device::try_lock;
use crate::types::{Call, Error, ErrorKind, Fingerprint, Result, Site};
use crate::util::lock;

/// With this many calls unretired, a new call waits, which bounds the monitor's memory. CUDA's own
/// launch queue is far shorter.
const MAX_PENDING: u64 = 1 << 16;

/// The state that one call leaves for the next.
pub(super) struct IssueState {
    /// The sequence number of the last collective.
    collectives: u64,
    /// An event recorded after the last call.
    pub last: Option<Arc<CudaEvent>>,
    /// `None` once the watchdog has freed it, or once it has been leaked because nothing can tell
    /// whether the GPU still uses it.
    pub scratch: Option<Scratch>,
    pub fold_stream: FoldStream,
    /// Takes the work of calls on the per-thread stream. Made when first needed.
    side_stream: Option<SideStream>,
}

impl IssueState {
    pub(super) fn new(scratch: Scratch, fold_stream: FoldStream) -> Self {
        Self { collectives: 0, last: None, scratch: Some(scratch), fold_stream, side_stream: None }
    }
}

/// What a call does on the GPU.
pub(crate) enum Work {
    Nccl(Operation),
    Plan(Variant, Plan),
}

/// Holds the lock that lets a thread issue the next call.
pub(crate) struct Issuer<'a> {
    session: &'a Session,
    state: MutexGuard<'a, IssueState>,
    _callers: CallersContext,
}

/// Why a call could not be queued in full.
pub(super) enum IssueError {
    /// The session had already failed, or a deadline passed.
    Interrupted,
    /// NCCL or CUDA reported an error on this rank.
    Local(Failure),
}

impl From<DriverError> for IssueError {
    fn from(error: DriverError) -> Self {
        Self::Local(Failure { text: describe(error), may_be_remote: false })
    }
}

impl Session {
    /// Lets this thread issue a group of sends and receives.
    pub(crate) fn issuer(&self) -> Result<Issuer<'_>> {
        self.host.refuse_if_inherited()?;
        self.admit(lock(&self.issue_state))
    }

    /// Gives a collective the next sequence number, and lets this thread issue it. It takes a number
    /// even after a failure, which may be a mismatch that two other ranks found on this very call.
    pub(crate) fn number(
        &self,
        mut fingerprint: Fingerprint,
        site: Site,
    ) -> Result<(Issuer<'_>, Call)> {
        self.host.refuse_if_inherited()?;
        let mut state = lock(&self.issue_state);
        state.collectives += 1;
        fingerprint.seq = state.collectives as u32;
        let call = Call { fingerprint, seq: state.collectives, site };
        let issuer = self.admit(state).map_err(|error| self.mismatch_on(call).unwrap_or(error))?;
        Ok((issuer, call))
    }

    /// The error for `call`, if other ranks found a mismatch on it before the monitor had got it.
    fn mismatch_on(&self, call: Call) -> Option<Error> {
        let is_this_call = |seq| call.seq > 0 && call.fingerprint.seq == seq;
        self.host.comm().resolve_device_mismatch(|seq| is_this_call(seq).then_some(call))?;
        Some(self.report(self.failure()?.clone(), Some(call)))
    }

    fn admit<'a>(&'a self, state: MutexGuard<'a, IssueState>) -> Result<Issuer<'a>> {
        if let Some(old) = self.issued.load(Ordering::Relaxed).checked_sub(MAX_PENDING)
            && !self.has_retired(old)
        {
            self.drive_until(|| self.has_retired(old));
        }
        self.check_failure()?;
        if self.is_closing.load(Ordering::Acquire) {
            return Err(self.host.comm().error(ErrorKind::Closed, None));
        }
        Ok(Issuer { session: self, state, _callers: CallersContext::keep() })
    }

    /// Waits until no other communicator of this GPU is queueing a call. Returns the event after
    /// the latest, for which the next must wait, and which it then replaces.
    pub(super) fn take_turn(
        &self,
        limit: Option<Instant>,
    ) -> Result<MutexGuard<'_, Option<Arc<CudaEvent>>>, IssueError> {
        let mut turn = None;
        poll_until(|| {
            turn = try_lock(&self.launch_order);
            turn.is_some() || self.must_stop(limit)
        });
        turn.ok_or(IssueError::Interrupted)
    }

    /// Only forming passes a time `limit`, because the monitor enforces the deadlines of later
    /// calls by failing the session.
    pub(super) fn must_stop(&self, limit: Option<Instant>) -> bool {
        self.failure().is_some() || limit.is_some_and(|limit| Instant::now() >= limit)
    }

    /// Waits until NCCL is ready for the next call.
    pub(super) fn wait_ready(
        &self,
        mut state: AsyncState,
        limit: Option<Instant>,
    ) -> Result<(), IssueError> {
        poll_until(|| {
            if matches!(state, AsyncState::InProgress) {
                state = self.nccl.poll().unwrap_or(AsyncState::InProgress);
            }
            !matches!(state, AsyncState::InProgress) || self.must_stop(limit)
        });
        match state {
            AsyncState::Ready => Ok(()),
            AsyncState::Failed(failure) => Err(IssueError::Local(failure)),
            AsyncState::InProgress | AsyncState::Ended => Err(IssueError::Interrupted),
        }
    }

    /// Fails the session if it has not failed yet, and returns the error for `call`.
    ///
    /// Until NCCL is aborted, one of its threads may still queue work on the caller's buffers, so
    /// this waits for the abort. If the abort hangs it gives up after `shutdown_timeout`, and the
    /// buffers are then unprotected.
    #[cold]
    pub(super) fn fail_call(&self, error: IssueError, call: Call) -> Error {
        if let IssueError::Local(failure) = error {
            self.tell_monitor(Update::Failed(failure));
        }
        self.drive_until(|| self.has_nccl_ended.load(Ordering::Acquire));
        self.wake_watchdog();
        poll_for(self.shutdown_timeout(), || self.has_nccl_ended.load(Ordering::Acquire));
        let kind = self.failure().cloned().unwrap_or(ErrorKind::Closed);
        self.mismatch_on(call).unwrap_or_else(|| self.report(kind, Some(call)))
    }

    /// Records an event that completes once `stream` has run all the work that is on it now.
    pub(super) fn record_event(&self, stream: &CudaStream) -> Result<Arc<CudaEvent>, DriverError> {
        let event = match self.spare_events.try_recv() {
            Ok(event) => event,
            Err(_) => Arc::new(self.gpu.context().new_event(None)?),
        };
        event.record(stream).map(|()| event)
    }
}

impl Issuer<'_> {
    /// Checks that `stream` can take a call on some buffers. `owners` has each buffer's name and
    /// the stream that it belongs to.
    pub(crate) fn check(
        &self,
        stream: &CudaStream,
        owners: &[(&str, &CudaStream)],
    ) -> Result<(), String> {
        self.session.gpu.check_owners(stream, owners)?;
        // SAFETY: the stream is borrowed, so it is live.
        let query = |()| unsafe { result::stream::is_capturing(stream.cu_stream()) };
        match self.session.gpu.make_current().and_then(query) {
            // If the query fails, the GPU is at fault and not the arguments. Queueing reports that.
            Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) | Err(_) => Ok(()),
            Ok(_) => {
                Err("the stream is capturing a CUDA graph, whose replays nothing could check or \
                      time out; make the call outside the graph"
                    .to_owned())
            }
        }
    }

    /// Registers a collective that queues nothing on the GPU, so that it is still checked against
    /// the other ranks' calls.
    pub(crate) fn register_empty(&mut self, call: Call) {
        self.register(call, CallType::Collective, None);
        self.session.tell_monitor(Update::Queued(None));
    }

    /// Returns the error for a collective with bad arguments. The call keeps its sequence
    /// number. So if all ranks refuse it they stay in step, and if only some do, the others get a
    /// mismatch rather than pairing their call with a later one.
    #[cold]
    pub(crate) fn refuse(&mut self, call: Call, why: String) -> Error {
        let call = Call { fingerprint: call.fingerprint.refused(), ..call };
        self.register_empty(call);
        self.session.host.comm().error(ErrorKind::InvalidArgument(why), Some(call))
    }

    /// # Safety
    /// `stream` has passed [`check`](Self::check). `work` names only ranks of this communicator, and
    /// only memory of its GPU that `stream` may use until all that is queued here has run.
    pub(crate) unsafe fn issue(
        &mut self,
        call: Call,
        call_type: CallType,
        stream: &CudaStream,
        work: Work,
    ) -> Result<()> {
        let session = self.session;
        let mut last = session.take_turn(None).map_err(|error| session.fail_call(error, call))?;
        // Nothing is queued after a failure here, so the next call must still follow the `last` one.
        let start = self.prepare(stream, last.as_deref()).map_err(|error| {
            self.register_empty(call);
            session.fail_call(error.into(), call)
        })?;
        // Register the call before NCCL gets it. If another rank made a different call, NCCL may
        // block, and only the consistency check can then end the wait.
        self.register(call, call_type, start);
        let side = self.state.side_stream.as_ref().filter(|_| SideStream::is_needed_for(stream));
        let work_stream = side.map_or(stream, |side| &side.stream);
        // SAFETY: the caller's promise. A side stream waits for `stream`, and `rejoin` makes
        // `stream` wait for it in turn, so work on it is ordered as if it were on `stream`.
        let queued = unsafe { self.enqueue(&work, work_stream) };
        let outcome = queued.map_err(|error| session.fail_call(error, call));
        let rejoin = || {
            if matches!(&work, Work::Plan(_, plan) if plan.is_pipelined()) {
                self.state.fold_stream.join(work_stream)?;
            }
            let end = session.record_event(work_stream)?;
            side.map_or(Ok(()), |_| stream.wait(&end)).map(|()| end)
        };
        match rejoin() {
            Ok(end) => {
                (*last, self.state.last) = (Some(Arc::clone(&end)), Some(Arc::clone(&end)));
                session.tell_monitor(Update::Queued(Some(end)));
                outcome
            }
            Err(error) => {
                // With no event after this call, nothing can tell when the scratch is unused.
                std::mem::forget(self.state.scratch.take());
                outcome.and_then(|()| Err(session.fail_call(error.into(), call)))
            }
        }
    }

    /// Orders `stream` after the `last` call, so that calls on different streams can share the
    /// scratch. If there is an operation timeout, returns an event by which the monitor can tell
    /// whether the stream has reached this call.
    fn prepare(
        &mut self,
        stream: &CudaStream,
        last: Option<&CudaEvent>,
    ) -> Result<Option<Arc<CudaEvent>>, DriverError> {
        // This also returns any error that cudarc deferred while it ordered the buffers on the
        // stream.
        stream.context().bind_to_thread()?;
        last.map_or(Ok(()), |last| stream.wait(last))?;
        if SideStream::is_needed_for(stream) {
            let create = || SideStream::new(&self.session.gpu);
            let side = self.state.side_stream.take().map_or_else(create, Ok)?;
            self.state.side_stream.insert(side).wait_for(stream)?;
        }
        let limit = self.session.host.comm().process.options.op_timeout;
        limit.map(|_| self.session.record_event(stream)).transpose()
    }

    fn register(&self, call: Call, call_type: CallType, start: Option<Arc<CudaEvent>>) {
        let id = self.session.issued.fetch_add(1, Ordering::SeqCst) + 1;
        self.session.tell_monitor(Update::Called { id, call, call_type, start });
    }

    /// # Safety
    /// As [`issue`](Self::issue).
    unsafe fn enqueue(&self, work: &Work, stream: &CudaStream) -> Result<(), IssueError> {
        let session = self.session;
        let enqueue = |operation: &Operation| {
            if operation.is_empty() {
                return Ok(());
            }
            // SAFETY: every earlier call either became ready or failed the session. On a failure,
            // `fail_call` keeps the caller's memory borrowed until NCCL has been aborted, unless
            // the abort hangs, which the `device` module's docs warn of. The scratch is freed only
            // after the event `IssueState::last`.
            session.wait_ready(unsafe { session.nccl.enqueue(operation, stream) }, None)
        };
        let (variant, plan) = match work {
            Work::Nccl(operation) => return enqueue(operation),
            Work::Plan(variant, plan) => (*variant, plan),
        };
        let launch = |folds: &[Fold], stream| {
            // SAFETY: a plan stays within the caller's memory and the scratch. NCCL has put the
            // step's operation on the stream, and the folds are ordered as the plan requires.
            let launch = |&Fold { rows, out, operands }| unsafe {
                session.gpu.kernels.launch(variant, operands, rows, out, stream)
            };
            folds.iter().try_for_each(launch)
        };
        let beside = plan.is_pipelined().then_some(&self.state.fold_stream);
        for (index, Step { operation, folds }) in plan.steps().enumerate() {
            beside.map_or(Ok(()), |beside| beside.before_exchange(index, stream))?;
            enqueue(&operation)?;
            match beside {
                Some(beside) if !folds.is_empty() => {
                    beside.side.wait_for(stream)?;
                    launch(&folds, &beside.side.stream)?;
                    beside.after_folds(index)?;
                }
                _ => launch(&folds, stream)?,
            }
        }
        Ok(())
    }
}
