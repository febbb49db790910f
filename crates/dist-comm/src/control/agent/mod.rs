//! The agent: all that the control plane decides, as one state machine. It opens no socket and reads no
//! clock, so the driver and the simulator run the same code.
//!
//! | File | Job |
//! |---|---|
//! | `neighbours` | Keeps the overlay connected, and sends heartbeats |
//! | `gossip` | Forwards and applies events |
//! | `failures` | Turns silence and refusals into verdicts, and acts on them |
//! | `links` | Opens the links, and replaces those that break |

mod failures;
mod gossip;
mod links;
mod neighbours;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use mio::Token;

use super::connection::Connection;
use super::connection_manager::{ConnectionEvent, ConnectionManager, Refusal};
use super::consensus::Instances;
use super::detector::{Detector, Silences};
use super::event_log::EventLog;
use super::handshake::Purpose;
use super::network::Network;
use super::overlay::Overlay;
use super::ring::{Ring, Standing};
use super::status::{Inspect, Requester, StatusService};
use super::timing::{Time, Timing};
use super::{Command, Control, Event, Runtime, Setup};
use crate::progress::TICK;
use crate::types::{ErrorKind, ExitReason, Member, ProcessId};

/// The longest that a leaving process waits for its neighbours to acknowledge its `Exited` event.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Agent {
    me: Arc<Member>,
    runtime: Arc<dyn Runtime>,
    inspect: Arc<dyn Inspect + Send + Sync>,
    control: Arc<Control>,
    network: Rc<dyn Network>,
    timing: Timing,
    time: Time,
    next_tick: Duration,
    last_heartbeat: Duration,
    connections: ConnectionManager,
    rings: Vec<Ring>,
    overlay: Overlay,
    log: EventLog,
    detector: Detector,
    /// As of the last tick.
    silences: Silences,
    links: links::LinkStates,
    consensus: Instances,
    status: StatusService,
    /// The connections of tools that wait for their answers.
    tools: Vec<Connection>,
    /// When this process last refuted a suspicion. Its real time is a stamp of the overlay's.
    refuted_at: Option<Time>,
    /// When it last resumed after a pause that peers may have noticed.
    resumed_at: Option<Duration>,
    /// Each is judged in the next turn, by a time that was read after it. The process may have been paused
    /// since the time of its own turn was.
    refusals: Vec<Refusal>,
    /// Graceful exits that take effect only once a dial to the exited peer has ended: see `on_exit`.
    deferred_exits: Vec<(ProcessId, ExitReason)>,
    /// The senders of [`Command::NotifyWhenConnected`].
    when_connected: Vec<Sender<()>>,
    /// Set once this process is leaving: when it said so, with a stamp as its real time.
    left_at: Option<Time>,
    /// Set if the job was aborted: the process exits with this status when the agent ends.
    pub exit_code: Option<i32>,
}

impl Agent {
    pub(super) fn new(setup: Setup, control: Arc<Control>, network: Rc<dyn Network>) -> Self {
        let (me, size) = (Arc::clone(&setup.me), setup.members.len());
        Self {
            connections: ConnectionManager::new(&setup, Rc::clone(&network)),
            log: EventLog::new(size + setup.parents.len(), Arc::clone(&control.subjects)),
            rings: vec![Ring::new(setup.members, me.world_rank, 0..size)],
            status: StatusService::new(me.id),
            timing: Timing { timeout: setup.peer_timeout, heartbeat: setup.parameters.heartbeat },
            me,
            runtime: setup.runtime,
            inspect: setup.inspect,
            control,
            network,
            time: Time::default(),
            next_tick: Duration::ZERO,
            last_heartbeat: Duration::ZERO,
            overlay: Overlay::default(),
            detector: Detector::default(),
            silences: Silences::new(),
            links: links::LinkStates::default(),
            consensus: Instances::default(),
            tools: Vec::new(),
            refuted_at: None,
            resumed_at: None,
            refusals: Vec::new(),
            deferred_exits: Vec::new(),
            when_connected: Vec::new(),
            left_at: None,
            exit_code: None,
        }
    }

    /// Acts on the commands, on the streams that are `ready`, and on the time. Returns the longest that
    /// the next turn may be put off, or `None` if the agent has ended.
    pub(super) fn turn(
        &mut self,
        time: Time,
        commands: impl Iterator<Item = Command>,
        ready: impl Iterator<Item = Token>,
    ) -> Option<Duration> {
        let paused = (time.real - self.time.real).saturating_sub(time.now - self.time.now);
        if paused >= self.timing.timeout / 4 {
            self.resumed_at = Some(time.now);
        }
        (self.time, self.connections.now) = (time, time.now);
        for command in commands {
            match command {
                Command::Kill => return None,
                _ if self.left_at.is_some() => {}
                command => self.on_command(command),
            }
        }
        std::mem::take(&mut self.refusals).into_iter().for_each(|it| self.on_refused(it));
        for token in ready {
            match self.overlay.find(token) {
                Some(neighbour) => self.read_neighbour(neighbour),
                None => self.connections.on_ready(token),
            }
            self.handle_connection_events();
        }
        if time.now >= self.next_tick {
            self.next_tick = time.now + TICK;
            self.tick();
        }
        self.connections.retry();
        self.handle_connection_events();
        self.repair_overlay();
        for (process, reason) in std::mem::take(&mut self.deferred_exits) {
            self.on_exit(process, &reason);
        }
        self.advance_consensus();
        self.answer_waiters();
        self.overlay.flush();
        let next = self.connections.next_retry().unwrap_or(self.next_tick).min(self.next_tick);
        let next = if self.refusals.is_empty() { next } else { time.now };
        (!self.has_left()).then(|| next.saturating_sub(time.now))
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Links(report) => self.on_link_report(report),
            Command::ShareSegment { context, memory, with } => {
                let memory = Arc::new(memory);
                for id in with {
                    let peer = self.connections.members.get(&id).filter(|it| !it.has_exited());
                    let Some(peer) = peer.cloned() else { continue };
                    self.connections.dial(&peer, Purpose::Segment(context), Some(memory.clone()));
                }
            }
            Command::NotifyWhenConnected(sender) => self.when_connected.push(sender),
            Command::Gossip(event) => self.gossip(event, None),
            Command::Replay(context) => self.replay(context),
            Command::Shrink(request) => {
                let context = request.instance.old;
                self.consensus.start(request);
                self.replay(context);
            }
            Command::AddPeers { ring, own_index, new, heartbeat, is_on_trial } => {
                self.timing.heartbeat = self.timing.heartbeat.min(heartbeat);
                let standing = if is_on_trial { Standing::OnTrial } else { Standing::Plain };
                self.add_ring(Ring { standing, ..Ring::new(ring, own_index, new) });
            }
            Command::EndTrial { other_side, has_passed } => self.end_trial(other_side, has_passed),
            Command::Status(requester) => {
                self.with_status(|status, context| status.on_request(requester, context))
            }
            Command::Leave(reason) => self.leave(reason),
            Command::Kill => {}
        }
    }

    fn handle_connection_events(&mut self) {
        for event in std::mem::take(&mut self.connections.events) {
            match event {
                ConnectionEvent::Connected { peer, purpose, connection, memory } => match purpose {
                    Purpose::Control => self.on_neighbour_connected(&peer, connection),
                    Purpose::Link => self.on_link_connected(peer, connection, memory),
                    Purpose::Segment(context) => self.on_segment(context, memory),
                },
                ConnectionEvent::JobStatus(tool) => {
                    let requester = Requester::Tool(tool.token);
                    self.tools.push(tool);
                    self.with_status(|status, context| status.on_request(requester, context));
                }
                ConnectionEvent::Refused(refusal) => self.refusals.push(refusal),
                ConnectionEvent::Exhausted((peer, purpose), error) => {
                    if !(purpose == Purpose::Control && self.forgo_neighbour(peer)) {
                        self.break_down("open a connection", error);
                    }
                }
                ConnectionEvent::GivenUp(peer) => self.on_given_up(peer),
                ConnectionEvent::Failed(action, error) => self.break_down(action, error),
            }
        }
    }

    fn tick(&mut self) {
        self.connections.on_tick();
        self.review_links();
        self.review_silences();
        if self.time.now - self.last_heartbeat + TICK > self.timing.heartbeat {
            self.send_heartbeats();
        }
        self.retire_rings();
        self.release_closed();
    }

    /// Gossips this process's exit. The agent runs on until its neighbours have read that, so a
    /// connection that breaks meanwhile is still dialled again.
    fn leave(&mut self, reason: ExitReason) {
        if self.left_at.is_none() {
            self.left_at = Some(Time { real: self.overlay.stamp(self.time), ..self.time });
            self.connections.leave();
            self.gossip(Event::Exited(self.me.id, reason), None);
            self.send_heartbeats();
        }
    }

    fn has_left(&self) -> bool {
        self.left_at.is_some_and(|left| {
            self.time.now >= left.now + LINGER || self.watched().all(|it| it.acked > left.real)
        })
    }

    /// This process cannot do its part, so none of its communicators can go on.
    fn break_down(&mut self, action: &'static str, error: std::io::Error) {
        self.runtime.break_down(ErrorKind::system(action, error));
    }
}
