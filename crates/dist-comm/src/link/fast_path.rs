//! The fast path of a blocking send or receive, for an eager message that fits one record of an
//! idle transport. Only a transport that keeps records, such as shared memory, offers it.
//!
//! Such a message costs one transfer of a cache line, and a request, its queues and its future
//! would cost more than that. The frames are the usual ones, so either end may take the slow path
//! whatever the other does.

use std::task::Poll;

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::peer_link::State;
use super::{Envelope, Links, Route};
use crate::types::{ContextId, ElementType, ProcessId};

impl Links {
    /// `None`, with nothing changed, if the send must take the slow path.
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
        let messages = &mut link.channels.get_mut(&context)?.messages;
        if link.writer.is_blocked()
            || !messages.is_idle()
            || !transport.can_write_record(HEADER_LEN + len)
        {
            return None;
        }
        let kind = messages.consume_credit(tag, element, len, window)?;
        let frame = Frame { context, len, credit: messages.return_credit(), kind };
        transport.write(&frame.encode(), bytes);
        Some(())
    }

    /// Fills `buffer` if the next frame from `peer` is an eager message that fits it, and is
    /// pending if no frame has arrived. `None`, with nothing changed, if the receive must take the
    /// slow path.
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
        // Matching is in order, so this receive must not overtake a queued message or receive.
        let is_next = link.reader.is_between_frames() && self.shared.matcher.is_empty(context);
        if !(is_next && channel.messages.is_idle()) {
            return None;
        }
        let mut header = [0; HEADER_LEN];
        match transport.peek_record(&mut header)? {
            0 => return Some(Poll::Pending),
            left if left != HEADER_LEN + len => return None,
            _ => {}
        }
        let frame = Frame::decode(&header).ok()?;
        let FrameKind::Eager { tag, element: theirs, window } = frame.kind else { return None };
        let fits = (frame.context, frame.len, theirs) == (context, len, element);
        if !fits || wanted_tag.is_some_and(|wanted| wanted != tag) {
            return None;
        }
        // If the peer has exceeded its credit, the slow path finds that too, and ends the link.
        channel.messages.on_eager(len, window).ok()?;
        transport.take_record(HEADER_LEN, buffer);
        channel.messages.on_credit(frame.credit);
        channel.messages.on_consumed(len);
        if channel.messages.is_credit_due() {
            link.writer.mark_ready(context, channel);
            link.flush(&mut self.shared);
        }
        Some(Poll::Ready(Envelope { from: peer, tag, element, bytes: len }))
    }
}
