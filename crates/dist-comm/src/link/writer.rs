//! The sending direction of a link: writes frames to the transport, one from each ready channel in
//! turn.
//!
//! Headers and short payloads are *staged* first: copied one after another, so that one write takes
//! them all. A long payload is written from where it lies, behind what is staged.

use std::collections::VecDeque;

use super::frame::{Frame, FrameKind};
use super::request::RequestId;
use super::requests::Requests;
use super::sites::Sites;
use super::{Channel, Channels, SendBuf};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::ContextId;

/// Bounds one call of `flush`, so that a long send to a fast reader cannot keep the caller in it.
const MAX_WRITES: usize = 64;
/// Up to this length, copying a payload is cheaper than a system call of its own.
pub(super) const SHORT_PAYLOAD: usize = 16 << 10;
/// The same, where a write is no system call.
const TINY_PAYLOAD: usize = 512;
/// Staging ends once it has this many bytes.
pub(super) const BATCH: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Writer {
    /// Channels that may have a frame to write.
    ready: VecDeque<ContextId>,
    /// Frames that have no channel and no payload, and have yet to be written.
    bare: VecDeque<(ContextId, FrameKind)>,
    is_write_costly: bool,
    staged: Vec<u8>,
    staged_written: usize,
    long_payload: Option<(ContextId, SendBuf)>,
    /// How many bytes have ever been put into frames, and how many of them written.
    framed: u64,
    written: u64,
    /// What to record when `written` reaches each position.
    completions: VecDeque<(u64, ContextId, OnWritten)>,
}

enum OnWritten {
    StreamBytes(usize),
    Send(RequestId),
}

/// The rest of a link, as its writer needs it.
pub(super) struct WriteContext<'a> {
    pub channels: &'a mut Channels,
    pub sites: &'a mut Sites,
    pub requests: &'a mut Requests,
}

impl Writer {
    #[inline]
    pub(super) fn mark_ready(&mut self, context: ContextId, channel: &mut Channel) {
        if !std::mem::replace(&mut channel.is_ready, true) {
            self.ready.push_back(context);
        }
    }

    pub(super) fn queue_bare(&mut self, context: ContextId, kind: FrameKind) {
        if !self.bare.contains(&(context, kind)) {
            self.bare.push_back((context, kind));
        }
    }

    /// Whether frames have been made that are not yet written whole.
    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        self.written < self.framed
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.ready.is_empty() && self.bare.is_empty() && !self.is_blocked()
    }

    /// Makes the frames to write next, unless some are left over. Returns whether there are any.
    pub(super) fn has_output(&mut self, link: &mut WriteContext<'_>) -> bool {
        if self.is_blocked() {
            return true;
        }
        (self.staged_written, self.long_payload) = (0, None);
        self.staged.clear();
        while let Some((context, kind)) = self.bare.pop_front() {
            self.stage(Frame { context, len: 0, credit: 0, kind }, SendBuf::EMPTY);
        }
        while self.long_payload.is_none()
            && self.staged.len() < BATCH
            && let Some(context) = self.ready.pop_front()
        {
            let Some(channel) = link.channels.get_mut(&context) else { continue };
            let next = next_frame(context, channel, link.requests, link.sites);
            channel.is_ready = next.is_some();
            if let Some((frame, payload, completes)) = next {
                self.stage(frame, payload);
                self.completions.extend(completes.map(|it| (self.framed, context, it)));
                self.ready.push_back(context);
            }
        }
        self.is_blocked()
    }

    fn stage(&mut self, frame: Frame, payload: SendBuf) {
        let header = frame.encode();
        let header = bytemuck::bytes_of(&header);
        self.framed += (header.len() + payload.len()) as u64;
        self.staged.extend_from_slice(header);
        if payload.len() <= if self.is_write_costly { SHORT_PAYLOAD } else { TINY_PAYLOAD } {
            self.staged.extend_from_slice(payload.bytes());
        } else {
            self.long_payload = Some((frame.context, payload));
        }
    }

    /// Writes until the transport is full, nothing is left, or [`MAX_WRITES`] have been made.
    pub(super) fn flush(&mut self, transport: &mut dyn Transport, link: &mut WriteContext<'_>) {
        let mut writes = 0;
        self.is_write_costly = transport.is_write_costly();
        while self.has_output(link) && writes < MAX_WRITES {
            writes += 1;
            let staged = &self.staged[self.staged_written..];
            let payload = self.long_payload.as_mut().map(|(_, payload)| payload);
            let body = payload.as_ref().map_or(&[][..], |it| it.bytes());
            // An idle sender helps by copying its payload out. One that has receives under way has
            // copying of its own to do, and leaves this to the peer. But a loan waits for that peer, which a
            // deadline might not allow.
            let requests = &link.requests;
            let written =
                if !body.is_empty() && requests.has_receives() && !requests.has_deadlines() {
                    transport.write_or_lend(staged, body)
                } else {
                    transport.write(staged, body)
                };
            if written == 0 {
                return;
            }
            activity::mark_wakeup();
            payload.map(|payload| payload.take(written.saturating_sub(staged.len())));
            self.staged_written += written.min(staged.len());
            self.written += written as u64;
            while let Some((_, context, completes)) =
                self.completions.pop_front_if(|(end, ..)| *end <= self.written)
            {
                match completes {
                    OnWritten::Send(send) => link.requests.succeed(send),
                    OnWritten::StreamBytes(len) => {
                        if let Some(channel) = link.channels.get_mut(&context) {
                            channel.stream.state.sent += len as u64;
                        }
                    }
                }
            }
            if self.is_blocked() {
                return;
            }
        }
    }

    /// Lets go of the buffers of `context`, and will complete none of its sends. A payload whose header
    /// is staged is copied, since the peer expects it before the next header. Returns whether there was
    /// one, which the transport may have lent.
    #[must_use]
    pub(super) fn release_buffers(&mut self, context: ContextId) -> bool {
        let payload = self.long_payload.take_if(|(other, _)| *other == context);
        let payload = payload.filter(|(_, payload)| payload.len() > 0);
        payload.iter().for_each(|(_, payload)| self.staged.extend_from_slice(payload.bytes()));
        self.completions
            .retain(|(_, other, it)| *other != context || !matches!(it, OnWritten::Send(_)));
        payload.is_some()
    }
}

/// A channel's short frames go first, then its collectives' bytes, then its rendezvous data.
fn next_frame(
    context: ContextId,
    Channel { stream, messages, .. }: &mut Channel,
    requests: &mut Requests,
    sites: &mut Sites,
) -> Option<(Frame, SendBuf, Option<OnWritten>)> {
    let urgent = messages.next_urgent(requests, sites);
    let collective = if urgent.is_none() { stream.next_frame() } else { None };
    let (kind, credit, completes, payload) = match collective {
        Some((kind, credit, payload)) => {
            (kind, credit, Some(OnWritten::StreamBytes(payload.len())), payload)
        }
        None => {
            let (kind, payload, send) = urgent.or_else(|| messages.next_bulk())?;
            (kind, messages.return_credit(), send.map(OnWritten::Send), payload)
        }
    };
    Some((Frame { context, len: payload.len(), credit, kind }, payload, completes))
}
