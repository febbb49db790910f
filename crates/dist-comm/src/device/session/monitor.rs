//! Follows each call until it retires, and decides whom to blame if it cannot. It never blocks.
//!
//! Invariant: a call retires only if it has run, it has passed the audit, after both neither NCCL nor
//! the host knew of a failure, and the ranks that its result depends on have said the same. An abort
//! lets streams run on over wrong data, on its own rank and on its peers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::{CudaEvent, DriverError};

use super::Session;
use crate::api::Communicator;
use crate::device::audit::{Audit, Claimed};
use crate::device::completion::Completion;
use crate::device::gpu::describe;
use crate::device::nccl::{Failure, Progress};
use crate::progress::TICK;
use crate::runtime::CommState;
use crate::types::{Call, Cause, ErrorKind};

/// How long a rank that may only be a victim waits for the one at fault to be named.
const VICTIMS_GRACE: Duration = Duration::from_secs(2);
/// A mismatch can make NCCL fail too, and explains more. The audit gets this long to find it.
const AUDITS_GRACE: Duration = Duration::from_millis(300);

pub(super) enum Notice {
    /// `start` precedes the call on its stream.
    Called {
        ticket: u64,
        call: Call,
        claimed: Claimed,
        start: Option<Arc<CudaEvent>>,
    },
    /// All of the last call is on its stream, before this event.
    Queued(Option<Arc<CudaEvent>>),
    Trouble(Failure),
}

struct Entry {
    ticket: u64,
    call: Call,
    start: Option<Arc<CudaEvent>>,
    end: Option<Arc<CudaEvent>>,
    is_queued: bool,
    /// Since when it has been the oldest, with all its peers known to have made it.
    due_since: Option<Duration>,
}

pub(super) struct Monitor {
    inbox: Receiver<Notice>,
    recycler: Sender<Arc<CudaEvent>>,
    backlog: VecDeque<Entry>,
    audit: Audit,
    /// The last ticket that this rank can vouch for.
    ran: u64,
    completion: Completion,
    /// A call on which other ranks disagreed before the audit here had reached it.
    disputed: Option<Call>,
    /// What this rank will be blamed for, and when, unless a better cause turns up.
    trouble: Option<(String, Duration)>,
}

impl Monitor {
    pub(super) fn new(
        host: &Communicator,
        inbox: Receiver<Notice>,
        recycler: Sender<Arc<CudaEvent>>,
    ) -> Self {
        let completion = Completion::new(host.rank(), host.size());
        Self {
            inbox,
            recycler,
            backlog: VecDeque::new(),
            audit: Audit::default(),
            ran: 0,
            completion,
            disputed: None,
            trouble: None,
        }
    }

    /// The call that an error names: the one in dispute, or the oldest that has not run here, or the
    /// oldest that waits for its peers' word. The audit and that word both lag.
    pub(super) fn call_at_fault(&mut self, comm: &CommState) -> Option<Call> {
        let calls = || self.backlog.iter().map(|entry| entry.call);
        let numbered = |seq| calls().find(|call| call.seq > 0 && call.fingerprint.seq == seq);
        self.disputed = self.disputed.or_else(|| comm.resolve_device_mismatch(numbered));
        let is_mismatch = matches!(comm.failure(), Some(ErrorKind::Mismatch { .. }));
        let is_suspect = |entry: &&Entry| {
            if is_mismatch { !self.audit.has_passed(entry.ticket) } else { entry.ticket > self.ran }
        };
        let oldest = self.backlog.iter().find(is_suspect).or(self.backlog.front());
        self.disputed.or(oldest.map(|entry| entry.call))
    }

    /// Lets go of the host's requests, which hold its communicator.
    pub(super) fn end_audit(&mut self) {
        self.audit = Audit::default();
        self.completion.stop();
    }

    pub(super) fn advance(&mut self, session: &Session) {
        let comm = session.host.comm();
        let now = comm.process.progress.clock.now();
        while let Ok(notice) = self.inbox.try_recv() {
            self.read(notice, now);
        }
        if comm.failure().is_some() {
            return;
        }
        self.audit.advance(&session.host);
        if self.trouble.is_none() && !self.backlog.is_empty() {
            let found = match self.completion.hear(&session.host) {
                Ok(()) => self.follow(session).and_then(|()| self.find_overdue(session, now)),
                Err(cause) => Ok(Some(cause)),
            };
            match found {
                Ok(cause) => drop(cause.map(|cause| comm.fail(cause))),
                Err(failure) => self.read(Notice::Trouble(failure), now),
            }
        }
        if let Some((text, _)) = self.trouble.as_ref().filter(|(_, at)| now >= *at) {
            comm.fail(Cause::Failed(comm.group.rank, text.clone()));
        }
    }

    fn read(&mut self, notice: Notice, now: Duration) {
        match notice {
            Notice::Called { ticket, call, claimed, start } => {
                self.completion.add(ticket, &claimed);
                self.audit.add(ticket, call, claimed);
                let (end, is_queued, due_since) = (None, false, None);
                self.backlog.push_back(Entry { ticket, call, start, end, is_queued, due_since });
            }
            Notice::Queued(end) => {
                if let Some(entry) = self.backlog.back_mut() {
                    (entry.end, entry.is_queued) = (end, true);
                }
            }
            Notice::Trouble(Failure { text, may_be_a_peers }) => {
                let grace = if may_be_a_peers { VICTIMS_GRACE } else { AUDITS_GRACE };
                self.trouble.get_or_insert((text, now + grace));
            }
        }
    }

    /// Finds the calls that have now run here, and passed the audit. Goes on to vouch and to retire only
    /// if, after that, nothing is known to be wrong.
    fn follow(&mut self, session: &Session) -> Result<(), Failure> {
        session.gpu.make_current().map_err(blame_gpu)?;
        let mut ran = self.ran;
        for entry in self.backlog.range(self.count_through(ran)..) {
            if !(entry.is_queued && has_passed(&entry.end)? && self.audit.has_passed(entry.ticket))
            {
                break;
            }
            ran = entry.ticket;
        }
        match session.nccl.poll() {
            Some(Progress::Failed(failure)) => return Err(failure),
            Some(Progress::Ready | Progress::Pending) if session.failure().is_none() => {
                self.ran = ran;
                self.retire(session);
            }
            _ => {}
        }
        Ok(())
    }

    fn count_through(&self, ticket: u64) -> usize {
        self.backlog.partition_point(|entry| entry.ticket <= ticket)
    }

    fn retire(&mut self, session: &Session) {
        let confirmed = self.completion.vouch(&session.host, self.ran);
        for entry in self.backlog.drain(..self.count_through(confirmed)) {
            session.retired.store(entry.ticket, Ordering::Release);
            // The receiver lives as long as this sender.
            entry
                .start
                .into_iter()
                .chain(entry.end)
                .for_each(|event| _ = self.recycler.send(event));
        }
    }

    /// The audit times out a call that a rank has not made. This is for one that all have made.
    fn find_overdue(&mut self, session: &Session, now: Duration) -> Result<Option<Cause>, Failure> {
        let group = &session.host.comm().group;
        let oldest = self.backlog.front_mut().filter(|entry| self.audit.has_passed(entry.ticket));
        let Some((entry, after)) = oldest.zip(session.host.comm().process.options.op_timeout)
        else {
            return Ok(None);
        };
        // The first reading of the clock may have been a tick old.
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
            (waited - after >= VICTIMS_GRACE).then(|| Cause::Timeout(Vec::new(), after))
        })
    }
}

/// Whether the stream has passed `event`, if there is one.
fn has_passed(event: &Option<Arc<CudaEvent>>) -> Result<bool, Failure> {
    event.as_ref().map_or(Ok(true), |event| event.try_is_complete()).map_err(blame_gpu)
}

fn blame_gpu(error: DriverError) -> Failure {
    Failure { text: format!("its GPU reported: {}", describe(error)), may_be_a_peers: false }
}
