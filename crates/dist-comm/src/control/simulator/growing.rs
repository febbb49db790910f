//! A simulated rank's part in a grow. It takes the steps of `api/grow.rs`, from the ticket on.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::process::Communicator;
use super::program::{Barrier, Milestone, Rank, State};
use super::{PEER_TIMEOUT, Roster};
use crate::control::Command;
use crate::types::{Cause, ContextId, Derived, Group};
use crate::util::lock;

/// How long a trial may take. As with the real defaults, it ends before a silent peer is given up.
pub(super) const TRIAL: Duration = PEER_TIMEOUT.checked_div(2).unwrap();

/// Stands in for the listener's answer and its broadcast: rank 0 of a communicator has taken the
/// newcomers' request, as it entered the barrier with so many steps left.
#[derive(Clone)]
pub(super) struct Ticket {
    pub context: ContextId,
    pub steps_left: u32,
    pub hosts: Vec<usize>,
}

pub(super) type TicketOffice = RefCell<Option<Ticket>>;

impl Rank {
    /// On the way into a barrier. A run has one grow at most.
    pub(super) fn offer_ticket(&self, group: &Group, roster: &Roster, arrival: Duration) {
        let (mut net, first) = (self.net.borrow_mut(), roster.first_members);
        let can_answer = net.hosts.get(first).is_some_and(|newcomer| {
            !newcomer.has_exited
                && newcomer.paths[self.host].cuts + net.hosts[self.host].paths[first].cuts == 0
        });
        if can_answer && group.rank == 0 && self.steps_left > 1 && net.now >= arrival {
            let hosts = group.members.iter().map(|it| it.host as usize).collect();
            let ticket = Ticket { context: group.context, steps_left: self.steps_left, hosts };
            roster.ticket.borrow_mut().get_or_insert(ticket);
            (first..net.hosts.len()).for_each(|newcomer| net.wake(newcomer, Duration::ZERO));
        }
    }

    pub(super) fn begin_trial(&mut self, own: &Group, ticket: &Ticket, roster: &Roster) {
        let is_newcomer = self.host >= roster.first_members;
        let (members, newcomers) = match is_newcomer {
            true => (roster.members(ticket.hosts.iter().copied()), own.members.clone()),
            false => (own.members.clone(), roster.members(roster.first_members..roster.ids.len())),
        };
        let (first, context) =
            (members.len(), newcomers[0].id.world_context().derive(Derived::Grow, 0));
        let ring = [members, newcomers].concat();
        let (rank, new) =
            if is_newcomer { (first + own.rank, 0..first) } else { (own.rank, first..ring.len()) };
        let group = Group::new(context, rank, ring.clone());
        self.other_side = Some(ring[new.start].id);
        self.commands.push(Command::AddPeers {
            ring,
            own_index: rank,
            new,
            heartbeat: Duration::MAX,
            is_on_trial: is_newcomer,
        });
        *lock(&self.runtime.trial) =
            Some(Arc::new(Communicator { group, failure: Default::default() }));
        self.form(Barrier::Trial { until: self.time.now + TRIAL });
    }

    /// The trial's barrier is over, or has failed.
    pub(super) fn judge_trial(&mut self, is_formed: bool, roster: &Roster) {
        if self.host < roster.first_members {
            self.begin_round(Barrier::Verdict { is_formed }, 1);
        } else if is_formed {
            self.begin_round(Barrier::Confirmation, 1);
        } else {
            self.end(Milestone::GaveUp("failed its trial".to_owned()));
        }
    }

    /// The members have not agreed to grow, or this one cannot tell.
    pub(super) fn abandon_trial(&mut self) {
        let Some(trial) = lock(&self.runtime.trial).clone() else { return };
        let Group { context, rank, .. } = trial.group;
        self.fail(context, Cause::Failed(rank, "not admitted".into()));
        lock(&self.control.closed).insert(context, (rank, 0));
        *lock(&self.runtime.trial) = None;
        self.end_trial(false);
    }

    /// The communicator that was on trial is this rank's from now on. It follows that of `old`.
    pub(super) fn adopt_trial(&mut self, old: ContextId) {
        let grown = lock(&self.runtime.trial).take().expect("a trial is under way");
        self.record_in(old, Milestone::went_on(&grown.group));
        *lock(&self.runtime.comm) = grown;
        self.end_trial(true);
        self.state = State::Computing { until: self.time.now };
    }

    fn end_trial(&mut self, has_passed: bool) {
        let end = |other_side| Command::EndTrial { other_side, has_passed };
        self.commands.extend(self.other_side.take().map(end));
    }
}
