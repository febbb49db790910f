//! The overlay: the few neighbours with which a process exchanges heartbeats and gossip.
//!
//! The processes of a world form a ring in rank order. Each dials the next live one at distances 1,
//! 4, 16, ..., so an event reaches N processes in O(log N) hops, and the gap that an exit leaves is
//! closed by dialling the next. Each spawn adds a ring of the parents and their children. The other
//! side of that ring, children or parents, are this process's *spawned peers*.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use serde::{Deserialize, Serialize};

use super::Event;
use super::connection::Connection;
use super::status::StatusMessage;
use crate::types::{Member, ProcessId};

/// The longest control message, far above the statuses of thousands of communicators.
pub(super) const MAX_MESSAGE: usize = 4 << 20;

/// What neighbours send to each other.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlMessage {
    Heartbeat,
    Event(Event),
    Status(StatusMessage),
}

pub(super) struct Neighbour {
    pub peer: Arc<Member>,
    pub connection: Connection,
    pub last_received: Duration,
    /// Whether it has sent any message on this connection. Until then it may not know that the
    /// connection was accepted, and may leave gracefully without saying so on it. So only
    /// afterwards does the end of the connection show that it has failed.
    pub has_sent: bool,
}

pub(super) struct Overlay {
    pub neighbours: HashMap<Token, Neighbour>,
    rings: Vec<Ring>,
}

pub(super) struct Ring {
    pub members: Vec<Arc<Member>>,
    pub own_index: usize,
    /// The members that this ring adds: all those of the world's ring, and otherwise the spawned
    /// peers.
    pub new: Range<usize>,
}

impl Ring {
    fn wanted(&self) -> impl Iterator<Item = &Arc<Member>> {
        let size = self.members.len();
        let from = move |distance| {
            (distance..size).map(move |step| &self.members[(self.own_index + step) % size])
        };
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 4));
        distances.take_while(move |&distance| distance < size).flat_map(move |distance| {
            // Finding that a peer is silent takes a whole timeout. So the more silent peers follow
            // this process, the more of the next ones it dials at once.
            let skipped = from(distance).map_while(|peer| peer.exit_reason.get());
            let silent = skipped.filter(|reason| distance == 1 && reason.is_unconfirmed()).count();
            from(distance).filter(|peer| !peer.has_exited()).take(1 + 3 * silent)
        })
    }
}

impl Overlay {
    pub(super) fn new(world: Vec<Arc<Member>>, own_index: usize) -> Self {
        let world = Ring { new: 0..world.len(), members: world, own_index };
        Self { neighbours: HashMap::new(), rings: vec![world] }
    }

    pub(super) fn add(&mut self, ring: Ring) {
        self.rings.push(ring);
    }

    /// Drops each spawn's ring whose spawned peers are all confirmed to have exited, and are not
    /// needed. Returns those peers.
    pub(super) fn retire(&mut self, is_needed: impl Fn(ProcessId) -> bool) -> Vec<ProcessId> {
        let is_gone = |peer: &Arc<Member>| {
            peer.exit_reason.get().is_some_and(|reason| !reason.is_unconfirmed())
                && !is_needed(peer.id)
        };
        let is_retired = |ring: &mut Ring| ring.members[ring.new.clone()].iter().all(is_gone);
        let mut retired = Vec::new();
        for ring in self.rings.extract_if(1.., is_retired) {
            retired.extend(ring.members[ring.new].iter().map(|peer| peer.id));
        }
        retired
    }

    /// The processes that this one should be connected to now.
    pub(super) fn wanted(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.rings.iter().flat_map(Ring::wanted)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.wanted().all(|peer| self.neighbours.values().any(|it| it.peer.id == peer.id))
    }

    /// The neighbours that are still believed to be alive.
    pub(super) fn live(&self) -> impl Iterator<Item = &Neighbour> {
        self.neighbours.values().filter(|neighbour| !neighbour.peer.has_exited())
    }

    pub(super) fn send(&mut self, to: Token, message: &ControlMessage) {
        if let Some(neighbour) = self.neighbours.get_mut(&to) {
            neighbour.connection.queue(message);
        }
    }

    pub(super) fn broadcast(&mut self, message: &ControlMessage, except: Option<Token>) {
        for (token, neighbour) in &mut self.neighbours {
            if Some(*token) != except && !neighbour.peer.has_exited() {
                neighbour.connection.queue(message);
            }
        }
    }

    pub(super) fn flush(&mut self) {
        for neighbour in self.neighbours.values_mut() {
            // A write error is ignored, because the peer's `Exited` event may still be waiting to
            // be read. Only reading decides that a connection has ended.
            let _ = neighbour.connection.flush();
        }
    }
}
