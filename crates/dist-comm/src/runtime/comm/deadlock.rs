//! How ranks that wait for each other come to their errors: when that is proved, and when one times out.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::CommState;
use crate::control::status::{Deadlock, Need, Waiter};
use crate::runtime::{Awaited, ProcessState};
use crate::types::{Call, Cause, ErrorKind};
use crate::util::lock;

impl ProcessState {
    /// Fails the communicators that the stuck ranks wait on. Their other ranks could finish no collective
    /// on them anyway.
    pub(in crate::runtime) fn end_deadlock(&self, deadlock: &Deadlock) {
        let Deadlock { stuck, versions, contexts, report } = deadlock;
        // Two ranks may prove the same deadlock. By the second word of it, this one may be in the shrink
        // with which it recovers.
        let version = lock(&self.waits.record).version;
        let is_still_stuck = stuck.iter().zip(versions).any(|it| it == (&self.me.id, &version));
        let comms = contexts.iter().filter_map(|&context| self.comm(context)).map(|comm| {
            let mut ranks = Vec::from_iter(stuck.iter().filter_map(|&id| comm.group.rank_of(id)));
            ranks.sort_unstable();
            (comm, Cause::Deadlock(ranks, report.clone()))
        });
        let comms = Vec::from_iter(comms);
        // The program may close all of them at its first error. So all are announced before any fails
        // here, or a peer in another of them could hear of the closing first, and blame this rank.
        if is_still_stuck {
            comms.iter().for_each(|(comm, cause)| comm.announce(cause));
        }
        // For the same reason, no thread is woken before all have failed.
        for (comm, cause) in &comms {
            let kind = cause.explain(&comm.group, |_| None);
            if is_still_stuck {
                comm.queue.lock().deadlock = Some(kind.clone());
            }
            _ = comm.failure.set(kind);
        }
        self.is_sweep_due.store(true, Ordering::Release);
        comms.iter().for_each(|(comm, _)| comm.end_waits());
    }
}

impl CommState {
    /// Waits until `poll` gives the outcome of a shrink, unless that is found to be in a deadlock. With a
    /// `limit`, the shrink ends by itself.
    pub(super) fn wait_in_shrink<T>(
        &self,
        call: &Call,
        limit: Option<Duration>,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Result<T, ErrorKind> {
        let mut queue = self.queue.lock();
        (queue.shrinks, queue.deadlock) = (queue.shrinks + 1, None);
        queue.has_timed_shrink |= limit.is_some();
        drop(queue);
        let shrink = Some((self.group.context, *call, limit.is_some()));
        // The deadlock comes first, since the other ranks' errors may then bring about a decision.
        let poll = || {
            let decided = poll();
            self.queue.lock().deadlock.clone().map(Err).or(decided.map(Ok))
        };
        self.process.wait_for(|| Awaited { shrink, ..Awaited::default() }, poll)
    }

    /// Under the job's timeout, chance decides which of the ranks that wait for each other times out first,
    /// and names the next as missing. So a rank that is named while it waits here gets the cause that its
    /// own timeout would have given.
    pub(super) fn redirect_timeout(&self, cause: &Cause) -> Option<Cause> {
        let Cause::Timeout { reporter, missing, after } = cause else { return None };
        let (group, process) = (&self.group, &self.process);
        process.options.op_timeout?;
        if *reporter == group.rank || !missing.contains(&group.rank) || self.failure().is_some() {
            return None;
        }
        let record = lock(&process.waits.record).clone();
        let waits = process.describe_waits(&record, process.try_links().as_deref(), false);
        let waits = waits.iter().filter(|wait| wait.waiter != Waiter::Nobody);
        let operation =
            waits.flat_map(|wait| &wait.operations).find(|it| it.context == group.context)?;
        let awaited = match operation.need {
            Need::Sender(peer) | Need::Receiver(peer) => group.rank_of(peer),
            _ => None,
        };
        let missing = vec![awaited.filter(|&rank| rank != group.rank).unwrap_or(*reporter)];
        Some(Cause::Timeout { reporter: *reporter, missing, after: *after })
    }
}
