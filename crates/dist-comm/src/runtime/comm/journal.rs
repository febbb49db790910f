//! A rank's record of its calls on one communicator: which is running, and which came last.

use super::{Cause, CommState};
use crate::backend::Engine;
use crate::control::CommStatus;
use crate::runtime::ProcessState;
use crate::types::{Call, CallReport, ErrorKind, Fingerprint, Site};
use crate::util::lock;

const RECENT: usize = 16;

#[derive(Default)]
pub(super) struct CallQueue {
    /// How many collectives have been called, refused ones too.
    pub entered: u64,
    /// Collectives run one at a time, in the order of these tickets.
    pub tickets: u64,
    pub serving: u64,
    /// Away while a collective runs.
    pub engine: Option<Box<Engine>>,
    pub running: Option<Call>,
    pub last_finished: Option<Call>,
    /// Sends and receives that have waited a while.
    pub stalled: Vec<String>,
    /// A disagreement that this rank heard of before it made that call itself.
    pub dispute: Option<PendingMismatch>,
    recent: [Option<Call>; RECENT],
}

pub(super) enum PendingMismatch {
    Open(Cause),
    Joined(ErrorKind),
}

impl CallQueue {
    /// Gives a collective its number.
    #[inline]
    pub(super) fn record(&mut self, mut fingerprint: Fingerprint, site: Site) -> Call {
        self.entered += 1;
        fingerprint.seq = self.entered as u32;
        *self.recent[self.entered as usize % RECENT].insert(Call {
            fingerprint,
            seq: self.entered,
            site,
        })
    }

    pub(super) fn find(&self, seq: u64) -> Option<Call> {
        [self.running, self.recent[seq as usize % RECENT]]
            .into_iter()
            .flatten()
            .find(|call| call.seq == seq)
    }
}

impl CommState {
    /// The mismatch, if this rank's call of the same number is another.
    pub(crate) fn contradict(&self, report: &CallReport) -> Option<Cause> {
        let own = lock(&self.queue)
            .find(report.seq)
            .filter(|call| call.fingerprint != report.fingerprint)?;
        Some(Cause::mismatch([report.clone(), CallReport::new(self.group.rank, &own)]))
    }

    /// Only its own call tells a rank which of two disagreeing sides it is on, and so whom to blame.
    pub(super) fn take_sides(&self, kind: ErrorKind) -> ErrorKind {
        let ErrorKind::Mismatch { .. } = kind else { return kind };
        let mut queue = lock(&self.queue);
        match &queue.dispute {
            Some(PendingMismatch::Open(cause)) if !cause.is_ahead_of(queue.entered) => {
                let kind = cause.explain(&self.group, |seq| queue.find(seq));
                queue.dispute = Some(PendingMismatch::Joined(kind.clone()));
                kind
            }
            Some(PendingMismatch::Joined(kind)) => kind.clone(),
            _ => kind,
        }
    }

    /// Takes sides for a device communicator's audit, which may never enter the call in dispute.
    /// `own_call` finds this rank's call by the number in its fingerprint. Returns that call, once.
    #[cfg(feature = "nccl")]
    pub(crate) fn join_dispute(&self, own_call: impl Fn(u32) -> Option<Call>) -> Option<Call> {
        let mut queue = lock(&self.queue);
        let Some(PendingMismatch::Open(cause @ Cause::Mismatch(claims))) = &queue.dispute else {
            return None;
        };
        let call = own_call(claims[0].call?.1.seq)?;
        queue.dispute = Some(PendingMismatch::Joined(cause.explain(&self.group, |_| Some(call))));
        Some(call)
    }

    pub(crate) fn position(&self) -> CommStatus {
        const MOST_LISTED: usize = 4;
        let queue = lock(&self.queue);
        let waiting =
            queue.running.iter().map(Call::to_string).chain(queue.stalled.iter().cloned());
        let describe =
            |call: Call| format!("#{} ({} at {})", call.seq, call.fingerprint.name(), call.place());
        CommStatus {
            context: self.group.context(),
            size: self.group.size(),
            entered: queue.entered,
            waiting: waiting.take(MOST_LISTED).collect(),
            last_finished: queue.last_finished.filter(|call| call.seq > 0).map(describe),
        }
    }
}

/// This process's last collectives on its largest communicator, oldest first.
pub(crate) fn describe_recent_calls(process: &ProcessState) -> String {
    let comm = process.comms().into_iter().max_by_key(|comm| comm.group.size());
    let mut calls: Vec<_> =
        comm.iter().flat_map(|comm| lock(&comm.queue).recent).flatten().collect();
    calls.sort_unstable_by_key(|call| call.seq);
    let lines = calls
        .iter()
        .map(|call| format!("\n  #{} {} at {}", call.seq, call.fingerprint, call.place()));
    format!("recent calls of rank {}:{}", process.me.world_rank, lines.collect::<String>())
}
