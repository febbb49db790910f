//! Puts a link's frames on its wire, taking the communicators in turn.

use std::collections::VecDeque;

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::matcher::{Ending, Matcher, Outcome, RequestId};
use super::{Channel, Channels, SendBuf};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::ContextId;

/// A peer that reads as fast as we write must not keep the caller here.
const MAX_FRAMES: usize = 64;

#[derive(Default)]
pub(super) struct Writer {
    /// Channels that may have a frame to write.
    ready: VecDeque<ContextId>,
    current: Option<Outgoing>,
    /// The rest of a frame whose communicator has closed. The peer still expects that many bytes.
    remnant: Vec<u8>,
    /// Closed communicators whose peer is yet to be told.
    farewells: VecDeque<ContextId>,
}

struct Outgoing {
    /// The channel that it came from. A farewell has none, and so outlasts the closing.
    channel: Option<ContextId>,
    header: [u8; HEADER_LEN],
    header_written: usize,
    payload: SendBuf,
    completes: Completion,
}

enum Completion {
    StreamBytes(usize),
    Send(Option<RequestId>),
}

impl Writer {
    pub(super) fn mark_ready(&mut self, context: ContextId, channel: &mut Channel) {
        if !std::mem::replace(&mut channel.is_ready, true) {
            self.ready.push_back(context);
        }
    }

    pub(super) fn bid_farewell(&mut self, context: ContextId) {
        if !self.farewells.contains(&context) {
            self.farewells.push_back(context);
        }
    }

    /// Whether a frame waits for room on the wire.
    pub(super) fn is_blocked(&self) -> bool {
        self.current.is_some() || !self.remnant.is_empty()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.ready.is_empty() && self.farewells.is_empty() && !self.is_blocked()
    }

    /// Picks the frame to write next, if there is any.
    pub(super) fn has_output(&mut self, channels: &mut Channels) -> bool {
        if self.current.is_none() {
            self.current = self.farewells.pop_front().map(farewell);
        }
        while self.current.is_none()
            && let Some(context) = self.ready.pop_front()
        {
            let Some(channel) = channels.get_mut(&context) else { continue };
            self.current = next_frame(context, channel);
            channel.is_ready = self.current.is_some();
            if channel.is_ready {
                self.ready.push_back(context);
            }
        }
        self.is_blocked()
    }

    /// Writes until the wire is full or nothing is left, or for [`MAX_FRAMES`].
    pub(super) fn flush(
        &mut self,
        wire: &mut dyn Transport,
        channels: &mut Channels,
        mail: &mut Matcher,
    ) {
        if !self.remnant.is_empty() {
            let written = wire.write(&[], &self.remnant);
            self.remnant.drain(..written);
        }
        let mut frames = 0;
        while self.remnant.is_empty()
            && self.has_output(channels)
            && frames < MAX_FRAMES
            && let Some(frame) = &mut self.current
        {
            frames += 1;
            let header = &frame.header[frame.header_written..];
            let written = wire.write(header, frame.payload.bytes());
            if written > 0 {
                activity::mark_wakeup();
            }
            frame.payload.take(written.saturating_sub(header.len()));
            frame.header_written += written.min(header.len());
            if frame.header_written < HEADER_LEN || frame.payload.len() > 0 {
                return;
            }
            match frame.completes {
                Completion::StreamBytes(len) => {
                    if let Some(channel) = frame.channel.and_then(|id| channels.get_mut(&id)) {
                        channel.stream.sent += len as u64;
                    }
                }
                Completion::Send(Some(ticket)) => mail.finish(ticket, Outcome::Sent),
                Completion::Send(None) => {}
            }
            self.current = None;
        }
    }

    /// Returns the loan that the current frame holds, if it belongs to `context`.
    pub(super) fn close(&mut self, context: ContextId) {
        if let Some(frame) = self.current.take_if(|frame| frame.channel == Some(context))
            && frame.header_written > 0
        {
            self.remnant.extend_from_slice(&frame.header[frame.header_written..]);
            self.remnant.extend_from_slice(frame.payload.bytes());
        }
    }

    pub(super) fn sever(&mut self, ending: Ending, mail: &mut Matcher) {
        if let Some(Outgoing { completes: Completion::Send(Some(ticket)), .. }) =
            std::mem::take(self).current
        {
            mail.sever(ticket, ending);
        }
    }
}

fn next_frame(
    context: ContextId,
    Channel { stream, courier, .. }: &mut Channel,
) -> Option<Outgoing> {
    let urgent = courier.next_urgent();
    let collective = if urgent.is_none() { stream.next_frame() } else { None };
    let (kind, credit, completes, payload) = match collective {
        Some((kind, credit, payload)) => {
            (kind, credit, Completion::StreamBytes(payload.len()), payload)
        }
        None => {
            let (kind, payload, ticket) = urgent.or_else(|| courier.next_bulk())?;
            (kind, courier.take_refund(), Completion::Send(ticket), payload)
        }
    };
    let header = Frame { context, len: payload.len(), credit, kind }.encode();
    Some(Outgoing { channel: Some(context), header, header_written: 0, payload, completes })
}

fn farewell(context: ContextId) -> Outgoing {
    let header = Frame { context, len: 0, credit: 0, kind: FrameKind::Farewell }.encode();
    let (payload, completes) = (SendBuf::EMPTY, Completion::Send(None));
    Outgoing { channel: None, header, header_written: 0, payload, completes }
}
