//! Whom the control thread is connected to, and what becomes of each new connection.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mio::Token;

use super::Driver;
use crate::control::Event;
use crate::control::connection::Connection;
use crate::control::connection_manager::ConnectionEvent;
use crate::control::handshake::Purpose;
use crate::control::overlay::{ControlMessage, MAX_SIGNAL, Neighbour, Ring};
use crate::control::status_query::Asker;
use crate::transport::Connected;
use crate::types::{ExitReason, Member, ProcessId};
use crate::util::lock;

impl Driver {
    pub(super) fn open_link(&mut self, peer: ProcessId) {
        let Some(peer) = self.connections.members.get(&peer).cloned() else { return };
        if self.connections.lacks(&peer, Purpose::Link) {
            let on_host =
                self.connections.members.values().filter(|it| it.host == peer.host).count();
            match self.local.connector_for(&peer).allocate(on_host) {
                Ok(memory) => self.connections.dial(&peer, Purpose::Link, memory.map(Arc::new)),
                Err(error) => self.break_down("allocate shared memory", error),
            }
        }
    }

    pub(super) fn settle_connections(&mut self) {
        for event in std::mem::take(&mut self.connections.events) {
            match event {
                ConnectionEvent::Connected { peer, purpose, connection, memory } => {
                    if let Err(error) = self.put_to_use(peer, purpose, connection, memory) {
                        self.break_down("set up a link", error);
                    }
                    self.local.progress.wake_all();
                }
                ConnectionEvent::Inspect(connection) => self.begin_survey(Asker::Tool(connection)),
                ConnectionEvent::Lost(peer, how) => self.learn(Event::Exited(peer, how), None),
                ConnectionEvent::Fenced => self.fence(),
                ConnectionEvent::Failed(action, error) => self.break_down(action, error),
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
        match purpose {
            Purpose::Control => {
                self.facts
                    .news_for(peer.id)
                    .for_each(|fact| connection.queue(&ControlMessage::Event(fact.clone())));
                connection.queue(&ControlMessage::Beat);
                let token = connection.token;
                let neighbour =
                    Neighbour { peer, connection, last_heard: self.now(), has_spoken: false };
                self.overlay.neighbours.insert(token, neighbour);
                self.listen(token);
            }
            Purpose::Segment(context) if lock(&self.control.closed).contains(&context) => {}
            Purpose::Segment(context) => {
                drop(lock(&self.control.segments).insert(context, memory?))
            }
            Purpose::Link => {
                tracing::debug!(
                    rank = self.local.me.world_rank,
                    peer = peer.world_rank,
                    "opened a link"
                );
                let socket = connection.release(&self.connections.registry)?.into();
                self.local
                    .connector_for(&peer)
                    .open(&self.local, Connected { peer, socket, memory })?;
            }
        }
        Ok(())
    }

    pub(super) fn listen(&mut self, token: Token) {
        let now = self.now();
        while let Some(neighbour) = self.overlay.neighbours.get_mut(&token) {
            match neighbour.connection.receive(MAX_SIGNAL) {
                Ok(None) => return,
                // One that was given up for lost has no say any more.
                Ok(Some(_)) if neighbour.peer.has_exited() => {}
                Ok(Some(signal)) => {
                    (neighbour.last_heard, neighbour.has_spoken) = (now, true);
                    self.hear(signal, token);
                }
                Err(error) => {
                    // Only the peer's own host can confirm its death.
                    let how = match error.raw_os_error() {
                        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH) => {
                            ExitReason::Unreachable(error.to_string())
                        }
                        _ => ExitReason::Died,
                    };
                    let (peer, has_spoken) = (neighbour.peer.id, neighbour.has_spoken);
                    self.overlay.neighbours.remove(&token);
                    self.connections.forget(peer, Purpose::Control);
                    if has_spoken {
                        self.learn(Event::Exited(peer, how), None);
                    }
                }
            }
        }
    }

    /// Calls the neighbours that are missing.
    pub(super) fn repair_overlay(&mut self) {
        if self.linger_until.is_none() {
            self.overlay
                .wanted()
                .for_each(|peer| self.connections.dial(peer, Purpose::Control, None));
            self.settle_connections();
        }
    }

    pub(super) fn admit(&mut self, ring: Ring) {
        let guests = &ring.members[ring.guests.clone()];
        self.connections.members.extend(guests.iter().map(|guest| (guest.id, Arc::clone(guest))));
        self.facts.make_room(self.connections.members.len());
        guests.iter().for_each(|guest| self.facts.add_guest(guest.id));
        // A quicker parent may have told of a guest's death already.
        let is_guest = |process: &ProcessId| guests.iter().any(|guest| guest.id == *process);
        let deaths = self
            .facts
            .select(|fact| matches!(fact, Event::Exited(process, _) if is_guest(process)));
        deaths.into_iter().for_each(|fact| self.act_on(fact));
        self.overlay.add(ring);
    }

    /// Frees what spawned children, or parents, have left behind.
    pub(super) fn retire_guests(&mut self) {
        let Ok(mut links) = self.links.try_lock() else { return };
        for guest in self.overlay.retire(|guest| self.runtime.has_member(guest)) {
            self.connections.remove(guest);
            self.facts.remove_guest(guest);
            links.remove(guest);
        }
    }
}
