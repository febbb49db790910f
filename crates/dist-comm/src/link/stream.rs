//! The stream that carries one communicator's collectives between this process and one peer.
//!
//! Both sides post their transfers in the same order, so no matching is needed, and a transfer is
//! named by the *position* in the stream at which it ends. A sender may be at most a window ahead
//! of the receives that its peer has posted, which bounds the unexpected data that the peer must
//! buffer. Every `Stream` frame carries the limit for the opposite direction, so a symmetric
//! exchange needs no `WindowUpdate` frames.

use std::collections::VecDeque;
use std::sync::Arc;

use super::frame::{FrameKind, MAX_PAYLOAD};
use super::{LinkError, Links, RecvBuf, Route, SendBuf, link_to, require};
use crate::transport::Transport;
use crate::types::{ContextId, Fingerprint, Member, ProcessId};

/// The largest window for a stream.
pub(super) const MAX_WINDOW: usize = 256 << 10;

/// How far a stream has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct StreamState {
    /// The position up to which bytes have been written to the transport.
    pub sent: u64,
    /// The position up to which posted buffers have been filled.
    pub received: u64,
    /// The call of the first frame that belonged to another call than the receive posted for it.
    /// Nothing is delivered after that frame.
    pub mismatch: Option<Fingerprint>,
}

#[derive(Default)]
pub(super) struct Stream {
    pub state: StreamState,
    /// The call that the posted transfers belong to.
    call: Fingerprint,
    window: u64,

    sends: VecDeque<SendBuf>,
    // Outgoing positions: the end of the posted sends, the end of what has been put into frames,
    // and how far the peer allows this side to send.
    send_posted: u64,
    framed: u64,
    limit: u64,

    receives: VecDeque<RecvBuf>,
    /// Empty whenever `receives` is not.
    unexpected: VecDeque<Unexpected>,
    // Incoming positions: the end of the posted receives, the end of the frames whose headers have
    // arrived, and how far this side has allowed the peer to send.
    receive_posted: u64,
    arrived: u64,
    granted: u64,
}

/// Bytes that arrived before their receive was posted.
struct Unexpected {
    call: Fingerprint,
    bytes: Vec<u8>,
    taken: usize,
}

impl Links {
    /// Posts a send of `buffer`, which is not empty. It is complete when [`StreamState::sent`]
    /// reaches the returned position, which it never does if the communicator has been closed.
    pub(crate) fn stream_send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        call: Fingerprint,
        buffer: SendBuf,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(channel) = link.channel(route.context, &self.shared) else { return u64::MAX };
        channel.stream.begin(call, route.stream_window());
        let end = channel.stream.post_send(buffer);
        link.flush(&mut self.shared);
        end
    }

    /// The same for a receive, and [`StreamState::received`].
    pub(crate) fn stream_receive(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        call: Fingerprint,
        buffer: RecvBuf,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(channel) = link.channel(route.context, &self.shared) else { return u64::MAX };
        channel.stream.begin(call, route.stream_window());
        channel.stream.post_receive(buffer)
    }

    pub(crate) fn stream_state(&self, peer: ProcessId, context: ContextId) -> StreamState {
        self.channel(peer, context).map(|channel| channel.stream.state).unwrap_or_default()
    }
}

impl Stream {
    /// Precedes each post. Both sides assume a first limit of one window, so no frame announces it.
    fn begin(&mut self, call: Fingerprint, window: usize) {
        (self.call, self.window) = (call, window as u64);
        (self.limit, self.granted) = (self.limit.max(self.window), self.granted.max(self.window));
    }

    fn post_send(&mut self, buffer: SendBuf) -> u64 {
        self.send_posted += buffer.len() as u64;
        self.sends.push_back(buffer);
        self.send_posted
    }

    fn post_receive(&mut self, mut buffer: RecvBuf) -> u64 {
        self.receive_posted += buffer.len() as u64;
        while buffer.len() > 0
            && let Some(unexpected) = self.unexpected.front_mut()
        {
            if unexpected.call != self.call {
                self.state.mismatch.get_or_insert(unexpected.call);
                break;
            }
            let copied = buffer.copy_from(&unexpected.bytes[unexpected.taken..]);
            unexpected.taken += copied;
            self.state.received += copied as u64;
            if unexpected.taken == unexpected.bytes.len() {
                self.unexpected.pop_front();
            }
        }
        if buffer.len() > 0 && self.state.mismatch.is_none() {
            self.receives.push_back(buffer);
        }
        self.receive_posted
    }

    /// The next frame to write, with its credit and payload.
    pub(super) fn next_frame(&mut self) -> Option<(FrameKind, u64, SendBuf)> {
        let allowed = self.limit.saturating_sub(self.framed).min(MAX_PAYLOAD as u64) as usize;
        let (kind, payload) = match self.sends.front_mut().filter(|_| allowed > 0) {
            Some(buffer) => {
                let payload = buffer.take(allowed);
                if buffer.len() == 0 {
                    self.sends.pop_front();
                }
                self.framed += payload.len() as u64;
                (FrameKind::Stream(self.call), payload)
            }
            None if self.receive_posted + self.window / 2 > self.granted => {
                (FrameKind::WindowUpdate, SendBuf::EMPTY)
            }
            None => return None,
        };
        self.granted = self.receive_posted + self.window;
        Some((kind, self.granted, payload))
    }

    /// Acts on the header of a `Stream` or `WindowUpdate` frame.
    pub(super) fn on_header(&mut self, limit: u64, len: usize) -> Result<(), LinkError> {
        self.limit = self.limit.max(limit);
        self.arrived += len as u64;
        let most = self.receive_posted + MAX_WINDOW as u64;
        require(self.arrived <= most, "more data than was granted")
    }

    /// Reads up to `left` bytes of a frame of `call`. Returns how many, and whether they completed
    /// a receive.
    pub(super) fn read(
        &mut self,
        transport: &mut dyn Transport,
        call: Fingerprint,
        left: usize,
    ) -> Result<(usize, bool), LinkError> {
        if !self.receives.is_empty() && call != self.call {
            self.state.mismatch = Some(call);
            self.receives.clear();
        }
        let Some(buffer) = self.receives.front_mut() else {
            let mut bytes = vec![0; left.min(32 << 10)];
            let read = transport.read(&mut bytes)?;
            if read > 0 {
                bytes.truncate(read);
                bytes.shrink_to_fit();
                self.unexpected.push_back(Unexpected { call, bytes, taken: 0 });
            }
            return Ok((read, false));
        };
        let read = buffer.fill(left, |room| transport.read(room))?;
        self.state.received += read as u64;
        let is_complete = buffer.len() == 0;
        if is_complete {
            self.receives.pop_front();
        }
        Ok((read, is_complete))
    }

    /// Drops every posted buffer. Unexpected data is kept, so a later receive can still take it.
    pub(super) fn release_buffers(&mut self) {
        self.sends.clear();
        self.receives.clear();
    }
}
