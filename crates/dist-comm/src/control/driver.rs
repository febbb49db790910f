//! The control thread's loop: it turns commands, socket events and time into facts, and acts on them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use mio::Token;

use super::connection::Connection;
use super::election::Elections;
use super::fact::Topic;
use super::handshake::Purpose;
use super::overlay::{MAX_SIGNAL, Neighbour, Overlay, Ring, Signal};
use super::survey::{Asker, Surveys};
use super::switchboard::{Event, Switchboard};
use super::{Command, Fact, Note, Position, Starter, TICK, inspect};
use crate::error::ErrorKind;
use crate::group::Cause;
use crate::id::{ContextId, ProcessId};
use crate::link::{Opened, Pipe, Tcp, Wire};
use crate::process::{Departure, Member, Node};
use crate::recent::Recent;
use crate::{lock, rdma, sys};

/// How long a process that leaves waits for its neighbours to show that they have heard.
const LINGER: Duration = Duration::from_secs(1);

/// A departure for each process, and the notes of a few elections.
fn room_for_facts(processes: usize) -> usize {
    8 * processes + 1024
}

pub(super) struct Driver {
    node: Arc<Node>,
    poll: mio::Poll,
    commands: Receiver<Command>,
    opened: Sender<Opened>,
    switchboard: Switchboard,
    overlay: Overlay,
    facts: Recent<Topic, Fact>,
    surveys: Surveys,
    elections: Elections,
    beat: Duration,
    last_beat: Duration,
    /// Goodbyes that came before the link that carries their sender's last words. They wait for it.
    overtaking: Vec<(ProcessId, Departure)>,
    when_watched: Vec<Sender<()>>,
    /// Set once this process is on its way out: when to stop waiting for the neighbours.
    linger_until: Option<Duration>,
    exit_code: Option<i32>,
}

impl Driver {
    pub(super) fn new(
        Starter { setup, poll, commands, opened }: Starter,
        node: Arc<Node>,
    ) -> io::Result<Self> {
        Ok(Self {
            overlay: Overlay::new(setup.members.clone(), node.me.world_rank),
            facts: Recent::new(room_for_facts(setup.members.len())),
            surveys: Surveys::new(node.me.id),
            elections: Elections::default(),
            beat: setup.beat,
            switchboard: Switchboard::new(
                node.me.id,
                setup,
                node.options.peer_timeout,
                poll.registry().try_clone()?,
            )?,
            node,
            poll,
            commands,
            opened,
            last_beat: Duration::ZERO,
            overtaking: Vec::new(),
            when_watched: Vec::new(),
            linger_until: None,
            exit_code: None,
        })
    }

    pub(super) fn run(mut self) {
        let mut events = mio::Events::with_capacity(256);
        let (mut last_run, mut next_tick) = (Instant::now(), Duration::ZERO);
        while self
            .linger_until
            .is_none_or(|end| self.now() < end && self.overlay.live().next().is_some())
        {
            match self.poll.poll(&mut events, Some(next_tick.saturating_sub(self.now()))) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return self
                        .node
                        .condemn(ErrorKind::system("wait for the control connections", error));
                }
                _ => {}
            }
            let now = Instant::now();
            self.node.clock.advance(now - std::mem::replace(&mut last_run, now));
            self.switchboard.now = self.now();

            while let Ok(command) = self.commands.try_recv() {
                self.obey(command);
            }
            for event in &events {
                match event.token() {
                    token if self.overlay.neighbours.contains_key(&token) => self.listen(token),
                    token => self.switchboard.on_ready(token),
                }
                self.settle_connections();
            }
            if self.now() >= next_tick {
                next_tick = self.now() + TICK;
                self.tick();
            }
            self.settle_connections();
            for (process, how) in std::mem::take(&mut self.overtaking) {
                self.on_departure(process, &how);
            }
            self.advance_elections();
            self.mend();
            self.report();
            self.overlay.flush();
        }
        if let Some(code) = self.exit_code {
            sys::exit_at_once(code);
        }
    }

    fn now(&self) -> Duration {
        self.node.clock.now()
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Vanish => self.stop_at_once(),
            _ if self.linger_until.is_some() => {}
            Command::OpenLink(peer) => self.open_link(peer),
            Command::Share { context, memory, with } => {
                let memory = Arc::new(memory);
                for peer in with
                    .iter()
                    .filter_map(|id| self.switchboard.members.get(id).cloned())
                    .collect::<Vec<_>>()
                {
                    self.switchboard.dial(
                        &peer,
                        Purpose::Segment(context),
                        Some(Arc::clone(&memory)),
                    );
                }
            }
            Command::WhenWatched(signal) => self.when_watched.push(signal),
            Command::Announce(fact) => self.learn(fact, None),
            Command::Review(context) => self.review(context),
            Command::Shrink(candidacy) => {
                let context = candidacy.ballot.old;
                self.elections.enter(candidacy);
                self.review(context);
            }
            Command::Admit { ring, own_place, guests, beat } => {
                self.beat = self.beat.min(beat);
                self.admit(Ring { members: ring, own_place, guests });
            }
            Command::Survey(result) => self.begin_survey(Asker::Call(result)),
            Command::Leave(how) => {
                self.overlay.flood(&Signal::Fact(Fact::Departed(self.node.me.id, how)), None);
                self.linger();
            }
        }
    }

    fn linger(&mut self) {
        self.switchboard.close();
        self.linger_until.get_or_insert(self.now() + LINGER);
    }

    fn stop_at_once(&mut self) {
        self.linger();
        self.overlay.neighbours.clear();
    }

    fn tick(&mut self) {
        if self.linger_until.is_some() {
            return;
        }
        let (now, timeout) = (self.now(), self.node.options.peer_timeout);
        let silent = self.overlay.live().filter(|neighbour| now - neighbour.last_heard > timeout);
        for peer in silent.map(|neighbour| neighbour.peer.id).collect::<Vec<_>>() {
            self.learn(Fact::Departed(peer, Departure::Silent(timeout)), None);
        }
        if now - self.last_beat + TICK > self.beat {
            self.last_beat = now;
            self.overlay.flood(&Signal::Beat, None);
        }
        self.switchboard.on_tick();
        self.drain_departed();
        self.retire_guests();
    }

    /// Calls the neighbours that are missing.
    fn mend(&mut self) {
        if self.linger_until.is_none() {
            self.overlay
                .wanted()
                .for_each(|peer| self.switchboard.dial(peer, Purpose::Control, None));
            self.settle_connections();
        }
    }

    fn admit(&mut self, ring: Ring) {
        let guests = &ring.members[ring.guests.clone()];
        self.switchboard.members.extend(guests.iter().map(|guest| (guest.id, Arc::clone(guest))));
        self.facts.make_room(room_for_facts(self.switchboard.members.len()));
        self.overlay.add(ring);
    }

    /// Frees what spawned children, or parents, have left behind.
    fn retire_guests(&mut self) {
        let groups = if self.overlay.has_guests() { self.node.groups() } else { return };
        let Some(mut links) = self.node.links_if_free() else { return };
        for guest in self.overlay.retire(|guest| groups.iter().any(|group| group.contains(guest))) {
            self.switchboard.remove(guest);
            links.remove(guest);
        }
    }

    fn drain_departed(&self) {
        if let Some(mut links) = self.node.links_if_free()
            && links.drain_departed()
        {
            drop(links);
            self.node.sleep.wake_all();
        }
    }

    /// Gives the results that callers wait for.
    fn report(&mut self) {
        if !self.when_watched.is_empty() && self.overlay.is_complete() {
            self.when_watched.clear();
            self.node.sleep.wake_all();
        }
        let members = &self.switchboard.members;
        let live = || members.values().filter(|member| !member.has_departed()).count();
        for survey in self.surveys.take_finished(self.node.clock.now(), live) {
            match survey.asker {
                Asker::Call(result) => drop(result.send(survey.answers)),
                Asker::Tool(mut connection) => {
                    let mut members: Vec<_> = members.values().map(|member| &**member).collect();
                    members.retain(|member| member.world == self.node.me.world);
                    members.sort_unstable_by_key(|member| member.world_rank);
                    let recent = crate::group::describe_recent_calls(&self.node);
                    connection.queue(&inspect::describe(&members, &survey.answers, &recent));
                    let _ = connection.flush();
                }
            }
            self.node.sleep.wake_all();
        }
    }
}

/// Connections.
impl Driver {
    fn open_link(&mut self, peer: ProcessId) {
        let Some(peer) = self.switchboard.members.get(&peer).cloned() else { return };
        if !peer.shares_memory_with(&self.node.me) {
            return self.switchboard.dial(&peer, Purpose::Socket, None);
        }
        if self.switchboard.lacks(&peer, Purpose::Pipe) {
            match Pipe::allocate(
                self.switchboard.members.values().filter(|other| other.host == peer.host).count(),
            ) {
                Ok(memory) => self.switchboard.dial(&peer, Purpose::Pipe, Some(Arc::new(memory))),
                Err(error) => self.break_down("allocate shared memory", error),
            }
        }
    }

    fn settle_connections(&mut self) {
        for event in std::mem::take(&mut self.switchboard.events) {
            match event {
                Event::Connected { peer, purpose, connection, memory } => {
                    if let Err(error) = self.put_to_use(peer, purpose, connection, memory) {
                        self.break_down("set up a link", error);
                    }
                    self.node.sleep.wake_all();
                }
                Event::Inspect(connection) => self.begin_survey(Asker::Tool(connection)),
                Event::Lost(peer, how) => self.learn(Fact::Departed(peer, how), None),
                Event::Fenced => self.fence(),
                Event::Broken(action, error) => self.break_down(action, error),
            }
        }
    }

    fn put_to_use(
        &mut self,
        peer: Arc<Member>,
        purpose: Purpose,
        mut connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    ) -> io::Result<()> {
        // The kernel drops a descriptor in transit when its receiver has no room for another.
        let memory = memory.ok_or(io::Error::from_raw_os_error(libc::EMFILE));
        let wire = match purpose {
            Purpose::Control => {
                // It may have missed these while the ring was broken.
                self.facts.values().for_each(|fact| connection.queue(&Signal::Fact(fact.clone())));
                connection.queue(&Signal::Beat);
                let token = connection.token;
                let neighbour =
                    Neighbour { peer, connection, last_heard: self.now(), has_spoken: false };
                self.overlay.neighbours.insert(token, neighbour);
                self.listen(token);
                return Ok(());
            }
            Purpose::Segment(context) => {
                if !lock(&self.node.closed).contains(&context) {
                    lock(&self.node.segments).insert(context, memory?);
                }
                return Ok(());
            }
            Purpose::Socket if rdma::uses_rdma(&self.node.me, &peer) => {
                let socket = connection.release(&self.switchboard.registry)?.into();
                return rdma::pair(Arc::clone(&self.node), peer, socket, self.opened.clone());
            }
            Purpose::Socket => {
                Wire::Tcp(Tcp::new(connection.release(&self.switchboard.registry)?.into()))
            }
            Purpose::Pipe => {
                let doorbell = self.node.doorbell.clone().ok_or(io::ErrorKind::NotFound)?;
                let is_first = self.node.me.id < peer.id;
                Wire::Pipe(Pipe::open(
                    &*memory?,
                    is_first,
                    doorbell,
                    sys::local_address(&peer.bell_name())?,
                )?)
            }
        };
        let _ = self.opened.send((peer, wire));
        Ok(())
    }

    fn listen(&mut self, token: Token) {
        let now = self.now();
        while let Some(neighbour) = self.overlay.neighbours.get_mut(&token) {
            match neighbour.connection.receive(MAX_SIGNAL) {
                Ok(None) => return,
                // One that was given up for lost has no say any more.
                Ok(Some(_)) if neighbour.peer.has_departed() => {}
                Ok(Some(signal)) => {
                    (neighbour.last_heard, neighbour.has_spoken) = (now, true);
                    self.hear(signal, token);
                }
                Err(error) => {
                    // Only the peer's own host can confirm its death.
                    let how = match error.raw_os_error() {
                        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH) => {
                            Departure::Unreachable(error.to_string())
                        }
                        _ => Departure::Died,
                    };
                    let (peer, has_spoken) = (neighbour.peer.id, neighbour.has_spoken);
                    self.overlay.neighbours.remove(&token);
                    self.switchboard.forget(peer, Purpose::Control);
                    if has_spoken {
                        self.learn(Fact::Departed(peer, how), None);
                    }
                }
            }
        }
    }
}

/// Facts and surveys.
impl Driver {
    fn hear(&mut self, signal: Signal, from: Token) {
        match signal {
            Signal::Beat => {}
            Signal::Fact(fact) => self.learn(fact, Some(from)),
            Signal::Question { survey } => self.on_question(survey, Some(from)),
            Signal::Answer { survey, from, positions } => self.pass_answer(survey, from, positions),
        }
    }

    fn review(&mut self, context: ContextId) {
        self.node.group(context).iter().for_each(|group| group.check_members());
        let facts: Vec<_> =
            self.facts.values().filter(|fact| fact.is_about(context)).cloned().collect();
        facts.into_iter().for_each(|fact| self.act_on(fact));
    }

    fn advance_elections(&mut self) {
        while self.linger_until.is_none() {
            let facts = self.elections.advance(&self.node);
            if facts.is_empty() {
                return;
            }
            facts.into_iter().for_each(|fact| self.learn(fact, None));
        }
    }

    /// Passes a new fact on before acting on it, so that it travels ahead of its consequences.
    fn learn(&mut self, fact: Fact, from: Option<Token>) {
        if self.linger_until.is_some() {
            // Only one thing still matters: a neighbour that is leaving too waits for us to hang up.
            if let Fact::Departed(process, _) = fact {
                self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
            }
        } else if self.facts.insert(fact.topic(), fact.clone()) {
            tracing::debug!(rank = self.node.me.world_rank, ?fact);
            self.overlay.flood(&Signal::Fact(fact.clone()), from);
            self.act_on(fact);
        }
    }

    fn act_on(&mut self, fact: Fact) {
        match fact {
            Fact::Departed(process, _) if process == self.node.me.id => self.fence(),
            Fact::Departed(process, how) => self.on_departure(process, &how),
            Fact::Failed(context, cause) => {
                drop(self.node.group(context).map(|group| group.on_failure(&cause)))
            }
            Fact::Waiting(context, report) => {
                let closed = || {
                    lock(&self.node.closed)
                        .get(&context)
                        .copied()
                        .filter(|(_, made)| *made < report.seq)
                };
                let cause = match self.node.group(context) {
                    Some(group) => group.contradict(&report),
                    None => closed().map(|(rank, _)| Cause::Departed(rank, Departure::Left)),
                };
                cause.into_iter().for_each(|cause| self.learn(Fact::Failed(context, cause), None));
            }
            Fact::Vote(ballot, note) => {
                let decision = Fact::Vote(ballot, Note::Decide { left_out: Vec::new() }).topic();
                let answer = self.elections.hear(&self.node, ballot, note);
                if let Some(answer) = answer.filter(|_| !self.facts.contains(&decision)) {
                    self.learn(answer, None);
                }
            }
            Fact::Aborted(.., worlds) if !worlds.contains(&self.node.me.world) => {}
            Fact::Aborted(process, code, _) => {
                // All ranks exit alike, so only this tells a supervisor which one was the cause.
                self.switchboard.members.get(&process).inspect(|culprit| self.node.blame(culprit));
                self.exit_code = Some(code);
                self.overlay
                    .flood(&Signal::Fact(Fact::Departed(self.node.me.id, Departure::Left)), None);
                self.linger();
            }
        }
    }

    fn on_departure(&mut self, process: ProcessId, how: &Departure) {
        let Some(member) = self.switchboard.members.get(&process) else { return };
        // One that may come back keeps its connection, on which it will read that it is out.
        if !how.is_unconfirmed() {
            self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
        }
        if how.is_fatal() {
            self.node.groups().iter().for_each(|group| group.on_fatal_departure(process, how));
        } else if self.switchboard.awaits_verdict(process) {
            return self.overtaking.push((process, how.clone()));
        }
        let _ = member.departure.set(how.clone());
        self.drain_departed();
        self.node.sleep.wake_all();
    }

    fn fence(&mut self) {
        self.node.condemn(ErrorKind::Fenced);
        self.stop_at_once();
    }

    /// This process cannot do its part, so none of its communicators can go on.
    fn break_down(&mut self, action: &'static str, error: io::Error) {
        let kind = ErrorKind::system(action, error);
        for group in self.node.groups() {
            group.fail_here(kind.clone());
            self.learn(
                Fact::Failed(
                    group.roster.context(),
                    Cause::Failed(group.roster.rank, kind.to_string()),
                ),
                None,
            );
        }
        self.node.condemn(kind);
    }

    fn begin_survey(&mut self, asker: Asker) {
        let survey = self.surveys.begin(asker, self.now());
        self.on_question(survey, None);
    }

    fn on_question(&mut self, survey: u64, from: Option<Token>) {
        if self.surveys.on_question(survey, from) {
            self.overlay.flood(&Signal::Question { survey }, from);
            let positions = self.node.groups().iter().map(|group| group.position()).collect();
            self.pass_answer(survey, self.node.me.id, positions);
        }
    }

    fn pass_answer(&mut self, survey: u64, from: ProcessId, positions: Vec<Position>) {
        match self.surveys.route(survey) {
            Some(towards) => {
                self.overlay.send(towards, &Signal::Answer { survey, from, positions })
            }
            None if self.switchboard.members.contains_key(&from) => {
                self.surveys.on_answer(survey, from, positions)
            }
            None => {}
        }
    }
}
