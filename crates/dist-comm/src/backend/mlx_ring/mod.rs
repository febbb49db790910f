//! The wire of MLX's ring backend, byte for byte, so that Rust and Python ranks share one ring.
//!
//! That wire is bare payload on TCP connections to the two neighbours: no handshake, frame, tag or
//! heartbeat. So a process on it has no links, engine or control thread, and its one communicator
//! hands every call to `calls`. Invariant: after a failure every socket is closed, since the
//! streams can never be brought back in step, and closing is all that tells the neighbours.

mod calls;
mod connect;
mod layout;
mod operators;
mod sockets;
mod transfer;

use std::collections::VecDeque;
use std::sync::Mutex;

pub(crate) use operators::stand_in;

use crate::progress::{Interest, activity};
use crate::util::lock;
use layout::Place;
use sockets::{Sockets, Streams};

/// What every error that names a rank must add.
pub(crate) const CAVEAT: &str = "mlx-ring has no heartbeat and sees only its two neighbours, so that \
                                 rank may just be busy, or may itself be held up by another";

/// This process's part of a ring.
pub(crate) struct Ring {
    place: Place,
    state: Mutex<State>,
}

struct State {
    /// Gone once the ring is closed.
    sockets: Option<Sockets>,
    /// The unfinished calls in the order in which they were made, with the streams that each needs.
    queue: VecDeque<(u64, Streams)>,
    tickets: u64,
}

/// A call's place in the queue. Bytes carry no tag, so calls that share a stream run in order.
struct Turn<'a> {
    ring: &'a Ring,
    ticket: u64,
    streams: Streams,
}

impl Ring {
    pub(crate) fn close(&self) {
        lock(&self.state).sockets = None;
    }

    /// What a sleeping thread must watch, for the calls of every thread.
    pub(crate) fn interests(&self) -> Vec<Interest> {
        lock(&self.state).sockets.iter().flat_map(Sockets::interests).collect()
    }

    fn queue(&self, streams: Streams) -> Turn<'_> {
        let mut state = lock(&self.state);
        state.tickets += 1;
        let ticket = state.tickets;
        state.queue.push_back((ticket, streams));
        Turn { ring: self, ticket, streams }
    }
}

impl Turn<'_> {
    /// Runs `work` on the sockets, unless they are closed or an earlier call still needs them.
    fn with_sockets<T>(&self, work: impl FnOnce(&mut Sockets) -> T) -> Option<T> {
        let mut state = lock(&self.ring.state);
        let is_due = self.is_due(&state);
        state.sockets.as_mut().filter(|_| is_due).map(work)
    }

    fn is_due(&self, state: &State) -> bool {
        let mut earlier = state.queue.iter().take_while(|(ticket, _)| *ticket != self.ticket);
        !earlier.any(|(_, streams)| streams.overlap(self.streams))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.with_sockets(|sockets| sockets.stop_watching(self.streams));
        lock(&self.ring.state).queue.retain(|(ticket, _)| *ticket != self.ticket);
        activity::news();
    }
}
