//! The receiving direction of a link: reads frames from the transport, acts on each header, and
//! reads each payload straight to its destination.

use std::sync::Arc;

use super::frame::{Eager, Frame, FrameKind, HEADER_LEN, Header};
use super::incoming::{Body, Reply};
use super::request::RequestId;
use super::sites::Sites;
use super::writer::{WriteContext, Writer};
use super::{Channels, Closing, LinkError, SharedLinkState, require};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Fingerprint, Member};

/// How many communicators a peer may address at once.
const MAX_CHANNELS: usize = 1 << 16;
/// Bounds one call of `read`, so that a peer that never stops sending cannot keep the caller in it.
const MAX_READS: usize = 256;

pub(super) struct Reader {
    /// Set by every read, and cleared by the watch on the link.
    pub has_read: bool,
    header: [u8; HEADER_LEN],
    header_read: usize,
    payload: Option<Payload>,
}

/// The payload of the frame that is being read.
struct Payload {
    context: ContextId,
    left: usize,
    destination: Destination,
}

enum Destination {
    Stream(Fingerprint),
    /// The message that has this id.
    Message(u32),
    Site {
        path: Vec<u8>,
        line: u32,
    },
    Discard,
}

/// The rest of a link, as its reader needs it.
pub(super) struct ReadContext<'a> {
    pub peer: &'a Arc<Member>,
    pub channels: &'a mut Channels,
    pub writer: &'a mut Writer,
    pub sites: &'a mut Sites,
    pub shared: &'a mut SharedLinkState,
}

impl Default for Reader {
    fn default() -> Self {
        Self { has_read: false, header: [0; HEADER_LEN], header_read: 0, payload: None }
    }
}

impl Reader {
    /// Reads until the transport is empty, or a transfer completes after which no other is posted.
    /// Stopping there lets the transfer's owner use the bytes while they are in cache, and post its next
    /// buffer before more bytes are read. It goes on while the transport has buffered bytes, since those
    /// would wake no parked thread.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        transport: &mut dyn Transport,
        link: &mut ReadContext<'_>,
    ) -> Result<(), LinkError> {
        let mut reads_left = MAX_READS;
        while reads_left > 0 || transport.has_buffered() {
            let is_between_frames = self.header_read == 0 && self.payload.is_none();
            let next = if is_between_frames { transport.peek()? } else { None };
            let is_enough = match next.map(<[u8]>::split_first_chunk) {
                _ if next.is_some_and(<[u8]>::is_empty) => break,
                // Most frames are short messages, which are taken from where they lie.
                Some(Some((header, rest)))
                    if let Some((context, credit, eager)) = Header::of(header).as_eager()
                        && let Some(bytes) = rest.get(..eager.envelope.bytes)
                        && let Some(channel) = link.channels.get_mut(&context) =>
                {
                    let (sender, messages) = ((context, link.peer.id), &mut channel.messages);
                    messages.on_credit(credit);
                    messages.on_eager(bytes.len(), eager.window)?;
                    let (reply, is_enough) =
                        link.shared.matcher.arrive_whole(sender, eager.envelope, bytes, true);
                    if messages.reply(reply) {
                        link.writer.mark_ready(context, channel);
                    }
                    transport.consume(HEADER_LEN + eager.envelope.bytes);
                    activity::mark_wakeup();
                    is_enough
                }
                _ => match self.read_piece(transport, link)? {
                    (0, _) => break,
                    (_, is_complete) => is_complete,
                },
            };
            reads_left = if is_enough { 0 } else { reads_left.saturating_sub(1) };
            self.has_read = true;
        }
        Ok(())
    }

    /// Reads what it can of a header or a payload. Returns how many bytes, and whether they completed a
    /// transfer.
    #[inline(never)]
    fn read_piece(
        &mut self,
        transport: &mut dyn Transport,
        link: &mut ReadContext<'_>,
    ) -> Result<(usize, bool), LinkError> {
        if let Some(payload) = &mut self.payload {
            let result = payload.read(transport, link)?;
            self.payload.take_if(|payload| payload.left == 0);
            if result.0 > 0 {
                activity::mark_wakeup();
            }
            return Ok(result);
        }
        let read = transport.read(&mut self.header[self.header_read..])?;
        self.header_read = (self.header_read + read) % HEADER_LEN;
        if read > 0 && self.header_read == 0 {
            let frame @ Frame { context, len, .. } = Frame::decode(Header::of(&self.header))?;
            // It is no progress, or a thread that waits would spin anew at each one.
            if frame.kind == FrameKind::Heartbeat {
                return Ok((read, false));
            }
            let destination = on_header(frame, transport, link)?;
            self.payload = (len > 0).then_some(Payload { context, left: len, destination });
        }
        if read > 0 {
            activity::mark_wakeup();
        }
        Ok((read, false))
    }

    /// Discards the rest of the current frame if it belongs to `context`.
    pub(super) fn close(&mut self, context: ContextId) {
        if let Some(payload) = self.payload.as_mut().filter(|payload| payload.context == context)
            && !matches!(payload.destination, Destination::Site { .. })
        {
            payload.destination = Destination::Discard;
        }
    }
}

/// Acts on a header, and decides where its payload goes.
fn on_header(
    frame: Frame,
    transport: &mut dyn Transport,
    link: &mut ReadContext<'_>,
) -> Result<Destination, LinkError> {
    let Frame { context, len, credit, kind } = frame;
    let site = |line| Destination::Site { path: vec![0; len], line };
    if let (FrameKind::Site { line }, 0) = (kind, len) {
        link.sites.on_announced(&[], line)?;
    }
    let has_room = link.channels.len() < MAX_CHANNELS;
    let make = || (has_room && !link.shared.closed.contains(&context)).then(Default::default);
    let Some(channel) = link.channels.get_or_try_insert(context, make) else {
        match (kind, link.shared.closed.get(&context)) {
            (_, None) => return Err(LinkError::Protocol("too many communicators")),
            (FrameKind::Site { line }, _) => return Ok(site(line)),
            (FrameKind::CloseQuery, Some(Closing::Orderly | Closing::Quiet)) => {
                link.writer.queue_bare(context, FrameKind::Close)
            }
            (
                FrameKind::Eager(Eager { envelope, .. }) | FrameKind::Rts { envelope, .. },
                Some(Closing::Orderly),
            ) => {
                link.shared.report_unreceived(link.peer, link.sites, envelope);
            }
            _ => {}
        }
        return Ok(Destination::Discard);
    };
    link.writer.mark_ready(context, channel);
    match kind {
        FrameKind::Stream(_) | FrameKind::WindowUpdate => channel.stream.on_header(credit, len)?,
        _ => channel.messages.on_credit(credit),
    }
    let (sender, messages, matcher) =
        ((context, link.peer.id), &mut channel.messages, &mut link.shared.matcher);
    match kind {
        FrameKind::Stream(call) => return Ok(Destination::Stream(call)),
        FrameKind::Site { line } => return Ok(site(line)),
        FrameKind::Eager(Eager { envelope, window }) => {
            messages.on_eager(len, window)?;
            // Until its bytes have come, there is nothing to reply.
            if len > 0 {
                return Ok(Destination::Message(
                    matcher.arrive(sender, envelope, Body::EMPTY, true).0,
                ));
            }
            messages.reply(matcher.arrive_whole(sender, envelope, &[], true).0);
        }
        FrameKind::Data { message } => {
            require(matcher.awaits_data(message, sender, len), "bytes that were not asked for")?;
            return Ok(Destination::Message(message));
        }
        FrameKind::Rts { envelope, send } => {
            messages.on_rts()?;
            messages.reply(matcher.arrive(sender, envelope, Body::Announced { send }, false).1);
        }
        FrameKind::Cts { send, message } => {
            messages.on_cts(sender, (RequestId(send), message), &mut matcher.requests)?
        }
        FrameKind::CloseQuery => messages.peer_has_queried = true,
        FrameKind::Close if !messages.peer_has_closed => {
            messages.peer_has_closed = true;
            messages.release_buffers();
            // The peer may have taken all of a lent payload since the last write. That send has
            // succeeded, which only another write finds out.
            let (channels, sites) = (&mut *link.channels, &mut *link.sites);
            let requests = &mut link.shared.matcher.requests;
            link.writer.flush(transport, &mut WriteContext { channels, sites, requests });
            if link.writer.release_buffers(context) {
                transport.recall();
            }
            link.shared.on_peer_gone(link.peer.id, Some(context), LinkError::Left);
        }
        _ => {}
    }
    // The kinds that get here have no payload.
    Ok(Destination::Discard)
}

impl Payload {
    /// Returns how many bytes were read, and whether they completed a transfer.
    fn read(
        &mut self,
        transport: &mut dyn Transport,
        link: &mut ReadContext<'_>,
    ) -> Result<(usize, bool), LinkError> {
        const LOST: LinkError = LinkError::Protocol("a frame with no place to go");
        let (context, left) = (self.context, self.left);
        let (read, is_complete) = match &mut self.destination {
            Destination::Stream(call) => {
                link.channels.get_mut(&context).ok_or(LOST)?.stream.read(transport, *call, left)?
            }
            Destination::Message(id) => {
                let (read, reply) =
                    link.shared.matcher.fill(*id, left, |room| transport.read(room))?;
                let is_complete = reply.is_some();
                if let Some(channel) = link.channels.get_mut(&context).filter(|_| is_complete)
                    && channel.messages.reply(reply.unwrap_or(Reply::None))
                {
                    link.writer.mark_ready(context, channel);
                }
                (read, is_complete)
            }
            Destination::Site { path, line } => {
                let start = path.len() - left;
                let read = transport.read(&mut path[start..])?;
                if read == left {
                    link.sites.on_announced(path, *line)?;
                }
                (read, false)
            }
            Destination::Discard => (transport.read(&mut [0; 4096][..left.min(4096)])?, false),
        };
        self.left -= read;
        Ok((read, is_complete))
    }
}
