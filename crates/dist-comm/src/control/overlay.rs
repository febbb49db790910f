//! The few neighbours that a process beats to, listens to, and floods through.
//!
//! Each process calls the next live one at distances 1, 4, 16, ... around the world's ring, so news
//! crosses N processes in O(log N) hops, and the ring mends itself as they leave.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::{Fact, Position};
use crate::id::ProcessId;
use crate::process::Member;

/// The longest message, far above a position in thousands of communicators.
pub(super) const MAX_SIGNAL: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Signal {
    Beat,
    Fact(Fact),
    Question { survey: u64 },
    Answer { survey: u64, from: ProcessId, positions: Vec<Position> },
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
    ring: Vec<Arc<Member>>,
    own_place: usize,
}

impl Overlay {
    pub(super) fn new(ring: Vec<Arc<Member>>, own_place: usize) -> Self {
        Self { neighbours: HashMap::new(), ring, own_place }
    }

    /// The processes that this one should be connected to now.
    pub(super) fn wanted(&self) -> impl Iterator<Item = &Arc<Member>> {
        let size = self.ring.len();
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 4))
            .take_while(move |&d| d < size);
        distances.filter_map(move |distance| {
            (distance..size)
                .map(|step| &self.ring[(self.own_place + step) % size])
                .find(|peer| !peer.has_departed())
        })
    }

    pub(super) fn is_complete(&self) -> bool {
        self.wanted()
            .all(|wanted| self.neighbours.values().any(|neighbour| neighbour.peer.id == wanted.id))
    }

    /// Those still believed to be alive.
    pub(super) fn live(&self) -> impl Iterator<Item = &Neighbour> {
        self.neighbours.values().filter(|neighbour| !neighbour.peer.has_departed())
    }

    pub(super) fn send(&mut self, to: Token, signal: &Signal) {
        if let Some(neighbour) = self.neighbours.get_mut(&to) {
            neighbour.connection.queue(signal);
        }
    }

    pub(super) fn flood(&mut self, signal: &Signal, except: Option<Token>) {
        for (_, neighbour) in
            self.neighbours.iter_mut().filter(|(token, _)| Some(**token) != except)
        {
            if !neighbour.peer.has_departed() {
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
