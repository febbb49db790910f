//! The driver's handling of connections: whom it dials, what becomes of each new connection, and
//! how it reads from its neighbours.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mio::Token;

use super::Driver;
use crate::control::Event;
use crate::control::connection::Connection;
use crate::control::connection_manager::ConnectionEvent;
use crate::control::handshake::Purpose;
use crate::control::overlay::{ControlMessage, MAX_MESSAGE, Neighbour, Ring};
use crate::control::status::Requester;
use crate::transport::Connected;
use crate::types::{ExitReason, Member, ProcessId};
use crate::util::lock;

impl Driver {
    pub(super) fn open_link(&mut self, peer: ProcessId) {
        let Some(peer) = self.connections.members.get(&peer).cloned() else { return };
        if self.connections.needs_dial(&peer, Purpose::Link) {
            let on_host =
                self.connections.members.values().filter(|it| it.host == peer.host).count();
            match self.local.connector_for(&peer).allocate(on_host) {
                Ok(memory) => self.connections.dial(&peer, Purpose::Link, memory.map(Arc::new)),
                Err(error) => self.break_down("allocate shared memory", error),
            }
        }
    }

    pub(super) fn handle_connection_events(&mut self) {
        for event in std::mem::take(&mut self.connections.events) {
            match event {
                ConnectionEvent::Connected { peer, purpose, connection, memory } => {
                    if let Err(error) = self.on_connected(peer, purpose, connection, memory) {
                        self.break_down("set up a link", error);
                    }
                    self.local.progress.wake_all();
                }
                ConnectionEvent::JobStatus(tool) => {
                    let requester = Requester::Tool(tool.token);
                    self.tools.push(tool);
                    self.with_status(|status, context| status.on_request(requester, context));
                }
                ConnectionEvent::Lost(id, reason) => self.gossip(Event::Exited(id, reason), None),
                ConnectionEvent::Fenced => self.fence(),
                ConnectionEvent::Failed(action, error) => self.break_down(action, error),
            }
        }
    }

    fn on_connected(
        &mut self,
        peer: Arc<Member>,
        purpose: Purpose,
        mut connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    ) -> io::Result<()> {
        // If memory was expected and none came, this process had no descriptor free for it: the
        // kernel then drops the descriptor in transit.
        let memory = memory.ok_or(io::Error::from_raw_os_error(libc::EMFILE));
        match purpose {
            Purpose::Control => {
                for event in self.log.replay_for(peer.id) {
                    connection.queue(&ControlMessage::Event(event.clone()));
                }
                connection.queue(&ControlMessage::Heartbeat);
                let (token, last_received) = (connection.token, self.now());
                let neighbour = Neighbour { peer, connection, last_received, has_sent: false };
                self.overlay.neighbours.insert(token, neighbour);
                self.read_neighbour(token);
            }
            Purpose::Segment(context) if lock(&self.control.closed).contains(&context) => {}
            Purpose::Segment(context) => drop(lock(&self.control.segments).insert(context, memory)),
            Purpose::Link => {
                let rank = self.local.me.world_rank;
                tracing::debug!(rank, peer = peer.world_rank, "opened a link");
                let socket = connection.release(&self.connections.registry)?.into();
                let connector = self.local.connector_for(&peer);
                connector.open(&self.local, Connected { peer, socket, memory })?;
            }
        }
        Ok(())
    }

    pub(super) fn read_neighbour(&mut self, token: Token) {
        let now = self.now();
        while let Some(neighbour) = self.overlay.neighbours.get_mut(&token) {
            match neighbour.connection.receive(MAX_MESSAGE) {
                Ok(None) => return,
                // A peer that has been declared lost is fenced, so its messages are ignored.
                Ok(Some(_)) if neighbour.peer.has_exited() => {}
                Ok(Some(message)) => {
                    (neighbour.last_received, neighbour.has_sent) = (now, true);
                    self.on_message(message, token);
                }
                Err(error) => {
                    // A close or a reset comes from the peer's own host, and confirms its death. A
                    // timeout or a routing error says nothing about the process.
                    let reason = match error.raw_os_error() {
                        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH) => {
                            ExitReason::Unreachable(error.to_string())
                        }
                        _ => ExitReason::Died,
                    };
                    let (peer, has_sent) = (neighbour.peer.id, neighbour.has_sent);
                    self.overlay.neighbours.remove(&token);
                    self.connections.on_closed(peer, Purpose::Control);
                    if has_sent {
                        self.gossip(Event::Exited(peer, reason), None);
                    }
                }
            }
        }
    }

    /// Dials the neighbours that are missing.
    pub(super) fn repair_overlay(&mut self) {
        if self.linger_until.is_none() {
            for peer in self.overlay.wanted() {
                self.connections.dial(peer, Purpose::Control, None);
            }
            self.handle_connection_events();
        }
    }

    /// Adds the ring of a spawn to the overlay, and its spawned peers to the known members.
    pub(super) fn add_ring(&mut self, ring: Ring) {
        let new = &ring.members[ring.new.clone()];
        self.connections.members.extend(new.iter().map(|peer| (peer.id, Arc::clone(peer))));
        self.log.reserve(self.connections.members.len());
        new.iter().for_each(|peer| self.log.add_peer(peer.id));
        // Another process may have added these peers sooner, and gossiped the exit of one already.
        // That event had no effect here, because the peer was unknown.
        let is_new = |id: &ProcessId| new.iter().any(|peer| peer.id == *id);
        let exits = self.log.select(|event| matches!(event, Event::Exited(id, _) if is_new(id)));
        exits.into_iter().for_each(|event| self.apply(event));
        self.overlay.add(ring);
    }

    /// Frees all that is kept for the spawned peers that have exited and are in no open
    /// communicator.
    pub(super) fn retire_rings(&mut self) {
        let Some(mut links) = self.links.try_lock() else { return };
        for peer in self.overlay.retire(|peer| self.runtime.has_member(peer)) {
            self.connections.remove(peer);
            self.log.remove_peer(peer);
            links.remove(peer);
        }
    }
}
