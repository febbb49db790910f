//! The elections that this process takes part in, fed from what the control thread learns.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::{Election, Note, Standing, Verdict};
use crate::control::{Ballot, Fact};
use crate::group::Cause;
use crate::lock;
use crate::process::{Departure, Member, Node};

/// A call of `shrink`.
pub(crate) struct Candidacy {
    pub ballot: Ballot,
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// When ranks that have not called are left out.
    pub deadline: Option<Duration>,
    pub verdict: Sender<Verdict>,
}

struct Running {
    call: Candidacy,
    election: Election,
    /// The caller has its verdict. After an error the election is kept, in case the others count on
    /// this rank even so.
    has_answered: bool,
}

#[derive(Default)]
pub(in crate::control) struct Elections(Vec<Running>);

impl Elections {
    pub(in crate::control) fn enter(&mut self, call: Candidacy) {
        let election = Election::new(call.rank, call.members.len());
        self.0.push(Running { call, election, has_answered: false });
    }

    /// Returns what to answer for a communicator that this process has closed, and so never shrinks.
    pub(in crate::control) fn hear(
        &mut self,
        node: &Node,
        ballot: Ballot,
        note: Note,
    ) -> Option<Fact> {
        if let Some(running) = self.0.iter_mut().find(|running| running.call.ballot == ballot) {
            running.election.hear(note);
            return None;
        }
        let &(rank, _) = lock(&node.closed).get(&ballot.old)?;
        Some(Fact::Vote(ballot, Note::Out { rank, standing: Standing::Gone }))
    }

    /// Gives callers their verdicts. Returns the facts to spread.
    pub(in crate::control) fn advance(&mut self, node: &Node) -> Vec<Fact> {
        let mut facts = Vec::new();
        self.0.retain_mut(|running| {
            running.speak(node.clock.now(), &mut facts);
            running.conclude(node, &mut facts)
        });
        facts
    }
}

impl Running {
    fn speak(&mut self, now: Duration, facts: &mut Vec<Fact>) {
        let Self { call, election, .. } = self;
        for (rank, member) in call.members.iter().enumerate() {
            if let Some(how) = member.departure.get() {
                election.lose(
                    rank,
                    if how.is_unconfirmed() { Standing::Absent } else { Standing::Gone },
                );
            }
        }
        let mut notes: Vec<_> = std::iter::from_fn(|| election.speak()).collect();
        if call.deadline.take_if(|deadline| now >= *deadline).is_some() {
            notes.extend(
                election.latecomers().map(|rank| Note::Out { rank, standing: Standing::Absent }),
            );
        }
        facts.extend(notes.into_iter().map(|note| Fact::Vote(call.ballot, note)));
    }

    /// Returns whether the election is still open.
    fn conclude(&mut self, node: &Node, facts: &mut Vec<Fact>) -> bool {
        let Some(verdict) = self.election.verdict() else { return true };
        if !std::mem::replace(&mut self.has_answered, true) {
            let _ = self.call.verdict.try_send(verdict);
            node.sleep.wake_all();
        } else if let Verdict::GoOn { left_out } = verdict {
            let rank = (0..self.call.rank).filter(|rank| !left_out.contains(rank)).count();
            lock(&node.closed).insert(self.call.ballot.new, (rank, 0));
            facts.push(Fact::Failed(self.call.ballot.new, Cause::Departed(rank, Departure::Left)));
        }
        self.election.decision.is_none()
    }
}
