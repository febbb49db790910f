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
use crate::sys;
use crate::transport::{Pipe, Tcp, Wire, rdma};
use crate::types::{ExitReason, Member, ProcessId};
use crate::util::lock;

impl Driver {
    pub(super) fn open_link(&mut self, peer: ProcessId) {
        let Some(peer) = self.connections.members.get(&peer).cloned() else { return };
        if !peer.shares_memory_with(&self.process.me) {
            return self.connections.dial(&peer, Purpose::Socket, None);
        }
        if self.connections.lacks(&peer, Purpose::Pipe) {
            match Pipe::allocate(
                self.connections.members.values().filter(|other| other.host == peer.host).count(),
            ) {
                Ok(memory) => self.connections.dial(&peer, Purpose::Pipe, Some(Arc::new(memory))),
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
                    self.process.sleep.wake_all();
                }
                ConnectionEvent::Inspect(connection) => self.begin_survey(Asker::Tool(connection)),
                ConnectionEvent::Lost(peer, how) => self.learn(Event::Departed(peer, how), None),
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
        let wire = match purpose {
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
                return Ok(());
            }
            Purpose::Segment(context) => {
                if !lock(&self.process.closed).contains(&context) {
                    lock(&self.process.segments).insert(context, memory?);
                }
                return Ok(());
            }
            Purpose::Socket if rdma::uses_rdma(&self.process.me, &peer) => {
                let socket = connection.release(&self.connections.registry)?.into();
                return rdma::pair(Arc::clone(&self.process), peer, socket, self.opened.clone());
            }
            Purpose::Socket => {
                Wire::Tcp(Tcp::new(connection.release(&self.connections.registry)?.into()))
            }
            Purpose::Pipe => {
                let doorbell = self.process.doorbell.clone().ok_or(io::ErrorKind::NotFound)?;
                let is_first = self.process.me.id < peer.id;
                Wire::Pipe(Pipe::open(
                    &*memory?,
                    is_first,
                    doorbell,
                    sys::local_address(&peer.doorbell_name())?,
                )?)
            }
        };
        tracing::debug!(
            rank = self.process.me.world_rank,
            peer = peer.world_rank,
            ?purpose,
            "opened a link"
        );
        let _ = self.opened.send((peer, wire));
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
                        self.learn(Event::Departed(peer, how), None);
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
            .select(|fact| matches!(fact, Event::Departed(process, _) if is_guest(process)));
        deaths.into_iter().for_each(|fact| self.act_on(fact));
        self.overlay.add(ring);
    }

    /// Frees what spawned children, or parents, have left behind.
    pub(super) fn retire_guests(&mut self) {
        let comms = if self.overlay.has_guests() { self.process.comms() } else { return };
        let Some(mut links) = self.process.links_if_free() else { return };
        for guest in
            self.overlay.retire(|guest| comms.iter().any(|comm| comm.rank_of(guest).is_some()))
        {
            self.connections.remove(guest);
            self.facts.remove_guest(guest);
            links.remove(guest);
        }
    }
}
