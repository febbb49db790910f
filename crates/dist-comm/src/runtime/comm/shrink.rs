//! A rank's side of the decision on a shrink or a grow. The control thread runs the consensus; this asks for it, and waits.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::TryRecvError;

use super::CommState;
use crate::control::{Command, Decision, InstanceId, ShrinkRequest};
use crate::link::Links;
use crate::types::{Call, Cause, Derived, ErrorKind, ExitReason, Group, Member};

/// A rank may shrink a communicator that has not failed. The others then get this long to finish their
/// calls and follow, before the communicator is failed to make them.
const REVOKE_AFTER: Duration = Duration::from_millis(500);
const REVOKED: &str = "it called shrink, so every rank that is left must";

/// How the shrinks of one communicator have gone.
#[derive(Default)]
pub(super) struct Shrinks {
    begun: AtomicU64,
    /// Every later shrink repeats it. A rank that was left out could otherwise try again, and go on alone.
    refusal: OnceLock<ErrorKind>,
}

impl CommState {
    /// The group is the same on every rank that gets one, and this communicator has then failed. If all
    /// ranks are there and each `admits` the newcomers that are on trial, all get `None` instead.
    pub(crate) fn agree_on_survivors(
        &self,
        call: &Call,
        limit: Option<Duration>,
        admits: bool,
    ) -> Result<Option<Group>, ErrorKind> {
        let Self { group, process, shrinks, .. } = self;
        process.inject_fault();
        let closed = self.failure().filter(|kind| matches!(kind, ErrorKind::Closed));
        if let Some(refusal) = process.fatal_error.get().or(closed).or(shrinks.refusal.get()) {
            return Err(refusal.clone());
        }
        let (count, size) = (shrinks.begun.fetch_add(1, Ordering::Relaxed), group.size());
        let instance =
            InstanceId { old: group.context, new: group.context.derive(Derived::Shrink, count) };
        let decided = match size {
            1 => Ok((!admits).then(Vec::new)),
            _ => self.run_consensus(instance, call, limit, admits),
        };
        let Some(decided) = decided.transpose() else {
            // The count is for finding deadlocks, and would mark this communicator as about to fail.
            self.queue.lock().shrinks -= u64::from(size > 1);
            return Ok(None);
        };
        // A rank may have been left out of a grow only because it has closed this communicator.
        let gone = decided.as_ref().ok().and_then(|left_out| left_out.first()).filter(|_| admits);
        self.fail_local(match gone {
            Some(&rank) => ExitReason::Left.blame(group.peer(rank)),
            None => ErrorKind::PeerFailed { peer: group.peer(group.rank), reason: REVOKED.into() },
        });
        let left_out = decided.inspect_err(|kind| {
            let _ = shrinks.refusal.set(kind.clone());
            // No grow will come here any more, so newcomers must find another rank.
            process.listener.get().inspect(|listener| listener.stop());
        })?;
        tracing::info!(rank = group.rank, size, ?left_out, "agreed on the survivors");
        let ranks: Vec<_> =
            (0..size).filter(|rank| left_out.binary_search(rank).is_err()).collect();
        Ok(Some(group.select(instance.new, &ranks)))
    }

    /// Remembers being left out, because this rank may call `shrink` long after the control thread has
    /// forgotten the decision.
    pub(crate) fn on_decision(&self, left_out: &[usize]) {
        if left_out.contains(&self.group.rank) {
            let _ = self.shrinks.refusal.set(ErrorKind::LeftOut);
        }
    }

    /// Whether a member has been lost, and this process's parents have answered that by leaving the
    /// communicator. They go on in their own, so their children must not become a second job.
    fn is_abandoned_by_parents(&self, left_out: &[usize]) -> bool {
        let is_lost = |member: &Member| member.exit_reason.get().is_some_and(|it| it.is_fatal());
        let members = || self.group.members.iter().enumerate();
        let parents = || members().filter(|(_, member)| self.process.control.is_parent(member.id));
        members().any(|(_, member)| is_lost(member))
            && parents().all(|(rank, _)| left_out.contains(&rank))
            && parents().any(|(_, parent)| !is_lost(parent))
    }

    /// Returns the ranks that are left out, in order, or `None` if the decision is to grow.
    fn run_consensus(
        &self,
        instance: InstanceId,
        call: &Call,
        limit: Option<Duration>,
        admits: bool,
    ) -> Result<Option<Vec<usize>>, ErrorKind> {
        let (Self { group, process, .. }, clock) = (self, &self.process.progress.clock);
        let (start, (decision, decided)) = (clock.now(), crossbeam_channel::bounded(1));
        let deadline = limit.map(|limit| start.saturating_add(limit));
        let (rank, members) = (group.rank, group.members.clone());
        let request = ShrinkRequest { instance, rank, members, admits, deadline, decision };
        process.control.send(Command::Shrink(request));
        let decision = self.wait_in_shrink(call, limit, || {
            if !admits && self.failure().is_none() && clock.now() >= start + REVOKE_AFTER {
                self.fail(Cause::Failed(rank, REVOKED.into()));
            }
            match decided.try_recv() {
                Err(TryRecvError::Empty) => process.fatal_error.get().map(|_| None),
                decision => Some(decision.ok()),
            }
        })?;
        match decision {
            Some(Decision::Continue { left_out }) if self.is_abandoned_by_parents(&left_out) => {
                Err(ErrorKind::LeftOut)
            }
            Some(Decision::Continue { left_out }) => {
                // A link that broke must be replaced before the new communicator posts on it.
                process.with_links(Links::apply_changes);
                Ok(Some(left_out))
            }
            Some(Decision::Grow) => Ok(None),
            Some(Decision::LeftOut) => Err(ErrorKind::LeftOut),
            Some(Decision::NoQuorum { absent }) => Err(ErrorKind::NoQuorum {
                absent: absent.into_iter().map(|rank| group.peer(rank)).collect(),
            }),
            None => Err(process.fatal_error.get().cloned().unwrap_or(ErrorKind::Closed)),
        }
    }
}
