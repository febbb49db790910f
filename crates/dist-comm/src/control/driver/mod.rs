//! The control thread's loop: it turns commands, socket readiness and the passing of time into
//! events, and applies them.

mod connections;
mod gossip;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::connection_manager::ConnectionManager;
use super::consensus::Instances;
use super::event_log::EventLog;
use super::handshake::Purpose;
use super::overlay::{ControlMessage, Overlay, Ring};
use super::status::{Inspect, StatusService};
use super::{Command, Control, Event, Runtime, Setup};
use crate::link::Links;
use crate::progress::{TICK, activity};
use crate::sys;
use crate::transport::LocalEnd;
use crate::types::{ErrorKind, ExitReason, ProcessId};
use crate::util::SpinLock;

/// The longest that a leaving process waits for its neighbours to close their connections, which
/// shows that they have read its `Exited` event.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    local: Arc<LocalEnd>,
    links: Arc<SpinLock<Links>>,
    runtime: Arc<dyn Runtime>,
    control: Arc<Control>,
    poll: mio::Poll,
    commands: Receiver<Command>,
    connections: ConnectionManager,
    overlay: Overlay,
    log: EventLog,
    status: StatusService,
    inspect: Arc<dyn Inspect + Send + Sync>,
    /// The connections of tools that wait for their answers.
    tools: Vec<super::connection::Connection>,
    consensus: Instances,
    /// The time between heartbeats.
    heartbeat: Duration,
    last_heartbeat: Duration,
    /// Graceful exits that take effect only once a dial to the exited peer has ended: see
    /// `on_exit`.
    deferred_exits: Vec<(ProcessId, ExitReason)>,
    /// The senders of [`Command::NotifyWhenConnected`].
    when_connected: Vec<Sender<()>>,
    /// Set once this process is leaving: when to stop waiting for the neighbours.
    linger_until: Option<Duration>,
    /// Set if the job was aborted: the process exits with this status when the loop ends.
    exit_code: Option<i32>,
}

impl Driver {
    pub(super) fn new(
        mut setup: Setup,
        control: Arc<Control>,
        poll: mio::Poll,
        commands: Receiver<Command>,
    ) -> io::Result<Self> {
        Ok(Self {
            connections: ConnectionManager::new(&mut setup, poll.registry().try_clone()?)?,
            log: EventLog::new(
                setup.members.len() + setup.parents.len(),
                Arc::clone(&control.subjects),
            ),
            overlay: Overlay::new(setup.members, setup.local.me.world_rank),
            status: StatusService::new(setup.local.me.id),
            inspect: setup.inspect,
            tools: Vec::new(),
            consensus: Instances::default(),
            heartbeat: setup.parameters.heartbeat,
            local: setup.local,
            links: setup.links,
            runtime: setup.runtime,
            control,
            poll,
            commands,
            last_heartbeat: Duration::ZERO,
            deferred_exits: Vec::new(),
            when_connected: Vec::new(),
            linger_until: None,
            exit_code: None,
        })
    }

    pub(super) fn run(mut self) {
        let mut events = mio::Events::with_capacity(256);
        let (mut last_run, mut next_tick) = (Instant::now(), Duration::ZERO);
        while !self.is_finished() {
            match self.poll.poll(&mut events, Some(next_tick.saturating_sub(self.now()))) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    let cause = ErrorKind::system("wait for the control connections", error);
                    return self.runtime.fail_all(cause);
                }
                _ => {}
            }
            let now = Instant::now();
            self.local.progress.clock.advance(now - std::mem::replace(&mut last_run, now));
            self.connections.now = self.now();

            while let Ok(command) = self.commands.try_recv() {
                self.on_command(command);
            }
            for event in &events {
                match event.token() {
                    token if self.overlay.neighbours.contains_key(&token) => {
                        self.read_neighbour(token)
                    }
                    token => self.connections.on_ready(token),
                }
                self.handle_connection_events();
            }
            if self.now() >= next_tick {
                next_tick = self.now() + TICK;
                self.tick();
            }
            self.handle_connection_events();
            for (process, reason) in std::mem::take(&mut self.deferred_exits) {
                self.on_exit(process, &reason);
            }
            self.advance_consensus();
            self.repair_overlay();
            self.answer_waiters();
            self.overlay.flush();
        }
        if let Some(code) = self.exit_code {
            sys::exit_immediately(code);
        }
    }

    fn now(&self) -> Duration {
        self.local.progress.clock.now()
    }

    fn is_finished(&self) -> bool {
        let has_no_neighbour = || self.overlay.live().next().is_none();
        self.linger_until.is_some_and(|end| self.now() >= end || has_no_neighbour())
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Kill => self.stop_now(),
            _ if self.linger_until.is_some() => {}
            Command::OpenLink(peer) => self.open_link(peer),
            Command::ShareSegment { context, memory, with } => {
                let memory = Arc::new(memory);
                for id in with {
                    let Some(peer) = self.connections.members.get(&id).cloned() else { continue };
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
            Command::AddPeers { ring, own_index, new, heartbeat } => {
                self.heartbeat = self.heartbeat.min(heartbeat);
                self.add_ring(Ring { members: ring, own_index, new });
            }
            Command::Status(requester) => {
                self.with_status(|status, context| status.on_request(requester, context))
            }
            Command::Leave(reason) => self.leave(reason),
        }
    }

    /// Gossips this process's exit, and lingers so that the neighbours can read it.
    fn leave(&mut self, reason: ExitReason) {
        let exit = Event::Exited(self.local.me.id, reason);
        self.overlay.broadcast(&ControlMessage::Event(exit), None);
        self.linger();
    }

    fn linger(&mut self) {
        self.connections.close();
        self.linger_until.get_or_insert(self.now() + LINGER);
    }

    fn stop_now(&mut self) {
        self.linger();
        self.overlay.neighbours.clear();
    }

    fn tick(&mut self) {
        if self.linger_until.is_some() {
            return;
        }
        let (now, timeout) = (self.now(), self.local.options.peer_timeout);
        let silent =
            self.overlay.live().filter(|neighbour| now - neighbour.last_received > timeout);
        for peer in silent.map(|neighbour| neighbour.peer.id).collect::<Vec<_>>() {
            self.gossip(Event::Exited(peer, ExitReason::Silent(timeout)), None);
        }
        if now - self.last_heartbeat + TICK > self.heartbeat {
            self.last_heartbeat = now;
            self.overlay.broadcast(&ControlMessage::Heartbeat, None);
        }
        self.connections.on_tick();
        self.progress_links();
        self.retire_rings();
    }

    /// Makes progress on the links, for the peers that would otherwise wait for this process's next
    /// call: those that are shutting down gracefully, and those that have sent a `CloseQuery`.
    fn progress_links(&self) {
        let Some(mut links) = self.links.try_lock() else { return };
        let has_drained = links.drain_exited();
        links.progress_all(false);
        drop(links);
        if activity::take().needs_wakeup() || has_drained {
            self.local.progress.wake_all();
        }
    }
}
