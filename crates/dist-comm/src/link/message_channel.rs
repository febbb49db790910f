//! The tagged messages of one communicator, between this process and one peer.
//!
//! A small message goes at once and costs credit, which comes back when it has been received. Any
//! other is only offered, and travels when a receive accepts it. So a receiver holds at most a
//! window of bytes and [`MAX_OFFERS`] envelopes for each sender.
//!
//! Closing a communicator sends nothing, except to the peers that have waited long enough to query_close.

use std::collections::VecDeque;

use super::frame::{FrameKind, MAX_PAYLOAD};
use super::matcher::{Body, Delivery, Ending, Envelope, Matcher, Outcome, RequestId};
use super::{LinkError, MAX_WINDOW, RecvBuf, SendBuf};
use crate::types::{ElementType, ProcessId};
use crate::util::IdMap;

/// Further sends wait their turn, so a receive cannot pick out a message behind this many.
const MAX_OFFERS: usize = 16_384;
/// What a buffered message costs beyond its bytes.
const ENVELOPE_COST: usize = 64;

pub(crate) struct SendDescriptor {
    pub tag: u32,
    pub element: ElementType,
    pub source: SendBuf,
}

/// A receive that has its message, and waits for the bytes.
pub(super) struct Incoming {
    pub ticket: RequestId,
    pub envelope: Envelope,
    pub sink: RecvBuf,
}

#[derive(Default)]
pub(super) struct MessageChannel {
    window: usize,
    spent: usize,
    queued: VecDeque<(RequestId, SendDescriptor)>,
    next_offer: u32,
    offered: IdMap<u32, (RequestId, SendBuf)>,
    accepted: VecDeque<(u32, RequestId, SendBuf)>,

    peer_window: usize,
    /// Credit that the peer has spent and not got back, and the part of it that is due.
    held: usize,
    due: usize,
    open_offers: usize,
    to_accept: VecDeque<u32>,
    pub incoming: IdMap<u32, Incoming>,

    inquiry: Inquiry,
    pub peer_has_inquired: bool,
    pub peer_has_closed: bool,
}

#[derive(Default, PartialEq)]
enum Inquiry {
    #[default]
    None,
    Due,
    Made,
}

/// A frame to write, and the send that is over once it is written.
pub(super) type Dispatch = (FrameKind, SendBuf, Option<RequestId>);

impl MessageChannel {
    pub(super) fn post(&mut self, ticket: RequestId, letter: SendDescriptor, window: usize) {
        self.window = window;
        self.queued.push_back((ticket, letter));
    }

    pub(super) fn query_close(&mut self) {
        if self.inquiry == Inquiry::None {
            self.inquiry = Inquiry::Due;
        }
    }

    /// Whether only a lack of credit keeps a message of `len` bytes from going at once.
    pub(super) fn lacks_credit(&self, len: usize) -> bool {
        len <= self.window / 4 && !self.is_affordable(len)
    }

    fn is_affordable(&self, len: usize) -> bool {
        len <= self.window / 4 && self.spent + len + ENVELOPE_COST <= self.window
    }

    /// Whether a new message would be the next to go.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty() && !self.peer_has_closed
    }

    /// Spends the credit for a message of `len` bytes, if there is enough, and returns its frame.
    #[inline]
    pub(super) fn pay(
        &mut self,
        tag: u32,
        element: ElementType,
        len: usize,
        window: usize,
    ) -> Option<FrameKind> {
        self.window = window;
        self.is_affordable(len).then(|| {
            self.spent += len + ENVELOPE_COST;
            FrameKind::Message { tag, element, window: window as u32 }
        })
    }

    /// The next frame that is short, and that a peer may be waiting for.
    pub(super) fn next_urgent(&mut self) -> Option<Dispatch> {
        if let Some(id) = self.to_accept.pop_front() {
            return Some((FrameKind::Accept { id }, SendBuf::EMPTY, None));
        }
        if self.inquiry == Inquiry::Due {
            self.inquiry = Inquiry::Made;
            return Some((FrameKind::Inquiry, SendBuf::EMPTY, None));
        }
        let Some(&(_, SendDescriptor { tag, element, ref source })) = self.queued.front() else {
            return self.is_refund_due().then_some((FrameKind::Refund, SendBuf::EMPTY, None));
        };
        let len = source.len();
        if let Some(kind) = self.pay(tag, element, len, self.window) {
            let (ticket, letter) = self.queued.pop_front()?;
            return Some((kind, letter.source, Some(ticket)));
        }
        if self.offered.len() == MAX_OFFERS {
            return self.is_refund_due().then_some((FrameKind::Refund, SendBuf::EMPTY, None));
        }
        let (ticket, SendDescriptor { source, .. }) = self.queued.pop_front()?;
        while self.offered.contains_key(&self.next_offer) {
            self.next_offer = self.next_offer.wrapping_add(1);
        }
        let id = self.next_offer;
        self.next_offer = id.wrapping_add(1);
        self.offered.insert(id, (ticket, source));
        Some((FrameKind::Offer { tag, element, bytes: len as u64, id }, SendBuf::EMPTY, None))
    }

    /// The next piece of an accepted message.
    pub(super) fn next_bulk(&mut self) -> Option<Dispatch> {
        let (id, ticket, source) = self.accepted.front_mut()?;
        let (kind, piece) = (FrameKind::Body { id: *id }, source.take(MAX_PAYLOAD));
        let finished = (source.len() == 0).then_some(*ticket);
        if finished.is_some() {
            self.accepted.pop_front();
        }
        Some((kind, piece, finished))
    }

    pub(super) fn is_refund_due(&self) -> bool {
        self.due > self.peer_window / 2
    }

    /// The credit to hand back with the frame that is about to go.
    pub(super) fn take_refund(&mut self) -> u64 {
        self.held -= self.due;
        std::mem::take(&mut self.due) as u64
    }

    pub(super) fn on_refund(&mut self, credit: u64) {
        self.spent = self.spent.saturating_sub(credit as usize);
    }

    pub(super) fn on_message(&mut self, len: usize, window: u32) -> Result<(), LinkError> {
        self.peer_window = window as usize;
        self.held += len + ENVELOPE_COST;
        if self.held > MAX_WINDOW {
            Err(LinkError::Protocol("more messages than its credit allows"))
        } else {
            Ok(())
        }
    }

    /// A message that cost credit has reached its receiver's buffer.
    pub(super) fn on_consumed(&mut self, len: usize) {
        self.due = (self.due + len + ENVELOPE_COST).min(self.held);
    }

    pub(super) fn on_offer(&mut self) -> Result<(), LinkError> {
        self.open_offers += 1;
        if self.open_offers > MAX_OFFERS {
            Err(LinkError::Protocol("too many offers"))
        } else {
            Ok(())
        }
    }

    pub(super) fn on_accept(&mut self, id: u32) -> Result<(), LinkError> {
        let (ticket, source) = self
            .offered
            .remove(&id)
            .ok_or(LinkError::Protocol("a request for no known message"))?;
        self.accepted.push_back((id, ticket, source));
        Ok(())
    }

    /// Completes a match, or asks the sender for the bytes.
    pub(super) fn deliver(
        &mut self,
        Delivery { ticket, mut sink, arrival }: Delivery,
        mail: &mut Matcher,
    ) {
        let envelope = arrival.envelope;
        match arrival.body {
            Body::Here(bytes) => {
                sink.copy_from(&bytes);
                self.on_consumed(bytes.len());
                mail.finish(ticket, Outcome::Received(envelope));
            }
            Body::AtSender { .. } if self.peer_has_closed => {
                mail.sever(ticket, (envelope.from, LinkError::Left));
            }
            Body::AtSender { id } => {
                self.open_offers = self.open_offers.saturating_sub(1);
                self.to_accept.push_back(id);
                self.incoming.insert(id, Incoming { ticket, envelope, sink });
            }
        }
    }

    pub(super) fn on_farewell(&mut self, peer: ProcessId, mail: &mut Matcher) {
        self.peer_has_closed = true;
        // The writer may hold a piece of an accepted message, so that one ends with an empty piece.
        self.accepted.iter_mut().for_each(|(_, _, source)| *source = SendBuf::EMPTY);
        self.sever_waiting((peer, LinkError::Left), mail);
    }

    /// Ends every transfer under way, and so returns every loan.
    pub(super) fn sever(&mut self, ending: Ending, mail: &mut Matcher) {
        self.accepted.drain(..).for_each(|(_, ticket, _)| mail.sever(ticket, ending));
        self.sever_waiting(ending, mail);
    }

    /// Ends the transfers that need the peer to act.
    fn sever_waiting(&mut self, ending: Ending, mail: &mut Matcher) {
        let queued = self.queued.drain(..).map(|(ticket, _)| ticket);
        let offered = self.offered.drain().map(|(_, (ticket, _))| ticket);
        let incoming = self.incoming.drain().map(|(_, incoming)| incoming.ticket);
        queued.chain(offered).chain(incoming).for_each(|ticket| mail.sever(ticket, ending));
    }
}
