//! The elections that this process takes part in, fed from what the control thread learns.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::{Decision, Election, PaxosMessage, PeerStatus};
use crate::control::{Control, Event, InstanceId};
use crate::progress::ProgressEngine;
use crate::types::{Cause, ExitReason, Member};
use crate::util::lock;

/// A call of `shrink`.
pub(crate) struct ShrinkRequest {
    pub instance: InstanceId,
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// When ranks that have not called are left out.
    pub deadline: Option<Duration>,
    pub decision: Sender<Decision>,
}

struct Running {
    call: ShrinkRequest,
    election: Election,
    /// The caller has its verdict. After an error the election is kept, in case the others count on
    /// this rank even so.
    has_answered: bool,
}

#[derive(Default)]
pub(crate) struct Elections(Vec<Running>);

impl Elections {
    pub(crate) fn enter(&mut self, call: ShrinkRequest) {
        let election = Election::new(call.rank, call.members.len());
        self.0.push(Running { call, election, has_answered: false });
    }

    /// Returns what to answer for a communicator that this process has closed, and so never shrinks.
    pub(crate) fn hear(
        &mut self,
        control: &Control,
        instance: InstanceId,
        note: PaxosMessage,
    ) -> Option<Event> {
        if let Some(running) = self.0.iter_mut().find(|running| running.call.instance == instance) {
            running.election.hear(note);
            return None;
        }
        let &(rank, _) = lock(&control.closed).get(&instance.old)?;
        Some(Event::Paxos(instance, PaxosMessage::Out { rank, standing: PeerStatus::Dead }))
    }

    /// Gives callers their verdicts. Returns the facts to spread.
    pub(crate) fn advance(&mut self, control: &Control, progress: &ProgressEngine) -> Vec<Event> {
        let mut facts = Vec::new();
        self.0.retain_mut(|running| {
            running.speak(progress.clock.now(), &mut facts);
            running.conclude(control, progress, &mut facts)
        });
        facts
    }
}

impl Running {
    fn speak(&mut self, now: Duration, facts: &mut Vec<Event>) {
        let Self { call, election, .. } = self;
        for (rank, member) in call.members.iter().enumerate() {
            if let Some(how) = member.exit_reason.get() {
                election.lose(
                    rank,
                    if how.is_unconfirmed() { PeerStatus::Suspect } else { PeerStatus::Dead },
                );
            }
        }
        let mut notes: Vec<_> = std::iter::from_fn(|| election.speak()).collect();
        if call.deadline.take_if(|deadline| now >= *deadline).is_some() {
            notes.extend(
                election
                    .latecomers()
                    .map(|rank| PaxosMessage::Out { rank, standing: PeerStatus::Suspect }),
            );
        }
        facts.extend(notes.into_iter().map(|note| Event::Paxos(call.instance, note)));
    }

    /// Returns whether the election is still open.
    fn conclude(
        &mut self,
        control: &Control,
        progress: &ProgressEngine,
        facts: &mut Vec<Event>,
    ) -> bool {
        let Some(verdict) = self.election.verdict() else { return true };
        if !std::mem::replace(&mut self.has_answered, true) {
            let _ = self.call.decision.try_send(verdict);
            progress.wake_all();
        } else if let Decision::Continue { left_out } = verdict {
            let rank = (0..self.call.rank).filter(|rank| !left_out.contains(rank)).count();
            lock(&control.closed).insert(self.call.instance.new, (rank, 0));
            facts
                .push(Event::Failed(self.call.instance.new, Cause::Exited(rank, ExitReason::Left)));
        }
        self.election.decision.is_none()
    }
}
