//! What a rank's record of its calls can tell: whether a peer made another call, and which side of a
//! mismatch this rank is on.

use super::CommState;
use super::collectives::CallQueue;
use crate::types::{Call, CallReport, Cause, ErrorKind, RECENT};

/// A mismatch between two other ranks, about a collective that this rank had not yet begun when it heard.
/// Only its own call will tell it which side it is on, and so whom its error should blame.
pub(super) enum PendingMismatch {
    Open(Cause),
    Resolved(ErrorKind),
}

impl CallQueue {
    /// This rank's collective of that number, if it is running or recent.
    pub(super) fn find(&self, seq: u64) -> Option<Call> {
        let calls = [self.running, self.recent[seq as usize % RECENT].map(|(_, call)| call)];
        calls.into_iter().flatten().find(|call| call.seq == seq)
    }
}

impl CommState {
    /// The mismatch, if this rank's collective of the same number is another than the reported one.
    pub(crate) fn find_mismatch(&self, theirs: &CallReport) -> Option<Cause> {
        let own = self.queue.lock().find(theirs.seq)?;
        let reports = || [theirs.clone(), CallReport::new(self.group.rank, &own)];
        (own.fingerprint != theirs.fingerprint).then(|| Cause::mismatch(reports()))
    }

    /// Fails the communicator on this rank, for a cause that all its ranks are told.
    pub(crate) fn on_failure(&self, cause: &Cause) -> ErrorKind {
        let redirected = self.redirect_timeout(cause);
        let (cause, mut queue) = (redirected.as_ref().unwrap_or(cause), self.queue.lock());
        if self.failure().is_none() && cause.is_ahead_of(|seq| queue.find(seq)) {
            queue.mismatch.get_or_insert(PendingMismatch::Open(cause.clone()));
        }
        let kind = cause.explain(&self.group, |seq| queue.find(seq));
        drop(queue);
        self.fail_local(kind)
    }

    /// Words a pending mismatch again, once this rank has made the collective that it is about.
    pub(super) fn resolve_mismatch(&self, kind: ErrorKind) -> ErrorKind {
        let ErrorKind::Mismatch { .. } = kind else { return kind };
        let mut queue = self.queue.lock();
        match &queue.mismatch {
            Some(PendingMismatch::Open(cause)) if !cause.is_ahead_of(|seq| queue.find(seq)) => {
                let kind = cause.explain(&self.group, |seq| queue.find(seq));
                queue.mismatch = Some(PendingMismatch::Resolved(kind.clone()));
                kind
            }
            Some(PendingMismatch::Resolved(kind)) => kind.clone(),
            _ => kind,
        }
    }

    /// The same for a device communicator, whose check of its calls may never enter the collective in
    /// question. `own_call` finds the device call by its fingerprint's number. Returns that call, once.
    #[cfg(feature = "nccl")]
    pub(crate) fn resolve_device_mismatch(
        &self,
        own_call: impl Fn(u32) -> Option<Call>,
    ) -> Option<Call> {
        let mut queue = self.queue.lock();
        let Some(PendingMismatch::Open(cause @ Cause::Mismatch(sides))) = &queue.mismatch else {
            return None;
        };
        let call = own_call(sides[0].call?.1.seq)?;
        queue.mismatch =
            Some(PendingMismatch::Resolved(cause.explain(&self.group, |_| Some(call))));
        Some(call)
    }
}
