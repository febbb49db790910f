//! The receiving direction of a link: reads frames from the transport, acts on each header, and
//! reads each payload straight to its destination.

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::matcher::{AbortReason, Arrival, Contents, Envelope, Matcher, Outcome};
use super::message_channel::MatchedRecv;
use super::writer::Writer;
use super::{Channels, Closing, LinkError, SharedLinkState, require};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Fingerprint, ProcessId};

/// How many communicators a peer may address at once.
const MAX_CHANNELS: usize = 1 << 16;
/// Bounds one call of `read`, so that a peer that never stops sending cannot keep the caller in it.
const MAX_READS: usize = 256;

pub(super) struct Reader {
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
    /// An eager message whose receive was already posted.
    Expected(MatchedRecv),
    /// An eager message with no posted buffer, which is matched once all of it has been read.
    Unexpected(Envelope, Vec<u8>),
    /// A piece of the message whose CTS had this `id`.
    Rendezvous {
        id: u32,
    },
    Discard,
}

/// The rest of a link, as its reader needs it.
pub(super) struct ReadContext<'a> {
    pub peer: ProcessId,
    pub transport: &'a mut dyn Transport,
    pub channels: &'a mut Channels,
    pub writer: &'a mut Writer,
    pub shared: &'a mut SharedLinkState,
}

impl Default for Reader {
    fn default() -> Self {
        Self { header: [0; HEADER_LEN], header_read: 0, payload: None }
    }
}

impl Reader {
    /// Reads until the transport is empty or a transfer completes. Stopping there lets the
    /// transfer's owner use the bytes while they are in cache, and post its next buffer before more
    /// bytes are read. It goes on while the transport has buffered bytes, since those would wake no
    /// parked thread.
    pub(super) fn read(&mut self, link: &mut ReadContext<'_>) -> Result<(), LinkError> {
        let (mut reads, mut any_completed) = (0, false);
        while link.transport.has_buffered() || !(any_completed || reads >= MAX_READS) {
            reads += 1;
            let read = match &mut self.payload {
                Some(payload) => {
                    let (read, is_complete) = payload.read(link)?;
                    any_completed |= is_complete;
                    read
                }
                None => self.read_header(link)?,
            };
            if read == 0 {
                break;
            }
            activity::mark_wakeup();
            if let Some(payload) = self.payload.take_if(|payload| payload.left == 0) {
                any_completed |= payload.complete(link);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_between_frames(&self) -> bool {
        self.header_read == 0 && self.payload.is_none()
    }

    fn read_header(&mut self, link: &mut ReadContext<'_>) -> Result<usize, LinkError> {
        let read = link.transport.read(&mut self.header[self.header_read..])?;
        self.header_read += read;
        if self.header_read == HEADER_LEN {
            self.header_read = 0;
            let frame = Frame::decode(&self.header)?;
            let destination = on_header(frame, link)?;
            self.payload = Some(Payload { context: frame.context, left: frame.len, destination });
        }
        Ok(read)
    }

    /// Discards the rest of the current frame if it belongs to `context`, and so releases its
    /// buffer.
    pub(super) fn close(&mut self, context: ContextId) {
        if let Some(payload) = self.payload.as_mut().filter(|payload| payload.context == context) {
            payload.destination = Destination::Discard;
        }
    }

    pub(super) fn abort(&mut self, reason: AbortReason, matcher: &mut Matcher) {
        if let Some(Destination::Expected(receive)) = self.payload.take().map(|it| it.destination) {
            matcher.abort(receive.request, reason);
        }
    }
}

/// Acts on a header, and decides where its payload goes.
fn on_header(frame: Frame, link: &mut ReadContext<'_>) -> Result<Destination, LinkError> {
    let Frame { context, len, credit, kind } = frame;
    if kind == FrameKind::CloseQuery && link.shared.closed.get(&context) == Some(&Closing::Orderly)
    {
        link.writer.queue_close(context);
    }
    if !link.channels.contains_key(&context) {
        if link.shared.closed.contains(&context) {
            return Ok(Destination::Discard);
        }
        require(link.channels.len() < MAX_CHANNELS, "too many communicators")?;
    }
    let channel = link.channels.entry(context).or_default();
    link.writer.mark_ready(context, channel);
    match kind {
        FrameKind::Stream(_) | FrameKind::WindowUpdate => channel.stream.on_header(credit, len)?,
        _ => channel.messages.on_credit(credit),
    }
    let (from, messages, matcher) = (link.peer, &mut channel.messages, &mut link.shared.matcher);
    match kind {
        FrameKind::Stream(call) => return Ok(Destination::Stream(call)),
        FrameKind::Eager { tag, element, window } => {
            messages.on_eager(len, window)?;
            let envelope = Envelope { from, tag, element, bytes: len };
            let Some((request, buffer)) = matcher.take_posted(context, &envelope) else {
                return Ok(Destination::Unexpected(envelope, vec![0; len]));
            };
            return Ok(Destination::Expected(MatchedRecv { request, envelope, buffer }));
        }
        FrameKind::Data { id } => {
            let fits = messages.awaiting_data.get(&id).is_some_and(|it| len <= it.buffer.len());
            require(fits, "bytes that were not asked for")?;
            return Ok(Destination::Rendezvous { id });
        }
        FrameKind::Rts { tag, element, bytes, id } => {
            messages.on_rts()?;
            let bytes = usize::try_from(bytes)
                .map_err(|_| LinkError::Protocol("a message too long to address"))?;
            let envelope = Envelope { from, tag, element, bytes };
            let arrival = Arrival { envelope, contents: Contents::Rendezvous { id } };
            if let Some(matched) = matcher.arrive(context, arrival) {
                messages.deliver(matched, matcher);
            }
        }
        FrameKind::Cts { id } => messages.on_cts(id)?,
        FrameKind::CloseQuery => messages.peer_has_queried = true,
        FrameKind::Close => messages.on_close(from, matcher),
        FrameKind::WindowUpdate | FrameKind::CreditReturn => {}
    }
    // The kinds that get here have no payload.
    Ok(Destination::Discard)
}

impl Payload {
    /// Returns how many bytes were read, and whether they completed a collective's receive.
    fn read(&mut self, link: &mut ReadContext<'_>) -> Result<(usize, bool), LinkError> {
        const LOST: LinkError = LinkError::Protocol("a frame with no place to go");
        let (transport, left) = (&mut *link.transport, self.left);
        let channel = link.channels.get_mut(&self.context);
        let (read, is_complete) = match &mut self.destination {
            Destination::Stream(call) => {
                channel.ok_or(LOST)?.stream.read(transport, *call, left)?
            }
            Destination::Expected(receive) => {
                (receive.buffer.fill(left, |room| transport.read(room))?, false)
            }
            Destination::Unexpected(envelope, bytes) => {
                (transport.read(&mut bytes[envelope.bytes - left..])?, false)
            }
            Destination::Rendezvous { id } => {
                let receive = channel.and_then(|it| it.messages.awaiting_data.get_mut(id));
                (receive.ok_or(LOST)?.buffer.fill(left, |room| transport.read(room))?, false)
            }
            Destination::Discard => (transport.read(&mut [0; 4096][..left.min(4096)])?, false),
        };
        self.left -= read;
        Ok((read, is_complete))
    }

    /// Acts on a payload that has been read to its end. Returns whether it was the end of a
    /// message.
    fn complete(self, link: &mut ReadContext<'_>) -> bool {
        let matcher = &mut link.shared.matcher;
        let Some(channel) = link.channels.get_mut(&self.context) else { return false };
        match self.destination {
            Destination::Stream(_) | Destination::Discard => return false,
            Destination::Expected(MatchedRecv { request, envelope, .. }) => {
                channel.messages.on_consumed(envelope.bytes);
                matcher.complete(request, Outcome::Received(envelope));
            }
            Destination::Unexpected(envelope, bytes) => {
                let arrival = Arrival { envelope, contents: Contents::Eager(bytes) };
                if let Some(matched) = matcher.arrive(self.context, arrival) {
                    channel.messages.deliver(matched, matcher);
                }
            }
            Destination::Rendezvous { id } => {
                let receives = &mut channel.messages.awaiting_data;
                let is_full = receives.get(&id).is_some_and(|receive| receive.buffer.len() == 0);
                let Some(full) = is_full.then(|| receives.remove(&id)).flatten() else {
                    return false;
                };
                matcher.complete(full.request, Outcome::Received(full.envelope));
            }
        }
        link.writer.mark_ready(self.context, channel);
        true
    }
}
