//! The few neighbours that a process beats to, listens to, and floods through.
//!
//! Each process calls the next live one at distances 1, 4, 16, ... around the world's ring, so news
//! crosses N processes in O(log N) hops, and the ring mends itself as they leave. Each spawn adds a
//! ring of the parents and their children.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::{CommStatus, Event};
use crate::types::{Member, ProcessId};

/// The longest message, far above a position in thousands of communicators.
pub(super) const MAX_SIGNAL: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlMessage {
    Beat,
    Event(Event),
    Question { survey: u64 },
    Answer { survey: u64, from: ProcessId, positions: Vec<CommStatus> },
}

pub(super) struct Neighbour {
    pub peer: Arc<Member>,
    pub connection: Connection,
    pub last_heard: Duration,
    /// Until it has spoken it may not know of this connection, and so may leave without a goodbye on it.
    pub has_spoken: bool,
}

pub(super) struct Overlay {
    pub neighbours: HashMap<Token, Neighbour>,
    rings: Vec<Ring>,
}

pub(super) struct Ring {
    pub members: Vec<Arc<Member>>,
    pub own_place: usize,
    /// The members that no earlier ring has.
    pub guests: Range<usize>,
}

impl Ring {
    fn wanted(&self) -> impl Iterator<Item = &Arc<Member>> {
        let size = self.members.len();
        let from = move |distance| {
            (distance..size).map(move |step| &self.members[(self.own_place + step) % size])
        };
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 4))
            .take_while(move |&d| d < size);
        distances.flat_map(move |distance| {
            // Each silent one took a timeout to find, so a run of them is searched ever faster.
            let skipped = from(distance).map_while(|peer| peer.exit_reason.get());
            let silent = skipped.filter(|how| distance == 1 && how.is_unconfirmed()).count();
            from(distance).filter(|peer| !peer.has_exited()).take(1 + 3 * silent)
        })
    }
}

impl Overlay {
    pub(super) fn new(world: Vec<Arc<Member>>, own_place: usize) -> Self {
        let world = Ring { guests: 0..world.len(), members: world, own_place };
        Self { neighbours: HashMap::new(), rings: vec![world] }
    }

    pub(super) fn add(&mut self, ring: Ring) {
        self.rings.push(ring);
    }

    /// Drops the rings whose guests have all ended and are not `needed`. Returns those guests.
    pub(super) fn retire(&mut self, is_needed: impl Fn(ProcessId) -> bool) -> Vec<ProcessId> {
        let is_over = |guest: &Arc<Member>| {
            guest.exit_reason.get().is_some_and(|how| !how.is_unconfirmed()) && !is_needed(guest.id)
        };
        let retired = self
            .rings
            .extract_if(1.., |ring| ring.members[ring.guests.clone()].iter().all(is_over));
        retired
            .flat_map(|mut ring| {
                ring.members.drain(ring.guests).map(|guest| guest.id).collect::<Vec<_>>()
            })
            .collect()
    }

    /// The processes that this one should be connected to now.
    pub(super) fn wanted(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.rings.iter().flat_map(Ring::wanted)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.wanted()
            .all(|wanted| self.neighbours.values().any(|neighbour| neighbour.peer.id == wanted.id))
    }

    /// Those still believed to be alive.
    pub(super) fn live(&self) -> impl Iterator<Item = &Neighbour> {
        self.neighbours.values().filter(|neighbour| !neighbour.peer.has_exited())
    }

    pub(super) fn send(&mut self, to: Token, signal: &ControlMessage) {
        if let Some(neighbour) = self.neighbours.get_mut(&to) {
            neighbour.connection.queue(signal);
        }
    }

    pub(super) fn flood(&mut self, signal: &ControlMessage, except: Option<Token>) {
        for (_, neighbour) in
            self.neighbours.iter_mut().filter(|(token, _)| Some(**token) != except)
        {
            if !neighbour.peer.has_exited() {
                neighbour.connection.queue(signal);
            }
        }
    }

    pub(super) fn flush(&mut self) {
        for neighbour in self.neighbours.values_mut() {
            // Only reading decides that a connection is over, since a goodbye may still be waiting on it.
            let _ = neighbour.connection.flush();
        }
    }
}
