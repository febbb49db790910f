//! Takes a link's frames off its wire, and steers each payload to where it belongs.

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::matcher::{Arrival, Body, Ending, Envelope, Outcome};
use super::message_channel::Incoming;
use super::writer::Writer;
use super::{Channels, Closing, LinkError, SharedLinkState};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Fingerprint, ProcessId};

/// How many communicators a peer may address at once.
const MAX_CHANNELS: usize = 1 << 16;
/// A peer that never pauses must not keep the caller here.
const MAX_READS: usize = 256;

pub(super) struct Reader {
    header: [u8; HEADER_LEN],
    header_read: usize,
    payload: Option<Payload>,
}

struct Payload {
    context: ContextId,
    left: usize,
    destination: Destination,
}

enum Destination {
    Stream(Fingerprint),
    /// A whole message whose receive was waiting.
    Direct(Incoming),
    /// A whole message with no buffer yet.
    Held(Envelope, Vec<u8>),
    Accepted {
        id: u32,
    },
    Nowhere,
}

/// The rest of a link, as its reader needs it.
pub(super) struct Surroundings<'a> {
    pub peer: ProcessId,
    pub wire: &'a mut dyn Transport,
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
    /// Reads until the wire is empty, or a transfer ends: its owner should see the bytes while they
    /// are in cache, and may post the next buffer before more arrive.
    pub(super) fn read(&mut self, link: &mut Surroundings<'_>) -> Result<(), LinkError> {
        let (mut reads, mut has_ended_transfer) = (0, false);
        while link.wire.has_buffered() || !(has_ended_transfer || reads >= MAX_READS) {
            reads += 1;
            let read = match &mut self.payload {
                Some(payload) => {
                    let (read, is_over) = payload.read(link)?;
                    has_ended_transfer |= is_over;
                    read
                }
                None => self.read_header(link)?,
            };
            if read == 0 {
                break;
            }
            activity::mark_wakeup();
            if let Some(payload) = self.payload.take_if(|payload| payload.left == 0) {
                has_ended_transfer |= payload.finish(link);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_between_frames(&self) -> bool {
        self.header_read == 0 && self.payload.is_none()
    }

    fn read_header(&mut self, link: &mut Surroundings<'_>) -> Result<usize, LinkError> {
        let read = link.wire.read(&mut self.header[self.header_read..])?;
        self.header_read += read;
        if self.header_read == HEADER_LEN {
            self.header_read = 0;
            let frame = Frame::decode(&self.header)?;
            self.payload = Some(Payload {
                context: frame.context,
                left: frame.len,
                destination: admit(frame, link)?,
            });
        }
        Ok(read)
    }

    /// Returns the loan that the current frame holds, if it belongs to `context`.
    pub(super) fn close(&mut self, context: ContextId) {
        if let Some(payload) = self.payload.as_mut().filter(|payload| payload.context == context) {
            payload.destination = Destination::Nowhere;
        }
    }

    pub(super) fn sever(&mut self, ending: Ending, shared: &mut SharedLinkState) {
        if let Some(Payload { destination: Destination::Direct(incoming), .. }) =
            self.payload.take()
        {
            shared.mail.sever(incoming.ticket, ending);
        }
    }
}

/// Acts on a header, and decides where its payload goes.
fn admit(
    Frame { context, len, credit, kind }: Frame,
    link: &mut Surroundings<'_>,
) -> Result<Destination, LinkError> {
    if kind == FrameKind::Inquiry && link.shared.closed.get(&context) == Some(&Closing::Orderly) {
        link.writer.bid_farewell(context);
    }
    if !link.channels.contains_key(&context) {
        if link.shared.closed.contains(&context) {
            return Ok(Destination::Nowhere);
        }
        if link.channels.len() >= MAX_CHANNELS {
            return Err(LinkError::Protocol("too many communicators"));
        }
    }
    let channel = link.channels.entry(context).or_default();
    link.writer.mark_ready(context, channel);
    match kind {
        FrameKind::Stream(_) | FrameKind::Grant => channel.stream.on_header(credit, len)?,
        _ => channel.courier.on_refund(credit),
    }
    let (from, mail) = (link.peer, &mut link.shared.mail);
    Ok(match kind {
        FrameKind::Stream(call) => Destination::Stream(call),
        FrameKind::Grant | FrameKind::Refund => Destination::Nowhere,
        FrameKind::Inquiry => {
            channel.courier.peer_has_inquired = true;
            Destination::Nowhere
        }
        FrameKind::Farewell => {
            channel.courier.on_farewell(from, mail);
            Destination::Nowhere
        }
        FrameKind::Message { tag, element, window } => {
            channel.courier.on_message(len, window)?;
            let envelope = Envelope { from, tag, element, bytes: len };
            match mail.shortcut(context, &envelope) {
                Some((ticket, sink)) => Destination::Direct(Incoming { ticket, envelope, sink }),
                None => Destination::Held(envelope, vec![0; len]),
            }
        }
        FrameKind::Offer { tag, element, bytes, id } => {
            channel.courier.on_offer()?;
            let bytes = usize::try_from(bytes)
                .map_err(|_| LinkError::Protocol("a message too long to address"))?;
            let arrival = Arrival {
                envelope: Envelope { from, tag, element, bytes },
                body: Body::AtSender { id },
            };
            if let Some(delivery) = mail.arrive(context, arrival) {
                channel.courier.deliver(delivery, mail);
            }
            Destination::Nowhere
        }
        FrameKind::Accept { id } => {
            channel.courier.on_accept(id)?;
            Destination::Nowhere
        }
        FrameKind::Body { id }
            if channel.courier.incoming.get(&id).is_some_and(|to| len <= to.sink.len()) =>
        {
            Destination::Accepted { id }
        }
        FrameKind::Body { .. } => return Err(LinkError::Protocol("bytes that were not asked for")),
    })
}

impl Payload {
    /// Returns how many bytes came, and whether they ended a collective's receive.
    fn read(&mut self, link: &mut Surroundings<'_>) -> Result<(usize, bool), LinkError> {
        const LOST: LinkError = LinkError::Protocol("a frame with no place to go");
        let (wire, left) = (&mut *link.wire, self.left);
        let channel = link.channels.get_mut(&self.context);
        let (read, is_over) = match &mut self.destination {
            Destination::Stream(call) => channel.ok_or(LOST)?.stream.read(wire, *call, left)?,
            Destination::Direct(incoming) => {
                (incoming.sink.fill(left, |room| wire.read(room))?, false)
            }
            Destination::Held(envelope, bytes) => {
                (wire.read(&mut bytes[envelope.bytes - left..])?, false)
            }
            Destination::Accepted { id } => {
                let incoming = channel.ok_or(LOST)?.courier.incoming.get_mut(id).ok_or(LOST)?;
                (incoming.sink.fill(left, |room| wire.read(room))?, false)
            }
            Destination::Nowhere => (wire.read(&mut [0; 4096][..left.min(4096)])?, false),
        };
        self.left -= read;
        Ok((read, is_over))
    }

    /// Returns whether the frame ended a message.
    fn finish(self, link: &mut Surroundings<'_>) -> bool {
        let mail = &mut link.shared.mail;
        let Some(channel) = link.channels.get_mut(&self.context) else { return false };
        match self.destination {
            Destination::Stream(_) | Destination::Nowhere => return false,
            Destination::Direct(Incoming { ticket, envelope, .. }) => {
                channel.courier.on_consumed(envelope.bytes);
                mail.finish(ticket, Outcome::Received(envelope));
            }
            Destination::Held(envelope, bytes) => {
                if let Some(delivery) =
                    mail.arrive(self.context, Arrival { envelope, body: Body::Here(bytes) })
                {
                    channel.courier.deliver(delivery, mail);
                }
            }
            Destination::Accepted { id } => {
                let incoming = &mut channel.courier.incoming;
                let is_full = incoming.get(&id).is_some_and(|incoming| incoming.sink.len() == 0);
                let Some(full) = is_full.then(|| incoming.remove(&id)).flatten() else {
                    return false;
                };
                mail.finish(full.ticket, Outcome::Received(full.envelope));
            }
        }
        link.writer.mark_ready(self.context, channel);
        true
    }
}
