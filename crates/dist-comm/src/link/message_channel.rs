//! The eager and rendezvous protocols, for the tagged messages of one communicator between this
//! process and one peer.
//!
//! A message of at most a quarter of the window is sent eagerly, if there is credit for it. The
//! credit is returned after a receive has taken the message. Any other message takes the rendezvous
//! protocol. So a receiver buffers at most a window of bytes and [`MAX_RTS`] envelopes per channel.
//!
//! Closing a communicator sends nothing by itself. A peer whose wait has stalled sends a
//! `CloseQuery`, and only such a peer gets a `Close`.

use std::collections::VecDeque;

use super::frame::{FrameKind, MAX_PAYLOAD};
use super::matcher::{
    AbortReason, Arrival, Contents, Envelope, Match, Matcher, Outcome, RequestId,
};
use super::{LinkError, MAX_WINDOW, RecvBuf, SendBuf, require};
use crate::types::{ElementType, ProcessId};
use crate::util::IdMap;

/// The most sends that may await a CTS. Later sends that cannot go eagerly stay queued, with all
/// those behind them, and no receive can match them meanwhile.
const MAX_RTS: usize = 16_384;
/// The credit that an eager message consumes beyond its length, so that empty ones are bounded too.
const ENVELOPE_COST: usize = 64;

pub(crate) struct SendDescriptor {
    pub tag: u32,
    pub element: ElementType,
    pub buffer: SendBuf,
}

/// A receive that has matched a message, and waits for its data.
pub(super) struct MatchedRecv {
    pub request: RequestId,
    pub envelope: Envelope,
    pub buffer: RecvBuf,
}

#[derive(Default)]
pub(super) struct MessageChannel {
    // The sending side.
    window: usize,
    credit_used: usize,
    /// Sends for which no frame has been made yet.
    queued: VecDeque<(RequestId, SendDescriptor)>,
    next_id: u32,
    awaiting_cts: IdMap<u32, (RequestId, SendBuf)>,
    /// Sends whose CTS has arrived, with the data that is left to send.
    cleared: VecDeque<(u32, RequestId, SendBuf)>,

    // The receiving side.
    peer_window: usize,
    /// Credit that the peer has consumed, and that has not been returned to it.
    credit_held: usize,
    /// The part of `credit_held` whose messages have been received, and which can thus be returned.
    credit_due: usize,
    unmatched_rts: usize,
    cts_to_send: VecDeque<u32>,
    pub awaiting_data: IdMap<u32, MatchedRecv>,

    close_query: CloseQuery,
    pub peer_has_queried: bool,
    pub peer_has_closed: bool,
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
    pub(super) fn post(&mut self, request: RequestId, send: SendDescriptor, window: usize) {
        self.window = window;
        self.queued.push_back((request, send));
    }

    pub(super) fn query_close(&mut self) {
        if self.close_query == CloseQuery::None {
            self.close_query = CloseQuery::Due;
        }
    }

    /// Whether only a lack of credit keeps a message of `len` bytes from being sent eagerly.
    pub(super) fn lacks_credit(&self, len: usize) -> bool {
        len <= self.window / 4 && !self.can_send_eager(len)
    }

    fn can_send_eager(&self, len: usize) -> bool {
        len <= self.window / 4 && self.credit_used + len + ENVELOPE_COST <= self.window
    }

    /// Whether no send is queued, and the peer's end is not known to be closed.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty() && !self.peer_has_closed
    }

    /// Consumes the credit for an eager message of `len` bytes, if there is enough, and returns its
    /// frame.
    #[inline]
    pub(super) fn consume_credit(
        &mut self,
        tag: u32,
        element: ElementType,
        len: usize,
        window: usize,
    ) -> Option<FrameKind> {
        self.window = window;
        self.can_send_eager(len).then(|| {
            self.credit_used += len + ENVELOPE_COST;
            FrameKind::Eager { tag, element, window: window as u32 }
        })
    }

    /// The next frame other than `Data`. These are short and the peer may be waiting for them, so
    /// the writer sends them ahead of the channel's stream and of its rendezvous data.
    pub(super) fn next_urgent(&mut self) -> Option<NextFrame> {
        let without_payload = |kind| (kind, SendBuf::EMPTY, None);
        if let Some(id) = self.cts_to_send.pop_front() {
            return Some(without_payload(FrameKind::Cts { id }));
        }
        if self.close_query == CloseQuery::Due {
            self.close_query = CloseQuery::Sent;
            return Some(without_payload(FrameKind::CloseQuery));
        }
        let credit_return = self.is_credit_due().then(|| without_payload(FrameKind::CreditReturn));
        let Some(&(_, SendDescriptor { tag, element, ref buffer })) = self.queued.front() else {
            return credit_return;
        };
        let len = buffer.len();
        if let Some(kind) = self.consume_credit(tag, element, len, self.window) {
            let (request, send) = self.queued.pop_front()?;
            return Some((kind, send.buffer, Some(request)));
        }
        if self.awaiting_cts.len() == MAX_RTS {
            return credit_return;
        }
        let (request, SendDescriptor { buffer, .. }) = self.queued.pop_front()?;
        while self.awaiting_cts.contains_key(&self.next_id) {
            self.next_id = self.next_id.wrapping_add(1);
        }
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.awaiting_cts.insert(id, (request, buffer));
        Some(without_payload(FrameKind::Rts { tag, element, bytes: len as u64, id }))
    }

    /// The next `Data` frame.
    pub(super) fn next_bulk(&mut self) -> Option<NextFrame> {
        let (id, request, buffer) = self.cleared.front_mut()?;
        let (kind, piece) = (FrameKind::Data { id: *id }, buffer.take(MAX_PAYLOAD));
        let completes = (buffer.len() == 0).then_some(*request);
        if completes.is_some() {
            self.cleared.pop_front();
        }
        Some((kind, piece, completes))
    }

    /// Whether so much credit is due that it is worth a frame of its own.
    pub(super) fn is_credit_due(&self) -> bool {
        self.credit_due > self.peer_window / 2
    }

    /// Takes the credit that is due, for the header of the frame that is about to be sent.
    pub(super) fn return_credit(&mut self) -> u64 {
        self.credit_held -= self.credit_due;
        std::mem::take(&mut self.credit_due) as u64
    }

    pub(super) fn on_credit(&mut self, credit: u64) {
        self.credit_used = self.credit_used.saturating_sub(credit as usize);
    }

    pub(super) fn on_eager(&mut self, len: usize, window: u32) -> Result<(), LinkError> {
        self.peer_window = window as usize;
        self.credit_held += len + ENVELOPE_COST;
        require(self.credit_held <= MAX_WINDOW, "more messages than its credit allows")
    }

    /// An eager message has reached its receive's buffer, so its credit can be returned.
    pub(super) fn on_consumed(&mut self, len: usize) {
        self.credit_due = (self.credit_due + len + ENVELOPE_COST).min(self.credit_held);
    }

    pub(super) fn on_rts(&mut self) -> Result<(), LinkError> {
        self.unmatched_rts += 1;
        require(self.unmatched_rts <= MAX_RTS, "too many offers")
    }

    pub(super) fn on_cts(&mut self, id: u32) -> Result<(), LinkError> {
        let unknown = LinkError::Protocol("a request for no known message");
        let (request, buffer) = self.awaiting_cts.remove(&id).ok_or(unknown)?;
        self.cleared.push_back((id, request, buffer));
        Ok(())
    }

    /// Completes the receive if its message was eager, and otherwise queues a CTS.
    pub(super) fn deliver(&mut self, matched: Match, matcher: &mut Matcher) {
        let Match { request, mut buffer, arrival: Arrival { envelope, contents } } = matched;
        match contents {
            Contents::Eager(bytes) => {
                buffer.copy_from(&bytes);
                self.on_consumed(bytes.len());
                matcher.complete(request, Outcome::Received(envelope));
            }
            Contents::Rendezvous { .. } if self.peer_has_closed => {
                matcher.abort(request, (envelope.from, LinkError::Left));
            }
            Contents::Rendezvous { id } => {
                self.unmatched_rts = self.unmatched_rts.saturating_sub(1);
                self.cts_to_send.push_back(id);
                self.awaiting_data.insert(id, MatchedRecv { request, envelope, buffer });
            }
        }
    }

    pub(super) fn on_close(&mut self, peer: ProcessId, matcher: &mut Matcher) {
        self.peer_has_closed = true;
        // The writer may still point into the buffer of a cleared send, so that send cannot be
        // aborted here. It completes with an empty `Data` frame, which follows the writer's current
        // one.
        self.cleared.iter_mut().for_each(|(_, _, buffer)| *buffer = SendBuf::EMPTY);
        self.abort_waiting((peer, LinkError::Left), matcher);
    }

    /// Aborts every transfer, and so releases every posted buffer.
    pub(super) fn abort(&mut self, reason: AbortReason, matcher: &mut Matcher) {
        self.cleared.drain(..).for_each(|(_, request, _)| matcher.abort(request, reason));
        self.abort_waiting(reason, matcher);
    }

    /// Aborts the transfers that cannot complete unless the peer acts.
    fn abort_waiting(&mut self, reason: AbortReason, matcher: &mut Matcher) {
        let queued = self.queued.drain(..).map(|(request, _)| request);
        let awaiting_cts = self.awaiting_cts.drain().map(|(_, (request, _))| request);
        let awaiting_data = self.awaiting_data.drain().map(|(_, receive)| receive.request);
        for request in queued.chain(awaiting_cts).chain(awaiting_data) {
            matcher.abort(request, reason);
        }
    }
}
