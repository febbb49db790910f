//! One simulated rank: a real agent, and a program that passes barriers, shrinks after each failure, and
//! grows when newcomers wait.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};

use super::faults::Plan;
use super::links::Links;
use super::network::Net;
use super::process::{Communicator, VirtualNetwork, VirtualRuntime};
use super::{HEARTBEAT, PEER_TIMEOUT, Roster, STEP};
use crate::control::agent::Agent;
use crate::control::status::Idle;
use crate::control::timing::Time;
use crate::control::{
    Command, Control, Decision, Event, InstanceId, JoinParameters, Runtime, Secret, Setup,
    ShrinkRequest,
};
use crate::progress::Clock;
use crate::types::{Cause, ContextId, Derived, ErrorKind, ExitReason, Group, Member, ProcessId};
use crate::util::{digest, lock};

/// What a program has done, in the communicator of that context.
#[derive(Debug)]
pub(super) enum Milestone {
    Failed(ErrorKind),
    /// It goes on in the communicator of that context, with the processes of these hosts.
    WentOn(ContextId, Vec<usize>),
    Finished,
    /// It ends with an error, or early as it was told to.
    GaveUp(String),
}

impl Milestone {
    pub(super) fn went_on(group: &Group) -> Self {
        Self::WentOn(group.context, group.members.iter().map(|it| it.host as usize).collect())
    }
}

/// What a barrier is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Barrier {
    Step,
    /// It forms the communicator of members and newcomers.
    Trial {
        until: Duration,
    },
    /// The members find out whether it has formed on all of them.
    Verdict {
        is_formed: bool,
    },
    /// A newcomer's wait for the members, who make this their first step.
    Confirmation,
}

pub(super) enum State {
    AwaitingTicket,
    Connecting(Receiver<()>, Barrier),
    Computing {
        until: Duration,
    },
    /// In a dissemination barrier, it waits for the rank at this distance.
    Waiting(Barrier, usize),
    Failed {
        shrink_at: Duration,
    },
    /// It waits for the decision on a shrink or a grow.
    Voting(Receiver<Decision>),
    Ended,
}

pub(super) struct Rank {
    pub history: Vec<(Duration, ContextId, Milestone)>,
    pub net: Rc<RefCell<Net>>,
    pub host: usize,
    agent: Agent,
    pub control: Arc<Control>,
    pub runtime: Arc<VirtualRuntime>,
    clock: Clock,
    pub time: Time,
    pub commands: Vec<Command>,
    links: Links,
    pub state: State,
    pub steps_left: u32,
    /// During a trial: the first process of the other side.
    pub other_side: Option<ProcessId>,
}

impl Rank {
    /// `members` are those of its own world.
    pub(super) fn new(
        net: &Rc<RefCell<Net>>,
        host: usize,
        members: Vec<Arc<Member>>,
        plan: &Plan,
    ) -> Self {
        let rank = host - members[0].host as usize;
        let comm = Communicator {
            group: Group::world(rank, members.clone()),
            failure: Default::default(),
        };
        let (comm, (trial, fatal_error, link_changes, heard)) =
            (Arc::new(comm).into(), Default::default());
        let runtime = Arc::new(VirtualRuntime { comm, trial, fatal_error, link_changes, heard });
        let setup = Setup {
            me: Arc::clone(&members[rank]),
            peer_timeout: PEER_TIMEOUT,
            parameters: JoinParameters {
                secret: Secret::derive(&[0; 32], None),
                heartbeat: HEARTBEAT,
            },
            members,
            parents: Vec::new(),
            runtime: runtime.clone(),
            inspect: Arc::new(Idle),
        };
        let (net, control) = (Rc::clone(net), Arc::<Control>::default());
        let network = VirtualNetwork { net: Rc::clone(&net), host, runtime: Arc::clone(&runtime) };
        let mut this = Self {
            history: Vec::new(),
            agent: Agent::new(setup, Arc::clone(&control), Rc::new(network)),
            net,
            host,
            control,
            runtime,
            clock: Clock::new(true),
            time: Time::default(),
            commands: Vec::new(),
            links: Links::default(),
            state: State::AwaitingTicket,
            steps_left: plan.steps,
            other_side: None,
        };
        if host < plan.size - plan.newcomers {
            this.form(Barrier::Step);
        }
        this
    }

    pub(super) fn turn(&mut self, plan: &Plan, roster: &Roster) {
        let real = self.net.borrow().now;
        self.clock.advance(real - self.time.real);
        self.time = Time { now: self.clock.now(), real };
        let ready = std::mem::take(&mut self.net.borrow_mut().hosts[self.host].ready);
        let Some(sleep) = self.agent.turn(self.time, self.commands.drain(..), ready.into_iter())
        else {
            // The program of a fenced process learns of it only after its agent has ended.
            self.end(Milestone::GaveUp("fenced".to_owned()));
            return self.net.borrow_mut().exit(self.host);
        };
        for (peer, socket) in lock(&self.runtime.link_changes).drain(..) {
            self.links.change(&mut self.net.borrow_mut(), peer, socket, self.time.now);
        }
        *lock(&self.runtime.heard) =
            self.links.progress(&mut self.net.borrow_mut(), self.time.now, &mut self.commands);
        let mut has_advanced = false;
        while self.advance(plan, roster).is_some() {
            has_advanced = true;
        }
        let is_idle = !has_advanced && self.commands.is_empty();
        self.net.borrow_mut().wake(self.host, if is_idle { sleep } else { Duration::ZERO });
    }

    /// Leaves the job gracefully, unless it has already.
    pub(super) fn end(&mut self, last: Milestone) {
        if !matches!(std::mem::replace(&mut self.state, State::Ended), State::Ended) {
            self.record(last);
            self.runtime.fail_all(ErrorKind::Closed);
            self.commands.push(Command::Leave(ExitReason::Left));
        }
    }

    /// The communicator that a barrier is on.
    fn comm_for(&self, barrier: Barrier) -> Arc<Communicator> {
        match barrier {
            Barrier::Step | Barrier::Verdict { .. } => self.runtime.comm(),
            _ => lock(&self.runtime.trial).clone().expect("a trial is under way"),
        }
    }

    /// `None` if the program must wait.
    fn advance(&mut self, plan: &Plan, roster: &Roster) -> Option<()> {
        let barrier = match self.state {
            State::Connecting(_, barrier) | State::Waiting(barrier, _) => barrier,
            _ => Barrier::Step,
        };
        let (now, comm) = (self.time.now, self.comm_for(barrier));
        let (group, size) = (&comm.group, comm.group.size());
        let is_on_trial = matches!(barrier, Barrier::Trial { .. } | Barrier::Confirmation);
        match (&self.state, self.runtime.fatal_error.get(), comm.failure.get()) {
            (State::Ended, ..) => return None,
            (_, Some(error), _) => self.end(Milestone::GaveUp(error.to_string())),
            (State::AwaitingTicket, _, failure) => {
                let is_over =
                    self.net.borrow().hosts[..roster.first_members].iter().all(|it| it.has_exited);
                match roster.ticket.borrow().as_ref().filter(|_| failure.is_none()) {
                    Some(ticket) => self.begin_trial(group, ticket, roster),
                    None => (is_over || failure.is_some())
                        .then(|| self.end(Milestone::GaveUp("not admitted".into())))?,
                }
            }
            (State::Voting(decision), ..) => match decision.try_recv().ok()? {
                Decision::Grow => {
                    self.adopt_trial(group.context);
                    self.steps_left = steps_of(&self.runtime.comm().group, plan);
                }
                Decision::Continue { left_out } => {
                    self.abandon_trial();
                    self.go_on(group, &left_out, plan)
                }
                refusal => {
                    self.abandon_trial();
                    self.end(Milestone::GaveUp(format!("{refusal:?}")))
                }
            },
            (&State::Failed { shrink_at }, ..) => {
                (now >= shrink_at).then(|| self.vote(group, false, plan))?
            }
            (.., Some(_)) if is_on_trial => self.judge_trial(false, roster),
            (.., Some(failure)) => {
                self.abandon_trial();
                self.record(Milestone::Failed(failure.clone()));
                let delay =
                    plan.longest_reaction.mul_f64(self.net.borrow_mut().random.f64().powi(4));
                self.state = State::Failed { shrink_at: now + delay };
            }
            _ if matches!(barrier, Barrier::Trial { until } if now >= until) => {
                self.fail(group.context, Cause::Failed(group.rank, "the trial timed out".into()))
            }
            (State::Connecting(connected, _), ..) => {
                (connected.try_recv() == Err(TryRecvError::Disconnected)).then_some(())?;
                match barrier {
                    Barrier::Step => self.state = State::Computing { until: now },
                    _ => self.begin_round(barrier, 1),
                }
            }
            (&State::Computing { until }, ..) => {
                (now >= until).then_some(())?;
                self.offer_ticket(group, roster, plan.arrival);
                self.begin_round(Barrier::Step, 1);
            }
            (&State::Waiting(_, distance), ..) if distance >= size => {
                self.pass(barrier, group, plan, roster)?
            }
            (&State::Waiting(_, distance), ..) => {
                let rank = (group.rank + size - distance) % size;
                let (peer, denial) = (&group.members[rank], Barrier::Verdict { is_formed: false });
                // A verdict's message says whether all that its sender has heard of are for the newcomers.
                let may_come = match barrier {
                    Barrier::Verdict { is_formed } => {
                        vec![(Barrier::Verdict { is_formed: true }, is_formed), (denial, false)]
                    }
                    _ => vec![(barrier, true)],
                };
                let numbers = Vec::from_iter(may_come.iter().map(|it| self.number(it.0, distance)));
                if let Some(index) =
                    numbers.iter().position(|&it| self.links.received.remove(&(peer.id, it)))
                {
                    self.begin_round(
                        if may_come[index].1 { barrier } else { denial },
                        2 * distance,
                    );
                } else {
                    let reason =
                        peer.exit_reason.get().filter(|_| self.links.is_over(peer, now))?;
                    self.fail(group.context, Cause::Exited(rank, reason.clone()));
                }
            }
        }
        Some(())
    }

    /// Goes on from a barrier that is over.
    fn pass(
        &mut self,
        barrier: Barrier,
        group: &Group,
        plan: &Plan,
        roster: &Roster,
    ) -> Option<()> {
        let ticket = roster.ticket.borrow().clone();
        match barrier {
            Barrier::Trial { .. } => {
                if self.host >= roster.first_members {
                    self.steps_left = steps_of(group, plan);
                }
                self.judge_trial(true, roster)
            }
            Barrier::Verdict { is_formed: true } => self.vote(group, true, plan),
            Barrier::Verdict { is_formed: false } => {
                self.abandon_trial();
                self.state = State::Computing { until: self.time.now };
            }
            Barrier::Confirmation => {
                self.adopt_trial(ticket?.context);
                self.steps_left -= 1;
            }
            Barrier::Step => {
                let is_flushed =
                    |peer: &Arc<Member>| self.links.is_flushed(&self.net.borrow(), peer);
                (self.steps_left > 1 || group.members.iter().all(is_flushed)).then_some(())?;
                let ticket = ticket
                    .filter(|it| (it.context, it.steps_left) == (group.context, self.steps_left));
                self.steps_left -= 1;
                self.state = State::Computing { until: self.time.now + STEP };
                match ticket {
                    Some(ticket) => self.begin_trial(group, &ticket, roster),
                    None if self.steps_left == 0 => self.end(Milestone::Finished),
                    None => {}
                }
            }
        }
        Some(())
    }

    fn vote(&mut self, group: &Group, admits: bool, plan: &Plan) {
        let (decision, decided) = crossbeam_channel::bounded(1);
        self.commands.push(Command::Shrink(ShrinkRequest {
            instance: InstanceId { old: group.context, new: successor(group.context) },
            rank: group.rank,
            members: group.members.clone(),
            admits,
            deadline: plan.shrink_timeout.map(|limit| self.time.now + limit),
            decision,
        }));
        self.state = State::Voting(decided);
    }

    pub(super) fn begin_round(&mut self, barrier: Barrier, distance: usize) {
        let group = &self.comm_for(barrier).group;
        if distance < group.size() {
            let peer = group.members[(group.rank + distance) % group.size()].id;
            self.links.send(peer, self.number(barrier, distance), &mut self.commands);
        }
        self.state = State::Waiting(barrier, distance);
    }

    /// Names the message of a round.
    fn number(&self, barrier: Barrier, distance: usize) -> u64 {
        let step = match barrier {
            Barrier::Step | Barrier::Confirmation => self.steps_left.into(),
            Barrier::Trial { .. } => 1 << 32,
            Barrier::Verdict { is_formed } => (2 + u64::from(is_formed)) << 32,
        };
        self.comm_for(barrier).group.context.0 ^ (step << 8 | distance as u64)
    }

    fn go_on(&mut self, old: &Group, left_out: &[usize], plan: &Plan) {
        let ranks = Vec::from_iter((0..old.size()).filter(|rank| !left_out.contains(rank)));
        let group = old.select(successor(old.context), &ranks);
        self.record(Milestone::went_on(&group));
        lock(&self.control.closed).insert(old.context, (old.rank, 0));
        self.commands.push(Command::Replay(old.context));
        self.steps_left = steps_of(&group, plan) - 1;
        *lock(&self.runtime.comm) = Arc::new(Communicator { group, failure: Default::default() });
        self.form(Barrier::Step);
    }

    pub(super) fn form(&mut self, then: Barrier) {
        let (group, (sender, connected)) =
            (&self.comm_for(then).group, crossbeam_channel::bounded(0));
        self.commands
            .extend([Command::Replay(group.context), Command::NotifyWhenConnected(sender)]);
        self.state = State::Connecting(connected, then);
        if let Some(cause) = Cause::among(group) {
            self.fail(group.context, cause);
        }
    }

    pub(super) fn fail(&mut self, context: ContextId, cause: Cause) {
        let event = Event::Failed(context, cause);
        self.runtime.on_event(&event);
        self.commands.push(Command::Gossip(event));
    }

    fn record(&mut self, milestone: Milestone) {
        self.record_in(self.runtime.comm().group.context, milestone);
    }

    pub(super) fn record_in(&mut self, context: ContextId, milestone: Milestone) {
        self.history.push((self.net.borrow().now, context, milestone));
    }
}

/// How many barriers a grown communicator passes. One that has shrunk passes one fewer.
fn steps_of(group: &Group, plan: &Plan) -> u32 {
    2 + digest(&group.context.0.to_le_bytes()) as u32 % plan.steps_after_shrink
}

/// The context of the communicator that a shrink makes.
fn successor(context: ContextId) -> ContextId {
    context.derive(Derived::Shrink, 0)
}
