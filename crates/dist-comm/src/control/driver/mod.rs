//! The control thread's loop: it turns commands, socket events and time into facts, and acts on them.

mod connections;
mod gossip;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::connection_manager::ConnectionManager;
use super::consensus::Elections;
use super::event_log::EventLog;
use super::handshake::Purpose;
use super::overlay::{ControlMessage, Overlay, Ring};
use super::status_query::{Asker, Surveys};
use super::{Command, Control, Event, Runtime, Setup};
use crate::link::Links;
use crate::progress::{TICK, activity};
use crate::sys;
use crate::transport::LocalEnd;
use crate::types::{ErrorKind, ExitReason, ProcessId};

/// How long a process that leaves waits for its neighbours to show that they have heard.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    local: Arc<LocalEnd>,
    links: Arc<Mutex<Links>>,
    runtime: Arc<dyn Runtime>,
    control: Arc<Control>,
    poll: mio::Poll,
    commands: Receiver<Command>,
    connections: ConnectionManager,
    overlay: Overlay,
    facts: EventLog,
    surveys: Surveys,
    elections: Elections,
    beat: Duration,
    last_beat: Duration,
    /// Goodbyes that came before the link that carries their sender's last words. They wait for it.
    overtaking: Vec<(ProcessId, ExitReason)>,
    when_watched: Vec<Sender<()>>,
    /// Set once this process is on its way out: when to stop waiting for the neighbours.
    linger_until: Option<Duration>,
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
            facts: EventLog::new(setup.members.len() + setup.parents.len()),
            overlay: Overlay::new(setup.members, setup.local.me.world_rank),
            surveys: Surveys::new(setup.local.me.id),
            elections: Elections::default(),
            beat: setup.parameters.heartbeat,
            local: setup.local,
            links: setup.links,
            runtime: setup.runtime,
            control,
            poll,
            commands,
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
                        .runtime
                        .fail_all(ErrorKind::system("wait for the control connections", error));
                }
                _ => {}
            }
            let now = Instant::now();
            self.local.progress.clock.advance(now - std::mem::replace(&mut last_run, now));
            self.connections.now = self.now();

            while let Ok(command) = self.commands.try_recv() {
                self.obey(command);
            }
            for event in &events {
                match event.token() {
                    token if self.overlay.neighbours.contains_key(&token) => self.listen(token),
                    token => self.connections.on_ready(token),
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
            self.repair_overlay();
            self.report();
            self.overlay.flush();
        }
        if let Some(code) = self.exit_code {
            sys::exit_immediately(code);
        }
    }

    fn now(&self) -> Duration {
        self.local.progress.clock.now()
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Kill => self.stop_at_once(),
            _ if self.linger_until.is_some() => {}
            Command::OpenLink(peer) => self.open_link(peer),
            Command::ShareSegment { context, memory, with } => {
                let memory = Arc::new(memory);
                for peer in with
                    .iter()
                    .filter_map(|id| self.connections.members.get(id).cloned())
                    .collect::<Vec<_>>()
                {
                    self.connections.dial(
                        &peer,
                        Purpose::Segment(context),
                        Some(Arc::clone(&memory)),
                    );
                }
            }
            Command::NotifyWhenConnected(signal) => self.when_watched.push(signal),
            Command::Gossip(fact) => self.learn(fact, None),
            Command::Replay(context) => self.review(context),
            Command::Shrink(candidacy) => {
                let context = candidacy.instance.old;
                self.elections.enter(candidacy);
                self.review(context);
            }
            Command::AddPeers { ring, own_index, new, heartbeat } => {
                self.beat = self.beat.min(heartbeat);
                self.admit(Ring { members: ring, own_place: own_index, guests: new });
            }
            Command::QueryStatus(result) => self.begin_survey(Asker::Call(result)),
            Command::Leave(how) => {
                self.overlay
                    .flood(&ControlMessage::Event(Event::Exited(self.local.me.id, how)), None);
                self.linger();
            }
        }
    }

    fn linger(&mut self) {
        self.connections.close();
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
        let (now, timeout) = (self.now(), self.local.options.peer_timeout);
        let silent = self.overlay.live().filter(|neighbour| now - neighbour.last_heard > timeout);
        for peer in silent.map(|neighbour| neighbour.peer.id).collect::<Vec<_>>() {
            self.learn(Event::Exited(peer, ExitReason::Silent(timeout)), None);
        }
        if now - self.last_beat + TICK > self.beat {
            self.last_beat = now;
            self.overlay.flood(&ControlMessage::Beat, None);
        }
        self.connections.on_tick();
        self.tend_links();
        self.retire_guests();
    }

    /// Serves the peers that would otherwise wait for this process's next call: those that are
    /// leaving, and those that inquire after a communicator which it has closed.
    fn tend_links(&self) {
        let Ok(mut links) = self.links.try_lock() else { return };
        let has_drained = links.drain_exited();
        links.progress_all(false);
        drop(links);
        if activity::take().needs_wakeup() || has_drained {
            self.local.progress.wake_all();
        }
    }
}
