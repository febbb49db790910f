//! Tracks each call until it retires, and decides which rank is at fault if it cannot. Never
//! blocks.
//!
//! After an abort, streams run on over wrong data, on the aborting rank and on its peers. So a call
//! that has run is not yet known to be right. Invariant: a call retires only after these, in order:
//!
//! - It has run on this GPU, and passed the consistency check.
//! - Neither NCCL nor the host communicator then knew of a failure.
//! - The ranks that its result depends on have acknowledged the same.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::{CudaEvent, DriverError};

use super::Session;
use crate::api::Communicator;
use crate::device::communicator::completion::Completion;
use crate::device::communicator::consistency::{CallType, ConsistencyCheck};
use crate::device::gpu::describe;
use crate::device::nccl::{AsyncState, Failure};
use crate::progress::TICK;
use crate::runtime::CommState;
use crate::types::{Call, Cause, ErrorKind};

/// How long a rank waits before it reports a problem that another rank may have caused. That gives
/// the rank at fault time to be named first.
const REMOTE_GRACE: Duration = Duration::from_secs(2);
/// How long a rank waits before it reports any other error of NCCL's or CUDA's. A mismatch can
/// cause those too, and is the better explanation, so the consistency check gets this long to find
/// one.
const MISMATCH_GRACE: Duration = Duration::from_millis(300);

/// What the calling thread tells the monitor.
pub(super) enum Update {
    /// A call is about to be queued. `start` is an event just before it on its stream.
    Called { id: u64, call: Call, call_type: CallType, start: Option<Arc<CudaEvent>> },
    /// All of the latest call is on its stream, followed by this event if it queued any work.
    Queued(Option<Arc<CudaEvent>>),
    /// NCCL or CUDA reported an error on this rank.
    Failed(Failure),
}

struct PendingCall {
    id: u64,
    call: Call,
    start: Option<Arc<CudaEvent>>,
    end: Option<Arc<CudaEvent>>,
    is_queued: bool,
    /// When it was first seen to be the oldest call, and made by all its peers. Its timeout counts
    /// from then.
    due_since: Option<Duration>,
}

pub(super) struct Monitor {
    inbox: Receiver<Update>,
    recycler: Sender<Arc<CudaEvent>>,
    pending: VecDeque<PendingCall>,
    check: ConsistencyCheck,
    /// The id up to which all calls have run here with no failure, and so can be acknowledged.
    ran: u64,
    completion: Completion,
    /// A call on which other ranks found a mismatch before this rank's check had reached it.
    mismatched: Option<Call>,
    /// This rank's own error, and the time at which it fails the session unless another cause has.
    local_failure: Option<(String, Duration)>,
}

impl Monitor {
    pub(super) fn new(
        host: &Communicator,
        inbox: Receiver<Update>,
        recycler: Sender<Arc<CudaEvent>>,
    ) -> Self {
        let completion = Completion::new(host.rank(), host.size());
        Self {
            inbox,
            recycler,
            pending: VecDeque::new(),
            check: ConsistencyCheck::default(),
            ran: 0,
            completion,
            mismatched: None,
            local_failure: None,
        }
    }

    /// The call that an error should name. The consistency check and the acknowledgements both lag
    /// behind the GPU, so the oldest pending call may be innocent. This prefers a call on which
    /// other ranks found a mismatch, and then the oldest that is unchecked (after a mismatch) or
    /// that has not run here (after any other failure).
    pub(super) fn call_at_fault(&mut self, comm: &CommState) -> Option<Call> {
        self.read_inbox(comm.process.progress.clock.now());
        let calls = || self.pending.iter().map(|entry| entry.call);
        let numbered = |seq| calls().find(|call| call.seq > 0 && call.fingerprint.seq == seq);
        self.mismatched = self.mismatched.or_else(|| comm.resolve_device_mismatch(numbered));
        let is_mismatch = matches!(comm.failure(), Some(ErrorKind::Mismatch { .. }));
        let is_suspect = |entry: &&PendingCall| {
            if is_mismatch { !self.check.has_passed(entry.id) } else { entry.id > self.ran }
        };
        let oldest = self.pending.iter().find(is_suspect).or(self.pending.front());
        self.mismatched.or(oldest.map(|entry| entry.call))
    }

    /// Drops the pending requests, which hold the host communicator open.
    pub(super) fn stop(&mut self) {
        self.check = ConsistencyCheck::default();
        self.completion.stop();
    }

    pub(super) fn advance(&mut self, session: &Session) {
        let comm = session.host.comm();
        let now = comm.process.progress.clock.now();
        self.read_inbox(now);
        if comm.failure().is_some() {
            return;
        }
        self.check.advance(&session.host);
        if self.local_failure.is_none() && !self.pending.is_empty() {
            let found = match self.completion.receive_acks(&session.host) {
                Ok(()) => self.poll_calls(session).and_then(|()| self.find_overdue(session, now)),
                Err(cause) => Ok(Some(cause)),
            };
            match found {
                Ok(cause) => drop(cause.map(|cause| comm.fail(cause))),
                Err(failure) => self.apply(Update::Failed(failure), now),
            }
        }
        if let Some((text, _)) = self.local_failure.as_ref().filter(|(_, at)| now >= *at) {
            comm.fail(Cause::Failed(comm.group.rank, text.clone()));
        }
    }

    fn read_inbox(&mut self, now: Duration) {
        while let Ok(update) = self.inbox.try_recv() {
            self.apply(update, now);
        }
    }

    fn apply(&mut self, update: Update, now: Duration) {
        match update {
            Update::Called { id, call, call_type, start } => {
                self.completion.add(id, &call_type);
                self.check.add(id, call, call_type);
                let (end, is_queued, due_since) = (None, false, None);
                self.pending.push_back(PendingCall { id, call, start, end, is_queued, due_since });
            }
            Update::Queued(end) => {
                if let Some(entry) = self.pending.back_mut() {
                    (entry.end, entry.is_queued) = (end, true);
                }
            }
            Update::Failed(Failure { text, may_be_remote }) => {
                let grace = if may_be_remote { REMOTE_GRACE } else { MISMATCH_GRACE };
                self.local_failure.get_or_insert((text, now + grace));
            }
        }
    }

    /// Finds the calls that have now run here and passed the consistency check. They are
    /// acknowledged and retired only if no failure is known afterwards, since an abort also lets
    /// calls finish.
    fn poll_calls(&mut self, session: &Session) -> Result<(), Failure> {
        session.gpu.make_current().map_err(gpu_failure)?;
        let mut ran = self.ran;
        for entry in self.pending.range(self.count_through(ran)..) {
            if !(entry.is_queued && has_passed(&entry.end)? && self.check.has_passed(entry.id)) {
                break;
            }
            ran = entry.id;
        }
        match session.nccl.poll() {
            Some(AsyncState::Failed(failure)) => return Err(failure),
            Some(AsyncState::Ready | AsyncState::InProgress) if session.failure().is_none() => {
                self.ran = ran;
                self.retire(session);
            }
            _ => {}
        }
        Ok(())
    }

    fn count_through(&self, id: u64) -> usize {
        self.pending.partition_point(|entry| entry.id <= id)
    }

    fn retire(&mut self, session: &Session) {
        let confirmed = self.completion.acknowledge(&session.host, self.ran);
        for entry in self.pending.drain(..self.count_through(confirmed)) {
            session.retired.store(entry.id, Ordering::Release);
            for event in entry.start.into_iter().chain(entry.end) {
                // This cannot fail, since the session owns both ends of the channel.
                let _ = self.recycler.send(event);
            }
        }
    }

    /// Applies the operation timeout to a call that all ranks have made. If some rank has not made
    /// it, the consistency check times out instead.
    fn find_overdue(&mut self, session: &Session, now: Duration) -> Result<Option<Cause>, Failure> {
        let group = &session.host.group();
        let oldest = self.pending.front_mut().filter(|entry| self.check.has_passed(entry.id));
        let Some((entry, after)) = oldest.zip(session.host.comm().process.options.op_timeout)
        else {
            return Ok(None);
        };
        // The clock advances in ticks, so `due_since` may be up to one tick too early.
        let waited = (now - *entry.due_since.get_or_insert(now)).saturating_sub(TICK);
        Ok(if waited < after {
            None
        } else if !has_passed(&entry.start)? {
            let reason = format!(
                "after {after:.1?} its stream had not reached {}; look for earlier work on it that \
                 hangs, or raise DIST_OP_TIMEOUT",
                entry.call
            );
            Some(Cause::Failed(group.rank, reason))
        } else {
            let timeout = Cause::Timeout { reporter: group.rank, missing: Vec::new(), after };
            (waited - after >= REMOTE_GRACE).then_some(timeout)
        })
    }
}

/// Whether the stream has passed `event`, if there is one.
fn has_passed(event: &Option<Arc<CudaEvent>>) -> Result<bool, Failure> {
    event.as_ref().map_or(Ok(true), |event| event.try_is_complete()).map_err(gpu_failure)
}

fn gpu_failure(error: DriverError) -> Failure {
    Failure { text: format!("its GPU reported: {}", describe(error)), may_be_remote: false }
}
