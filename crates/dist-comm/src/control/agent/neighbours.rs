//! The agent's care of the overlay: whom it dials, what it sends on a new connection, and the heartbeats.

use std::sync::Arc;

use dist_rdzv::dial::is_altered;

use super::Agent;
use crate::control::Event;
use crate::control::connection::Connection;
use crate::control::handshake::Purpose;
use crate::control::overlay::{ControlMessage, MAX_MESSAGE, Neighbour};
use crate::control::ring::{Ring, Standing};
use crate::control::timing::Time;
use crate::link::Change;
use crate::types::{Member, ProcessId};
use crate::util::IdSet;

impl Agent {
    /// The neighbours that heartbeats go to. An absent one keeps its connection and still gets gossip, so
    /// that it can read what became of it.
    pub(super) fn watched(&self) -> impl Iterator<Item = &Neighbour> {
        self.overlay.neighbours.values().filter(|it| self.detector.is_present(it.peer.id))
    }

    /// Whether this process has a sign that the network around it is failing.
    fn is_troubled(&self) -> bool {
        let is_recent = |at: Time| self.time.now - at.now < self.timing.timeout;
        !self.silences.is_empty() || self.refuted_at.is_some_and(is_recent)
    }

    pub(super) fn send_heartbeats(&mut self) {
        self.last_heartbeat = self.time.now;
        let (sent, is_padded) = (self.overlay.stamp(self.time), self.is_troubled());
        let padding = is_padded.then(ControlMessage::padding);
        for message in padding.into_iter().chain([ControlMessage::Ping { sent, is_padded }]) {
            self.overlay.broadcast(&message, |peer| self.detector.is_present(peer));
        }
    }

    pub(super) fn on_neighbour_connected(
        &mut self,
        peer: &Arc<Member>,
        mut connection: Connection,
    ) {
        let (sent, is_padded) = (self.overlay.stamp(self.time), self.is_troubled());
        if is_padded {
            connection.queue(&ControlMessage::padding());
        }
        if peer.is_given_up() {
            connection.queue(&ControlMessage::GivenUp);
        }
        for event in self.log.replay_for(peer.id).cloned().chain(self.detector.summary()) {
            connection.queue(&ControlMessage::Event(event));
        }
        connection.queue(&ControlMessage::Ping { sent, is_padded });
        let neighbour = self.overlay.add(peer, self.time);
        (neighbour.connection, neighbour.connected) = (Some(connection), self.time.now);
        self.read_neighbour(peer.id);
    }

    pub(super) fn read_neighbour(&mut self, peer: ProcessId) {
        while let Some(neighbour) = self.overlay.neighbours.get_mut(&peer)
            && let Some(connection) = &mut neighbour.connection
        {
            match connection.receive(MAX_MESSAGE) {
                Ok(None) => return,
                Ok(Some(ControlMessage::Padding(_))) => {}
                Ok(Some(ControlMessage::Ping { sent, is_padded })) => {
                    if is_padded {
                        connection.queue(&ControlMessage::padding());
                    }
                    connection.queue(&ControlMessage::Pong { sent });
                }
                Ok(Some(ControlMessage::Pong { sent })) => {
                    (neighbour.heard, neighbour.has_answered) = (self.time.now, true);
                    neighbour.acked = neighbour.acked.max(sent);
                }
                Ok(Some(ControlMessage::GivenUp)) => self.on_given_up(peer),
                Ok(Some(ControlMessage::Event(event))) => self.gossip(event, Some(peer)),
                Ok(Some(ControlMessage::Status(message))) => {
                    let token = connection.token;
                    self.with_status(|status, context| status.on_message(message, token, context))
                }
                // A broken connection says nothing about the process. The next dial will.
                Err(error) => {
                    if is_altered(&error) {
                        let peer = neighbour.peer.world_rank;
                        tracing::warn!(peer, %error, "dropped a control connection");
                    }
                    neighbour.connection = None;
                    self.connections.on_control_closed(peer);
                }
            }
        }
    }

    /// Adds the neighbours that are wanted, drops those that are gone, and dials each whose connection has
    /// broken or fallen silent.
    pub(super) fn repair_overlay(&mut self) {
        let (now, is_troubled) = (self.time.now, self.is_troubled());
        let Self { rings, detector, overlay, connections, timing, .. } = self;
        let mut wanted = Vec::new();
        for ring in rings.iter().filter(|_| self.left_at.is_none()) {
            for peer in ring.fingers(detector).chain(ring.window(detector, is_troubled)) {
                wanted.push(overlay.add(peer, self.time).peer.id);
            }
        }
        overlay.neighbours.retain(|&peer, it| {
            // One that has exited closes the connection once it has its pong, unless it is cut off.
            let is_over = detector.has_exited(peer) && now - it.heard >= timing.timeout;
            if it.connection.take_if(|it| is_over || it.has_overflowed()).is_some() {
                connections.on_control_closed(peer);
            }
            let is_watched =
                detector.is_present(peer) && (it.has_answered || wanted.contains(&peer));
            let is_quiet = now - it.heard.max(it.connected) >= timing.overdue();
            if is_watched && (it.connection.is_none() || is_quiet) {
                connections.dial(&it.peer, Purpose::Control, None);
            } else {
                connections.cancel((peer, Purpose::Control));
            }
            is_watched || it.connection.is_some()
        });
        self.handle_connection_events();
    }

    /// There was no descriptor for a connection to `peer`. Returns whether this process can do without it.
    pub(super) fn forgo_neighbour(&mut self, peer: ProcessId) -> bool {
        let mut fingers = self.rings.iter().flat_map(|ring| ring.fingers(&self.detector));
        let is_connected =
            self.overlay.neighbours.get(&peer).is_some_and(|it| it.connection.is_some());
        let is_optional = is_connected || !fingers.any(|it| it.id == peer);
        if is_optional && !is_connected {
            self.overlay.neighbours.remove(&peer);
            self.connections.cancel((peer, Purpose::Control));
        }
        is_optional
    }

    /// Whether all the neighbours that it always wants have answered.
    pub(super) fn is_connected(&self) -> bool {
        let mut fingers = self.rings.iter().flat_map(|ring| ring.fingers(&self.detector));
        fingers.all(|peer| self.overlay.neighbours.get(&peer.id).is_some_and(|it| it.has_answered))
    }

    /// Adds the ring of a spawn or a grow to the overlay, and its other side to the known members.
    pub(super) fn add_ring(&mut self, ring: Ring) {
        let new = ring.added();
        self.connections.members.extend(new.iter().map(|peer| (peer.id, Arc::clone(peer))));
        self.log.reserve(self.connections.members.len());
        new.iter().for_each(|peer| self.log.add_peer(peer.id));
        // Another process may have added these peers sooner, and gossiped the exit of one already.
        // That event had no effect here, because the peer was unknown.
        let is_new = |id: &ProcessId| new.iter().any(|peer| peer.id == *id);
        let exits = self.log.select(
            |event| matches!(event, Event::Exited(id, _) | Event::FoundGone(id, _) if is_new(id)),
        );
        exits.into_iter().for_each(|event| self.apply(event));
        self.rings.push(ring);
    }

    /// Carries out [`Command::EndTrial`](crate::control::Command::EndTrial).
    pub(super) fn end_trial(&mut self, other_side: ProcessId, has_passed: bool) {
        let is_it = |ring: &Ring| ring.added().first().is_some_and(|first| first.id == other_side);
        let Some(index) = self.rings.iter().rposition(is_it) else { return };
        if !has_passed {
            // The newcomers have yet to be sent the failure that explains this.
            self.overlay.flush();
            let ring = self.rings.remove(index);
            return self.forget(&ring);
        }
        let Some((latest, earlier)) = self.rings[..=index].split_last_mut() else { return };
        let in_latest: IdSet<_> = latest.members.iter().map(|it| it.id).collect();
        let is_covered = |peer: &Arc<Member>| peer.has_exited() || in_latest.contains(&peer.id);
        for ring in earlier.iter_mut().filter(|ring| ring.members.iter().all(is_covered)) {
            // The detector kept these for this ring alone.
            let ids = ring.members.iter().map(|peer| peer.id);
            let forgotten = ids.filter(|peer| !self.connections.members.contains_key(peer));
            forgotten.for_each(|peer| self.detector.remove(peer));
            ring.supersede();
        }
        latest.standing = Standing::Superseding;
    }

    /// Frees the peers that a ring added, once they have all exited and are in no open communicator.
    pub(super) fn retire_rings(&mut self) {
        let Self { rings, detector, runtime, .. } = self;
        let is_gone = |peer: &Arc<Member>| {
            detector.has_exited(peer.id)
                && peer.has_exited()
                && runtime.contexts_with(peer.id).is_empty()
        };
        let is_retired = |ring: &mut Ring| {
            let is_bare = ring.standing == Standing::Superseding && ring.new.is_empty();
            !is_bare && ring.added().iter().all(is_gone)
        };
        for ring in Vec::from_iter(rings.extract_if(1.., is_retired)) {
            if ring.standing == Standing::Superseding {
                let members = ring.members.clone();
                self.rings.insert(1, Ring { members, new: 0..0, ..ring });
            }
            self.forget(&ring);
        }
    }

    /// Frees all that is kept for the peers that `ring` added.
    fn forget(&mut self, ring: &Ring) {
        for peer in ring.added().iter().map(|peer| peer.id) {
            self.overlay.neighbours.remove(&peer);
            self.connections.remove(peer);
            self.log.remove_peer(peer);
            self.links.remove(peer);
            self.runtime.change_link(peer, Change::Remove);
        }
        // Another ring may still have one of them, as a parent or as an earlier member.
        let kept: IdSet<_> = self.rings.iter().flat_map(|it| &it.members).map(|it| it.id).collect();
        let forgotten = ring.members.iter().filter(|peer| !kept.contains(&peer.id));
        forgotten.for_each(|peer| self.detector.remove(peer.id));
    }
}
