//! A short cut for a blocking send or receive of one record on an idle pipe.
//!
//! Such a message costs one trip of a cache line, and its ticket, queue and future would cost more
//! than that. The frames are the usual ones, so either end may take the long way.

use std::task::Poll;

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::peer_link::State;
use super::{Envelope, Links, Route};
use crate::types::{ContextId, ElementType, ProcessId};

impl Links {
    /// `None`, with nothing changed, if the message must take the long way.
    #[inline]
    pub(crate) fn try_send_fast(
        &mut self,
        peer: ProcessId,
        Route { context, window }: Route,
        (tag, element): (u32, ElementType),
        bytes: &[u8],
    ) -> Option<()> {
        let (link, len) = (self.links.get_mut(&peer)?, bytes.len());
        let State::Open(transport) = &mut link.state else { return None };
        let courier = &mut link.channels.get_mut(&context)?.courier;
        if link.writer.is_blocked()
            || !courier.is_idle()
            || !transport.can_write_record(HEADER_LEN + len)
        {
            return None;
        }
        let kind = courier.pay(tag, element, len, window)?;
        transport
            .write(&Frame { context, len, credit: courier.take_refund(), kind }.encode(), bytes);
        Some(())
    }

    /// Fills `buffer` if the next thing from `peer` is a message that fits it. `None`, with nothing
    /// changed, if the receive must take the long way.
    #[inline]
    pub(crate) fn try_receive_fast(
        &mut self,
        peer: ProcessId,
        context: ContextId,
        (wanted_tag, element): (Option<u32>, ElementType),
        buffer: &mut [u8],
    ) -> Option<Poll<Envelope>> {
        let (link, len) = (self.links.get_mut(&peer)?, buffer.len());
        let State::Open(transport) = &mut link.state else { return None };
        let channel = link.channels.get_mut(&context)?;
        // An earlier message, or an earlier receive, goes first.
        let is_next = link.reader.is_between_frames() && self.shared.mail.is_empty(context);
        if !(is_next && channel.courier.is_idle()) {
            return None;
        }
        let mut header = [0; HEADER_LEN];
        match transport.peek_record(&mut header)? {
            0 => return Some(Poll::Pending),
            left if left != HEADER_LEN + len => return None,
            _ => {}
        }
        let frame = Frame::decode(&header).ok()?;
        let FrameKind::Message { tag, element: theirs, window } = frame.kind else { return None };
        let fits = (frame.context, frame.len, theirs) == (context, len, element);
        if !fits || wanted_tag.is_some_and(|wanted| wanted != tag) {
            return None;
        }
        // The long way finds the same breach of the protocol, and ends the link.
        channel.courier.on_message(len, window).ok()?;
        transport.take_record(HEADER_LEN, buffer);
        channel.courier.on_refund(frame.credit);
        channel.courier.on_consumed(len);
        if channel.courier.is_refund_due() {
            link.writer.mark_ready(context, channel);
            link.flush(&mut self.shared);
        }
        Some(Poll::Ready(Envelope { from: peer, tag, element, bytes: len }))
    }
}
