//! The instances of consensus that this process takes part in, one for each call of `shrink`. Feeds
//! each with the messages, exits and time that the control thread sees.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::PeerStatus::{Dead, Suspect};
use super::{Decision, Paxos, PaxosMessage};
use crate::control::{Control, Event, InstanceId};
use crate::progress::ProgressEngine;
use crate::types::{Cause, ContextId, ExitReason, Member, ProcessId};
use crate::util::lock;

/// A call of `shrink`.
pub(crate) struct ShrinkRequest {
    pub instance: InstanceId,
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// When to give up on the ranks that have not called `shrink`, and leave them out.
    pub deadline: Option<Duration>,
    pub decision: Sender<Decision>,
}

struct Instance {
    request: ShrinkRequest,
    paxos: Paxos,
    /// Whether the caller has been sent its decision. If that was an error, the instance is kept
    /// until a value is chosen, because that value may include this rank even so.
    has_answered: bool,
}

#[derive(Default)]
pub(crate) struct Instances(Vec<Instance>);

impl Instances {
    pub(crate) fn start(&mut self, request: ShrinkRequest) {
        let paxos = Paxos::new(request.rank, request.members.len());
        self.0.push(Instance { request, paxos, has_answered: false });
    }

    /// If this process has closed the communicator, it will never call `shrink` on it. Then returns
    /// the event that tells the other ranks not to wait for it.
    pub(crate) fn on_message(
        &mut self,
        control: &Control,
        instance: InstanceId,
        message: PaxosMessage,
    ) -> Option<Event> {
        if let Some(it) = self.0.iter_mut().find(|it| it.request.instance == instance) {
            it.paxos.on_message(message);
            return None;
        }
        let (rank, _) = *lock(&control.closed).get(&instance.old)?;
        Some(Event::Paxos(instance, PaxosMessage::Out { rank, status: Dead }))
    }

    /// `process` never formed the communicator `context`, so a shrink of it must not wait for that
    /// process. It cannot say so with an `Out` message, because it does not know its rank there.
    pub(crate) fn on_withdrawal(&mut self, context: ContextId, process: ProcessId) {
        for it in self.0.iter_mut().filter(|it| it.request.instance.old == context) {
            if let Some(rank) = it.request.members.iter().position(|member| member.id == process) {
                it.paxos.mark(rank, Dead);
            }
        }
    }

    /// Sends callers their decisions. Returns the events to gossip.
    pub(crate) fn advance(&mut self, control: &Control, progress: &ProgressEngine) -> Vec<Event> {
        let mut events = Vec::new();
        self.0.retain_mut(|it| {
            it.transmit(progress.clock.now(), &mut events);
            it.deliver_decision(control, progress, &mut events)
        });
        events
    }
}

impl Instance {
    /// Tells Paxos of the members that have exited, and adds what it has to send to `events`.
    fn transmit(&mut self, now: Duration, events: &mut Vec<Event>) {
        let Self { request, paxos, .. } = self;
        for (rank, member) in request.members.iter().enumerate() {
            if let Some(reason) = member.exit_reason.get() {
                let status = if reason.is_unconfirmed() { Suspect } else { Dead };
                paxos.mark(rank, status);
            }
        }
        let mut messages: Vec<_> = std::iter::from_fn(|| paxos.poll_transmit()).collect();
        if request.deadline.take_if(|deadline| now >= *deadline).is_some() {
            let out = |rank| PaxosMessage::Out { rank, status: Suspect };
            messages.extend(paxos.stragglers().map(out));
        }
        events.extend(messages.into_iter().map(|message| Event::Paxos(request.instance, message)));
    }

    /// Returns whether the instance must be kept.
    fn deliver_decision(
        &mut self,
        control: &Control,
        progress: &ProgressEngine,
        events: &mut Vec<Event>,
    ) -> bool {
        let Some(decision) = self.paxos.decision() else { return true };
        if !std::mem::replace(&mut self.has_answered, true) {
            let _ = self.request.decision.try_send(decision);
            progress.wake_all();
        } else if let Decision::Continue { left_out } = decision {
            // The caller has had an error and will never form the new communicator, yet the others
            // count it as a member. So to them, this rank closes that communicator at once.
            let rank = (0..self.request.rank).filter(|rank| !left_out.contains(rank)).count();
            let context = self.request.instance.new;
            lock(&control.closed).insert(context, (rank, 0));
            events.push(Event::Failed(context, Cause::Exited(rank, ExitReason::Left)));
        }
        self.paxos.chosen.is_none()
    }
}
