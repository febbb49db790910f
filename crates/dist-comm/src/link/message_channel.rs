//! The eager and rendezvous protocols, for the tagged messages of one communicator between this
//! process and one peer.
//!
//! A short message is sent eagerly, if there is credit for it. The credit is returned after a receive
//! has taken the message. Any other message takes the rendezvous protocol. So a receiver buffers at most
//! a window of bytes and [`MAX_WAITING_SENDS`] envelopes per channel.
//!
//! Closing a communicator sends nothing by itself. A peer whose wait has stalled sends a
//! `CloseQuery`, and only such a peer gets a `Close`.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::frame::{Eager, FrameKind, MAX_PAYLOAD};
use super::incoming::Reply;
use super::request::{Mode, RequestId, State};
use super::requests::Requests;
use super::sites::Sites;
use super::{Envelope, Key, LinkError, Route, SendBuf, require};
use crate::types::{ContextId, ProcessId};

/// The most sends that may wait for their receives on one channel. A further one is refused.
pub(crate) const MAX_WAITING_SENDS: usize = 1 << 21;
/// The largest window for messages, and the longest eager message.
pub(super) const MAX_WINDOW: usize = 1 << 20;
const MAX_EAGER: usize = 64 << 10;
/// The credit that an eager message consumes beyond its length, so that empty ones are bounded too.
const ENVELOPE_COST: usize = 32;

#[derive(Default)]
pub(super) struct MessageChannel {
    // The sending side.
    own_rank: usize,
    window: usize,
    credit_used: usize,
    /// Sends for which no frame has been made yet.
    queued: VecDeque<RequestId>,
    awaiting_cts: usize,
    /// Sends whose CTS has arrived, each with the receiver's id for it and the data that is left to send.
    cleared: VecDeque<(RequestId, u32, SendBuf)>,

    // The receiving side.
    peer_window: usize,
    /// Credit that the peer has consumed, and that has not been returned to it.
    credit_held: usize,
    /// The part of `credit_held` whose messages have been received, and which can thus be returned.
    credit_due: usize,
    unmatched_rts: usize,
    cts_to_send: VecDeque<FrameKind>,

    close_query: CloseQuery,
    pub peer_has_queried: bool,
    pub peer_has_closed: bool,

    /// Counted when they are queued, so that one which is yet to be written is in flight too.
    pub sent: MatchCounts,
    pub received: MatchCounts,
}

/// How many frames that can match a request have gone one way on a channel. When its two ends have the
/// same counts, none is in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MatchCounts {
    /// Eager messages and RTS frames.
    pub envelopes: u64,
    pub cts: u64,
}

/// Whether this process has asked the peer for a `Close`. It asks at most once.
#[derive(Default, PartialEq)]
enum CloseQuery {
    #[default]
    None,
    Due,
    Sent,
}

/// A frame to write, its payload, and the send that is complete once it is written.
pub(super) type NextFrame = (FrameKind, SendBuf, Option<RequestId>);

impl MessageChannel {
    /// Precedes each send.
    #[inline]
    pub(super) fn begin(&mut self, route: Route) {
        (self.own_rank, self.window) = (route.rank, route.message_window);
    }

    pub(super) fn post(&mut self, send: RequestId) {
        self.sent.envelopes += 1;
        self.queued.push_back(send);
    }

    pub(super) fn is_full(&self) -> bool {
        self.queued.len() + self.awaiting_cts >= MAX_WAITING_SENDS
    }

    pub(super) fn query_close(&mut self) {
        if self.close_query == CloseQuery::None {
            self.close_query = CloseQuery::Due;
        }
    }

    /// Whether only a lack of credit keeps a message of `len` bytes from being sent eagerly.
    pub(super) fn lacks_credit(&self, len: usize) -> bool {
        self.is_short(len) && !self.can_send_eager(len)
    }

    #[inline]
    fn is_short(&self, len: usize) -> bool {
        len <= MAX_EAGER.min(self.window / 4)
    }

    #[inline]
    pub(super) fn can_send_eager(&self, len: usize) -> bool {
        self.is_short(len) && self.credit_used + len + ENVELOPE_COST <= self.window
    }

    /// Whether no send is queued, and the peer's end is not known to be closed.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty() && !self.peer_has_closed
    }

    /// The envelope of a send whose own key is `to`.
    #[inline]
    pub(super) fn envelope(&self, to: Key, element: u64, bytes: usize, site: u16) -> Envelope {
        Envelope { key: Key::new(Some(self.own_rank), to.tag()), element, bytes, site }
    }

    /// The frame of an eager message. [`consume_credit`](Self::consume_credit) must follow if it is sent.
    #[inline]
    pub(super) fn eager(&self, envelope: Envelope) -> FrameKind {
        FrameKind::Eager(Eager { envelope, window: self.window as u32 })
    }

    #[inline]
    pub(super) fn consume_credit(&mut self, len: usize) {
        self.credit_used += len + ENVELOPE_COST;
    }

    /// The next frame other than `Data`. These are short and the peer may be waiting for them, so
    /// the writer sends them ahead of the channel's stream and of its rendezvous data.
    pub(super) fn next_urgent(
        &mut self,
        requests: &mut Requests,
        sites: &mut Sites,
    ) -> Option<NextFrame> {
        let without_payload = |kind| (kind, SendBuf::EMPTY, None);
        if let Some(cts) = self.cts_to_send.pop_front() {
            return Some(without_payload(cts));
        }
        if self.close_query == CloseQuery::Due {
            self.close_query = CloseQuery::Sent;
            return Some(without_payload(FrameKind::CloseQuery));
        }
        let Some(&id) = self.queued.front() else {
            return self.is_credit_due().then(|| without_payload(FrameKind::CreditReturn));
        };
        let send = &mut requests[id];
        let Some(site) = sites.number(send.site) else {
            let path = SendBuf::of_static(sites.announce(send.site));
            return Some((FrameKind::Site { line: send.site.file_and_line().1 }, path, None));
        };
        self.queued.pop_front();
        let envelope = self.envelope(send.key, send.element, send.buffer.len(), site);
        if send.mode == Mode::Send && self.can_send_eager(envelope.bytes) {
            self.consume_credit(envelope.bytes);
            return Some((self.eager(envelope), send.buffer.payload(), Some(id)));
        }
        send.state = State::AwaitingCts;
        self.awaiting_cts += 1;
        Some(without_payload(FrameKind::Rts { envelope, send: id.0 }))
    }

    /// The next `Data` frame.
    pub(super) fn next_bulk(&mut self) -> Option<NextFrame> {
        let (send, message, buffer) = self.cleared.front_mut()?;
        let (kind, piece) = (FrameKind::Data { message: *message }, buffer.take(MAX_PAYLOAD));
        let completes = (buffer.len() == 0).then_some(*send);
        if completes.is_some() {
            self.cleared.pop_front();
        }
        Some((kind, piece, completes))
    }

    /// Whether so much credit is due that it is worth a frame of its own.
    #[inline]
    fn is_credit_due(&self) -> bool {
        self.credit_due > self.peer_window / 4
    }

    /// The credit for the header of the next frame.
    #[inline]
    pub(super) fn credit_due(&self) -> u64 {
        self.credit_due as u64
    }

    /// Takes that credit, for a frame that is sure to be sent.
    #[inline]
    pub(super) fn return_credit(&mut self) -> u64 {
        self.credit_held -= self.credit_due;
        std::mem::take(&mut self.credit_due) as u64
    }

    #[inline]
    pub(super) fn on_credit(&mut self, credit: u64) {
        self.credit_used = self.credit_used.saturating_sub(credit as usize);
    }

    #[inline]
    pub(super) fn on_eager(&mut self, len: usize, window: u32) -> Result<(), LinkError> {
        self.received.envelopes += 1;
        self.peer_window = window as usize;
        self.credit_held += len + ENVELOPE_COST;
        require(self.credit_held <= MAX_WINDOW, "more messages than its credit allows")
    }

    pub(super) fn on_rts(&mut self) -> Result<(), LinkError> {
        self.received.envelopes += 1;
        self.unmatched_rts += 1;
        require(self.unmatched_rts <= MAX_WAITING_SENDS, "too many offers")
    }

    pub(super) fn on_cts(
        &mut self,
        (context, peer): (ContextId, ProcessId),
        (id, message): (RequestId, u32),
        requests: &mut Requests,
    ) -> Result<(), LinkError> {
        let send = requests
            .get_mut(id)
            .filter(|it| (it.state, it.context, it.peer) == (State::AwaitingCts, context, peer))
            .ok_or(LinkError::Protocol("a request for no known message"))?;
        self.received.cts += 1;
        self.awaiting_cts = self.awaiting_cts.saturating_sub(1);
        send.state = State::Sending;
        match send.buffer.len() {
            0 => requests.succeed(id),
            _ => self.cleared.push_back((id, message, send.buffer.payload())),
        }
        Ok(())
    }

    /// Returns whether the reply needs a frame now.
    #[inline]
    pub(super) fn reply(&mut self, reply: Reply) -> bool {
        match reply {
            Reply::None => false,
            Reply::Credit(_, len) => {
                self.credit_due = (self.credit_due + len + ENVELOPE_COST).min(self.credit_held);
                self.is_credit_due()
            }
            Reply::Cts { send, message, .. } => {
                self.unmatched_rts = self.unmatched_rts.saturating_sub(1);
                self.sent.cts += 1;
                self.cts_to_send.push_back(FrameKind::Cts { send, message });
                true
            }
        }
    }

    /// Forgets every send, and so lets go of their buffers.
    pub(super) fn release_buffers(&mut self) {
        (self.queued, self.cleared, self.awaiting_cts) = Default::default();
    }
}
