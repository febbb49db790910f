//! The wire protocol of MLX's ring backend, byte for byte, so that Rust and Python ranks share one ring.
//!
//! That protocol is bare payload on TCP connections to the two neighbours: no handshake, frame, tag or
//! heartbeat. So a process in a ring has no links and no control thread, and only one communicator.
//! After a failure every socket is closed, because the streams can never be brought back in step, and
//! closing them is the only way to tell the neighbours.
//!
//! A ring with a key departs from that protocol, and so has no MLX in it: see `keyed`.

mod calls;
mod connect;
mod keyed;
mod layout;
mod operators;
mod sockets;
mod transfer;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use layout::RingPosition;
pub(super) use operators::comparison;
use sockets::{Sockets, Streams};

use crate::progress::{Interest, activity};
use crate::util::lock;

pub(super) const CAVEAT: &str = "mlx-ring has no heartbeat and sees only its two neighbours, so that \
                                 rank may just be busy, or may itself be held up by another";

/// This process's part of a ring.
pub(crate) struct MlxRing {
    position: RingPosition,
    op_timeout: Option<Duration>,
    peer_timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Gone once the ring is closed.
    sockets: Option<Sockets>,
    /// The unfinished calls in the order in which they were made, with the streams that each needs.
    /// Bytes carry no tag, so calls that share a stream must run in that order.
    queue: VecDeque<(CallId, Streams)>,
    messages: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum CallId {
    Collective(u64),
    Message(u64),
}

/// A call that is in the ring's queue. Dropping it lets the next go ahead.
struct Queued<'a> {
    ring: &'a MlxRing,
    id: CallId,
    streams: Streams,
}

impl MlxRing {
    pub(super) fn close(&self) {
        lock(&self.state).sockets = None;
    }

    /// Nothing can move but in a call, so a thread that parks watches what the calls of all threads wait for.
    pub(super) fn interests(&self) -> Vec<Interest> {
        lock(&self.state).sockets.iter().flat_map(Sockets::interests).collect()
    }

    fn queue_message(&self, streams: Streams) -> Queued<'_> {
        let mut state = lock(&self.state);
        state.messages += 1;
        let id = CallId::Message(state.messages);
        state.queue.push_back((id, streams));
        Queued { ring: self, id, streams }
    }
}

impl Queued<'_> {
    /// Runs `work` on the sockets, unless they are closed or an earlier call still needs them.
    fn with_sockets<T>(&self, work: impl FnOnce(&mut Sockets) -> T) -> Option<T> {
        let State { sockets, queue, .. } = &mut *lock(&self.ring.state);
        let mut earlier = queue.iter().take_while(|(id, _)| *id != self.id);
        let is_due = !earlier.any(|(_, streams)| streams.overlap(self.streams));
        sockets.as_mut().filter(|_| is_due).map(work)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.with_sockets(|sockets| sockets.stop_watching(self.streams));
        lock(&self.ring.state).queue.retain(|(id, _)| *id != self.id);
        activity::mark_wakeup();
    }
}
