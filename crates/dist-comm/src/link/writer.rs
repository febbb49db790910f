//! The sending direction of a link: writes frames to the transport, one from each ready channel in
//! turn.

use std::collections::VecDeque;

use super::frame::{Frame, FrameKind, HEADER_LEN};
use super::matcher::{AbortReason, Matcher, Outcome, RequestId};
use super::{Channel, Channels, SendBuf};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::ContextId;

/// Bounds one call of `flush`, so that a long send to a fast reader cannot keep the caller in it.
const MAX_FRAMES: usize = 64;

#[derive(Default)]
pub(super) struct Writer {
    /// Channels that may have a frame to write.
    ready: VecDeque<ContextId>,
    current: Option<Outgoing>,
    /// A copy of the rest of a frame that was partly written when its communicator closed. The peer
    /// still expects those bytes before the next header.
    partial_frame: Vec<u8>,
    /// Closed communicators for which a `Close` frame has yet to be written.
    closes: VecDeque<ContextId>,
}

struct Outgoing {
    /// The channel that the frame came from. A `Close` has none, so `Writer::close` never drops it.
    channel: Option<ContextId>,
    header: [u8; HEADER_LEN],
    header_written: usize,
    payload: SendBuf,
    completes: OnWritten,
}

/// What to record once a frame has been written whole.
enum OnWritten {
    StreamBytes(usize),
    Send(Option<RequestId>),
}

impl Writer {
    pub(super) fn mark_ready(&mut self, context: ContextId, channel: &mut Channel) {
        if !std::mem::replace(&mut channel.is_ready, true) {
            self.ready.push_back(context);
        }
    }

    pub(super) fn queue_close(&mut self, context: ContextId) {
        if !self.closes.contains(&context) {
            self.closes.push_back(context);
        }
    }

    /// Whether a frame has been picked and is not yet written whole.
    pub(super) fn is_blocked(&self) -> bool {
        self.current.is_some() || !self.partial_frame.is_empty()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.ready.is_empty() && self.closes.is_empty() && !self.is_blocked()
    }

    /// Picks the frame to write next, unless one is picked already. Returns whether there is one.
    pub(super) fn has_output(&mut self, channels: &mut Channels) -> bool {
        if self.current.is_none() {
            self.current = self.closes.pop_front().map(close_frame);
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

    /// Writes until the transport is full, nothing is left, or [`MAX_FRAMES`] have been written.
    pub(super) fn flush(
        &mut self,
        transport: &mut dyn Transport,
        channels: &mut Channels,
        matcher: &mut Matcher,
    ) {
        if !self.partial_frame.is_empty() {
            let written = transport.write(&[], &self.partial_frame);
            self.partial_frame.drain(..written);
        }
        let mut frames = 0;
        while self.partial_frame.is_empty()
            && self.has_output(channels)
            && frames < MAX_FRAMES
            && let Some(frame) = &mut self.current
        {
            frames += 1;
            let header = &frame.header[frame.header_written..];
            let written = transport.write(header, frame.payload.bytes());
            if written > 0 {
                activity::mark_wakeup();
            }
            frame.payload.take(written.saturating_sub(header.len()));
            frame.header_written += written.min(header.len());
            if frame.header_written < HEADER_LEN || frame.payload.len() > 0 {
                return;
            }
            match frame.completes {
                OnWritten::StreamBytes(len) => {
                    if let Some(channel) = frame.channel.and_then(|id| channels.get_mut(&id)) {
                        channel.stream.state.sent += len as u64;
                    }
                }
                OnWritten::Send(Some(request)) => matcher.complete(request, Outcome::Sent),
                OnWritten::Send(None) => {}
            }
            self.current = None;
        }
    }

    /// Drops the current frame if it belongs to `context`, and so releases its buffer.
    pub(super) fn close(&mut self, context: ContextId) {
        if let Some(frame) = self.current.take_if(|frame| frame.channel == Some(context))
            && frame.header_written > 0
        {
            self.partial_frame.extend_from_slice(&frame.header[frame.header_written..]);
            self.partial_frame.extend_from_slice(frame.payload.bytes());
        }
    }

    pub(super) fn abort(&mut self, reason: AbortReason, matcher: &mut Matcher) {
        let completes = std::mem::take(self).current.map(|frame| frame.completes);
        if let Some(OnWritten::Send(Some(request))) = completes {
            matcher.abort(request, reason);
        }
    }
}

/// A channel's short frames go first, then its collectives' bytes, then its rendezvous data.
fn next_frame(context: ContextId, channel: &mut Channel) -> Option<Outgoing> {
    let Channel { stream, messages, .. } = channel;
    let urgent = messages.next_urgent();
    let collective = if urgent.is_none() { stream.next_frame() } else { None };
    let (kind, credit, completes, payload) = match collective {
        Some((kind, credit, payload)) => {
            (kind, credit, OnWritten::StreamBytes(payload.len()), payload)
        }
        None => {
            let (kind, payload, request) = urgent.or_else(|| messages.next_bulk())?;
            (kind, messages.return_credit(), OnWritten::Send(request), payload)
        }
    };
    let header = Frame { context, len: payload.len(), credit, kind }.encode();
    Some(Outgoing { channel: Some(context), header, header_written: 0, payload, completes })
}

fn close_frame(context: ContextId) -> Outgoing {
    let header = Frame { context, len: 0, credit: 0, kind: FrameKind::Close }.encode();
    let (payload, completes) = (SendBuf::EMPTY, OnWritten::Send(None));
    Outgoing { channel: None, header, header_written: 0, payload, completes }
}
