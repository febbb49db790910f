//! The instances of consensus that this process takes part in, one for each shrink or grow. Feeds
//! each with the messages, observations and time that the agent sees.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::PeerStatus::{Absent, Dead, Present};
use super::{Decision, Observation, Outcome, Paxos, PaxosMessage};
use crate::control::{Control, Event, InstanceId};
use crate::types::{Cause, ContextId, ExitReason, Member, ProcessId};
use crate::util::{BoundedMap, lock};

const GATHER_LOSSES: Duration = Duration::from_millis(50);

/// A call of `shrink`, or the last step of a `grow`.
pub(crate) struct ShrinkRequest {
    pub instance: InstanceId,
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// Whether it votes for the newcomers that are on trial.
    pub admits: bool,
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
    /// Until then, Paxos is told of no further loss. Each makes all ranks vote again, so they are gathered.
    next_loss: Duration,
}

#[derive(Default)]
pub(crate) struct Instances {
    running: Vec<Instance>,
    /// This process's rank in each recent instance that has ended, and the ranks that were left out.
    ended: BoundedMap<InstanceId, (usize, Vec<usize>)>,
}

/// What a turn of the instances has brought.
#[derive(Default)]
pub(crate) struct Outputs {
    pub gossip: Vec<Event>,
    /// The processes that this one goes on without, although they neither died nor closed the communicator.
    pub left_behind: Vec<ProcessId>,
    pub has_answered: bool,
}

impl Instances {
    pub(crate) fn start(&mut self, request: ShrinkRequest) {
        let paxos = Paxos::new(request.rank, request.members.len(), request.admits);
        self.running.push(Instance {
            request,
            paxos,
            has_answered: false,
            next_loss: Duration::ZERO,
        });
    }

    /// If this process will never vote in the instance, returns the event that tells the other ranks not
    /// to wait for it.
    pub(crate) fn on_message(
        &mut self,
        control: &Control,
        instance: InstanceId,
        message: PaxosMessage,
    ) -> Option<Event> {
        if let Some(it) = self.running.iter_mut().find(|it| it.request.instance == instance) {
            it.on_message(message);
            return None;
        }
        let PaxosMessage::Vote { from, .. } = message else { return None };
        let (rank, status) = match self.ended.get(&instance) {
            // The voter was away for so long that the decision may have left every log.
            Some((rank, left_out)) => left_out.contains(&from).then_some((*rank, Absent))?,
            None => (lock(&control.closed).get(&instance.old)?.0, Dead),
        };
        Some(Event::Paxos(instance, PaxosMessage::Out { rank, status }))
    }

    /// `process` never formed the communicator `context`, so a shrink of it must not wait for that
    /// process. It cannot say so with an `Out` message, because it does not know its rank there.
    pub(crate) fn on_withdrawal(&mut self, context: ContextId, process: ProcessId) {
        for it in self.running.iter_mut().filter(|it| it.request.instance.old == context) {
            if let Some(rank) = it.request.members.iter().position(|member| member.id == process) {
                it.on_message(PaxosMessage::Out { rank, status: Dead });
            }
        }
    }

    /// Gives every instance a turn, and sends callers their decisions.
    pub(crate) fn advance(
        &mut self,
        control: &Control,
        now: Duration,
        observe: impl Fn(&Member) -> Observation,
    ) -> Outputs {
        let mut outputs = Outputs::default();
        for it in &mut self.running {
            it.transmit(now, &observe, &mut outputs.gossip);
            let Some(decision) = it.paxos.decision() else { continue };
            let Instance { request, paxos, has_answered, .. } = it;
            if !std::mem::replace(has_answered, true) {
                if let Decision::Continue { left_out } = &decision {
                    let is_dead =
                        |rank: usize| paxos.peers.get(rank).is_none_or(|it| it.status() == Dead);
                    let ranks = left_out.iter().filter(|&&rank| !is_dead(rank));
                    outputs.left_behind.extend(ranks.map(|&rank| request.members[rank].id));
                }
                outputs.has_answered |= request.decision.try_send(decision).is_ok();
            } else if let Decision::Continue { left_out } = decision {
                // The caller has had an error and will never form the new communicator, yet the others
                // count it as a member. So to them, this rank closes that communicator at once.
                let rank = (0..request.rank).filter(|rank| !left_out.contains(rank)).count();
                let context = request.instance.new;
                lock(&control.closed).insert(context, (rank, 0));
                outputs.gossip.push(Event::Failed(context, Cause::Exited(rank, ExitReason::Left)));
            }
        }
        for it in self.running.extract_if(.., |it| it.paxos.chosen.is_some()) {
            let left_out = match it.paxos.chosen {
                Some(Outcome::Shrink { left_out }) => left_out,
                _ => Vec::new(),
            };
            self.ended.insert(it.request.instance, (it.request.rank, left_out));
        }
        outputs
    }
}

impl Instance {
    fn on_message(&mut self, mut message: PaxosMessage) {
        // A peer that this process has given up may have gone on without it, whatever it says now.
        if let PaxosMessage::Out { rank, status } = &mut message
            && self.request.members.get(*rank).is_some_and(|member| member.is_given_up())
        {
            *status = Absent;
        }
        self.paxos.on_message(message);
    }

    /// Tells Paxos what the failure detector believes, and adds what it has to send to `events`.
    fn transmit(
        &mut self,
        now: Duration,
        observe: impl Fn(&Member) -> Observation,
        events: &mut Vec<Event>,
    ) {
        let Self { request, paxos, next_loss, .. } = self;
        let takes_losses = now >= *next_loss;
        for (peer, member) in paxos.peers.iter_mut().zip(&request.members) {
            let observed = observe(member);
            if peer.observed.status != Present || observed.status == Present {
                peer.observed = observed;
            } else if takes_losses {
                (peer.observed, *next_loss) = (observed, now + GATHER_LOSSES);
            }
        }
        let mut messages: Vec<_> = std::iter::from_fn(|| paxos.poll_transmit()).collect();
        if request.deadline.take_if(|deadline| now >= *deadline).is_some() {
            messages.extend(paxos.stragglers().map(|rank| PaxosMessage::Late { rank }));
        }
        events.extend(messages.into_iter().map(|message| Event::Paxos(request.instance, message)));
    }
}
