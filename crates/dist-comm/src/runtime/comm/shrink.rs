//! A rank's side of a shrink: it stands in the election, and waits for the roster of the survivors.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::TryRecvError;

use super::{Cause, CommState};
use crate::control::{
    Command, Event, InstanceId, PaxosMessage, PeerStatus, ShrinkRequest, Verdict,
};
use crate::progress::{block_on, until};
use crate::types::{Call, Derived, ErrorKind, Group};
use crate::util::lock;

/// Ranks that know of no failure get this long to finish their calls and follow, before those fail.
const REVOKE_AFTER: Duration = Duration::from_millis(500);
const REVOKED: &str = "it called shrink, so every rank that is left must";

/// How the shrinks of one communicator have gone.
#[derive(Default)]
pub(super) struct Shrinks {
    begun: AtomicU64,
    /// Repeated from then on. A rank that was left out could otherwise try again, and go on alone.
    refusal: OnceLock<ErrorKind>,
}

impl CommState {
    /// The roster is the same on every rank that gets one. The group has failed afterwards.
    pub(crate) fn elect_survivors(&self, call: &Call) -> Result<Group, ErrorKind> {
        let Group { process, rank, members, .. } = &self.group;
        process.inject_fault();
        let shrinks = &self.shrinks;
        let closed = self.failure().filter(|kind| matches!(kind, ErrorKind::Closed));
        if let Some(refusal) = process.fatal_error.get().or(closed).or(shrinks.refusal.get()) {
            return Err(refusal.clone());
        }
        let time = shrinks.begun.fetch_add(1, Ordering::Relaxed);
        let old = self.group.context();
        let ballot = InstanceId { old, new: old.derive(Derived::Survivors, time) };
        let verdict = match members.len() {
            1 => Ok(Vec::new()),
            _ => self.stand(ballot, call),
        };
        self.fail_local(ErrorKind::PeerFailed {
            peer: self.group.peer(*rank),
            reason: REVOKED.into(),
        });
        let left_out = verdict.inspect_err(|kind| _ = shrinks.refusal.set(kind.clone()))?;
        tracing::info!(rank, size = members.len(), ?left_out, "agreed on the survivors");
        let ranks = (0..members.len()).filter(|rank| left_out.binary_search(rank).is_err());
        Ok(self.group.select(ballot.new, ranks))
    }

    /// A rank that was left out may call long after the control plane has forgotten that.
    pub(crate) fn on_decision(&self, left_out: &[usize]) {
        if left_out.contains(&self.group.rank) {
            let _ = self.shrinks.refusal.set(ErrorKind::LeftOut);
        }
    }

    /// Returns the ranks that are left out, in order.
    fn stand(&self, ballot: InstanceId, call: &Call) -> Result<Vec<usize>, ErrorKind> {
        let Group { process, rank, members, .. } = &self.group;
        // Both ends of a broken link may be well, but they cannot be in one communicator again.
        if let Some(ErrorKind::PeerUnreachable { peer, .. }) = self.failure()
            && members.get(peer.rank).is_some_and(|member| !member.has_exited())
        {
            let note = PaxosMessage::Out { rank: peer.rank, standing: PeerStatus::Absent };
            process.tell_control(Command::Announce(Event::Vote(ballot, note)));
        }
        let (start, (sender, verdict)) = (process.clock.now(), crossbeam_channel::bounded(1));
        process.tell_control(Command::Shrink(ShrinkRequest {
            ballot,
            rank: *rank,
            members: members.iter().map(Arc::clone).collect(),
            deadline: process.options.op_timeout.map(|limit| start.saturating_add(limit)),
            verdict: sender,
        }));
        let place = call.to_string();
        lock(&self.queue).stalled.push(place.clone());
        let wait = until(|| {
            if self.failure().is_none() && process.clock.now() >= start + REVOKE_AFTER {
                self.fail(Cause::Failed(*rank, REVOKED.into()));
            }
            match verdict.try_recv() {
                Err(TryRecvError::Empty) => process.fatal_error.get().map(|_| None),
                verdict => Some(verdict.ok()),
            }
        });
        let verdict = block_on(process, wait);
        lock(&self.queue).stalled.retain(|other| *other != place);
        match verdict {
            Some(Verdict::GoOn { left_out }) => Ok(left_out),
            Some(Verdict::LeftOut) => Err(ErrorKind::LeftOut),
            Some(Verdict::NoQuorum { absent }) => Err(ErrorKind::NoQuorum {
                absent: absent.into_iter().map(|rank| self.group.peer(rank)).collect(),
            }),
            None => Err(process.fatal_error.get().cloned().unwrap_or(ErrorKind::Closed)),
        }
    }
}
