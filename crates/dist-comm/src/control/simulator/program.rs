//! One simulated rank: a real agent, and a program that passes barriers and shrinks after each failure.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};

use super::faults::Plan;
use super::links::Links;
use super::network::Net;
use super::process::{Communicator, VirtualNetwork, VirtualRuntime};
use super::{HEARTBEAT, PEER_TIMEOUT, STEP};
use crate::control::agent::Agent;
use crate::control::status::Idle;
use crate::control::timing::Time;
use crate::control::{
    Command, Control, Decision, Event, InstanceId, JoinParameters, Runtime, Secret, Setup,
    ShrinkRequest,
};
use crate::progress::Clock;
use crate::types::{Cause, ContextId, Derived, ErrorKind, ExitReason, Group, Member};
use crate::util::{digest, lock};

/// What a program has done, in the communicator of that context.
#[derive(Debug)]
pub(super) enum Milestone {
    Failed(ErrorKind),
    /// It goes on with the processes of these world ranks.
    WentOn(Vec<usize>),
    Finished,
    /// It ends with an error, or early as it was told to.
    GaveUp(String),
}

enum State {
    Connecting(Receiver<()>),
    Computing {
        until: Duration,
    },
    /// In a dissemination barrier, it waits for the rank at this distance.
    Waiting {
        distance: usize,
    },
    Failed {
        shrink_at: Duration,
    },
    Shrinking(Receiver<Decision>),
    Ended,
}

pub(super) struct Rank {
    pub history: Vec<(Duration, ContextId, Milestone)>,
    net: Rc<RefCell<Net>>,
    host: usize,
    agent: Agent,
    control: Arc<Control>,
    runtime: Arc<VirtualRuntime>,
    clock: Clock,
    time: Time,
    commands: Vec<Command>,
    links: Links,
    state: State,
    steps_left: u32,
}

impl Rank {
    /// Each process has its own copy of the `members`.
    pub(super) fn new(
        net: &Rc<RefCell<Net>>,
        host: usize,
        members: Vec<Arc<Member>>,
        plan: &Plan,
    ) -> Self {
        let comm = Communicator {
            group: Group::world(host, members.clone()),
            failure: Default::default(),
        };
        let (comm, (fatal_error, link_changes, heard)) =
            (Arc::new(comm).into(), Default::default());
        let runtime = Arc::new(VirtualRuntime { comm, fatal_error, link_changes, heard });
        let setup = Setup {
            me: Arc::clone(&members[host]),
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
            state: State::Ended,
            steps_left: plan.steps,
        };
        this.form();
        this
    }

    pub(super) fn turn(&mut self, plan: &Plan) {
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
        while self.advance(plan).is_some() {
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

    /// `None` if the program must wait.
    fn advance(&mut self, plan: &Plan) -> Option<()> {
        let (now, comm) = (self.time.now, self.runtime.comm());
        let (group, size) = (&comm.group, comm.group.size());
        match (&self.state, self.runtime.fatal_error.get(), comm.failure.get()) {
            (State::Ended, ..) => return None,
            (_, Some(error), _) => self.end(Milestone::GaveUp(error.to_string())),
            (State::Shrinking(decision), ..) => match decision.try_recv().ok()? {
                Decision::Continue { left_out } => self.go_on(group, &left_out, plan),
                refusal => self.end(Milestone::GaveUp(format!("{refusal:?}"))),
            },
            (&State::Failed { shrink_at }, ..) => {
                (now >= shrink_at).then_some(())?;
                let (decision, decided) = crossbeam_channel::bounded(1);
                self.commands.push(Command::Shrink(ShrinkRequest {
                    instance: InstanceId { old: group.context, new: successor(group.context) },
                    rank: group.rank,
                    members: group.members.clone(),
                    deadline: plan.shrink_timeout.map(|limit| now + limit),
                    decision,
                }));
                self.state = State::Shrinking(decided);
            }
            (.., Some(failure)) => {
                self.record(Milestone::Failed(failure.clone()));
                let delay =
                    plan.longest_reaction.mul_f64(self.net.borrow_mut().random.f64().powi(4));
                self.state = State::Failed { shrink_at: now + delay };
            }
            (State::Connecting(connected), ..) => {
                (connected.try_recv() == Err(TryRecvError::Disconnected)).then_some(())?;
                self.state = State::Computing { until: now };
            }
            (&State::Computing { until }, ..) => {
                (now >= until).then(|| self.begin_round(group, 1))?
            }
            (&State::Waiting { distance }, ..) if distance >= size => {
                let is_flushed =
                    |peer: &Arc<Member>| self.links.is_flushed(&self.net.borrow(), peer);
                (self.steps_left > 1 || group.members.iter().all(is_flushed)).then_some(())?;
                self.steps_left -= 1;
                self.state = State::Computing { until: now + STEP };
                if self.steps_left == 0 {
                    self.end(Milestone::Finished);
                }
            }
            (&State::Waiting { distance }, ..) => {
                let rank = (group.rank + size - distance) % size;
                let peer = &group.members[rank];
                if self.links.received.remove(&(peer.id, self.number(group, distance))) {
                    self.begin_round(group, 2 * distance);
                } else {
                    let reason =
                        peer.exit_reason.get().filter(|_| self.links.is_over(peer, now))?;
                    self.fail(group.context, Cause::Exited(rank, reason.clone()));
                }
            }
        }
        Some(())
    }

    fn begin_round(&mut self, group: &Group, distance: usize) {
        if distance < group.size() {
            let peer = group.members[(group.rank + distance) % group.size()].id;
            self.links.send(peer, self.number(group, distance), &mut self.commands);
        }
        self.state = State::Waiting { distance };
    }

    /// Names the message of a round.
    fn number(&self, group: &Group, distance: usize) -> u64 {
        group.context.0 ^ (u64::from(self.steps_left) << 8 | distance as u64)
    }

    fn go_on(&mut self, old: &Group, left_out: &[usize], plan: &Plan) {
        let ranks = Vec::from_iter((0..old.size()).filter(|rank| !left_out.contains(rank)));
        let group = old.select(successor(old.context), &ranks);
        self.record(Milestone::WentOn(group.members.iter().map(|it| it.world_rank).collect()));
        lock(&self.control.closed).insert(old.context, (old.rank, 0));
        self.commands.push(Command::Replay(old.context));
        *lock(&self.runtime.comm) = Arc::new(Communicator { group, failure: Default::default() });
        self.steps_left = 1 + digest(&old.context.0.to_le_bytes()) as u32 % plan.steps_after_shrink;
        self.form();
    }

    fn form(&mut self) {
        let (group, (sender, connected)) =
            (&self.runtime.comm().group, crossbeam_channel::bounded(0));
        self.commands
            .extend([Command::Replay(group.context), Command::NotifyWhenConnected(sender)]);
        self.state = State::Connecting(connected);
        if let Some(cause) = Cause::among(group) {
            self.fail(group.context, cause);
        }
    }

    fn fail(&mut self, context: ContextId, cause: Cause) {
        let event = Event::Failed(context, cause);
        self.runtime.on_event(&event);
        self.commands.push(Command::Gossip(event));
    }

    fn record(&mut self, milestone: Milestone) {
        self.history.push((self.net.borrow().now, self.runtime.comm().group.context, milestone));
    }
}

/// The context of the communicator that a shrink makes.
pub(super) fn successor(context: ContextId) -> ContextId {
    context.derive(Derived::Shrink, 0)
}
