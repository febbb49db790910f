//! The overlay: the neighbours with which a process exchanges heartbeats and gossip.
//!
//! A heartbeat is a *ping* and its *pong*, so silence in either direction shows at both ends. A neighbour
//! stays one while its connection is dialled again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use serde::{Deserialize, Serialize};

use super::Event;
use super::connection::{Connection, encode};
use super::status::StatusMessage;
use super::timing::Time;
use crate::types::{Member, ProcessId};

/// The longest control message, far above the statuses of thousands of communicators.
pub(super) const MAX_MESSAGE: usize = 4 << 20;
/// More than a jumbo frame holds.
const PADDING: usize = 10_000;

/// What neighbours send to each other.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlMessage {
    /// It was `sent` at that real time of its sender. If it `is_padded`, padding precedes it and its pong.
    Ping {
        sent: Duration,
        is_padded: bool,
    },
    /// It follows all that its sender had to send before it read the ping.
    Pong {
        sent: Duration,
    },
    /// A process that is in trouble pads its heartbeats. A host whose large packets are dropped then falls
    /// silent to everyone and is the one left out, rather than each peer in turn that it sends data to.
    Padding(String),
    /// The sender has given the receiver up. Unlike an event, this is said again on every new connection.
    GivenUp,
    Event(Event),
    Status(StatusMessage),
}

impl ControlMessage {
    pub(super) fn padding() -> Self {
        Self::Padding(" ".repeat(PADDING))
    }
}

pub(super) struct Neighbour {
    pub peer: Arc<Member>,
    pub connection: Option<Connection>,
    /// When that was made, and when the last pong came, on the process's clock.
    pub connected: Duration,
    pub heard: Duration,
    /// When the last ping that it has answered was sent, in real time. Like `heard`, it begins as the
    /// moment at which the peer became a neighbour.
    pub acked: Duration,
    /// Whether it has ever answered a ping.
    pub has_answered: bool,
}

#[derive(Default)]
pub(super) struct Overlay {
    pub neighbours: BTreeMap<ProcessId, Neighbour>,
    last_stamp: Duration,
}

impl Overlay {
    pub(super) fn add(&mut self, peer: &Arc<Member>, time: Time) -> &mut Neighbour {
        self.neighbours.entry(peer.id).or_insert_with(|| Neighbour {
            peer: Arc::clone(peer),
            connection: None,
            connected: time.now,
            heard: time.now,
            acked: time.real,
            has_answered: false,
        })
    }

    pub(super) fn find(&self, token: Token) -> Option<ProcessId> {
        let has_token =
            |it: &&Neighbour| it.connection.as_ref().is_some_and(|it| it.token == token);
        self.neighbours.values().find(has_token).map(|neighbour| neighbour.peer.id)
    }

    /// The real time, but later than any stamp before, so that a pong shows what its ping came after.
    pub(super) fn stamp(&mut self, time: Time) -> Duration {
        self.last_stamp = time.real.max(self.last_stamp + Duration::from_nanos(1));
        self.last_stamp
    }

    pub(super) fn send(&mut self, to: Token, message: &ControlMessage) {
        self.connections().filter(|it| it.token == to).for_each(|it| it.queue(message));
    }

    pub(super) fn broadcast(
        &mut self,
        message: &ControlMessage,
        is_wanted: impl Fn(ProcessId) -> bool,
    ) {
        let message = encode(message);
        for (_, neighbour) in self.neighbours.iter_mut().filter(|(peer, _)| is_wanted(**peer)) {
            neighbour.connection.iter_mut().for_each(|it| it.queue_encoded(&message));
        }
    }

    pub(super) fn flush(&mut self) {
        for connection in self.connections() {
            // A write error is ignored, because the peer's `Exited` event may still be waiting to
            // be read. Only reading decides that a connection has ended.
            let _ = connection.flush();
        }
    }

    fn connections(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.neighbours.values_mut().filter_map(|it| it.connection.as_mut())
    }
}
