//! The format of the header that precedes every payload on a link.

use bytemuck::{Pod, Zeroable};

use super::{LinkError, require};
use crate::types::{ContextId, ElementType, Fingerprint};

pub(super) const HEADER_LEN: usize = size_of::<Header>();
/// A longer transfer is split into frames, so that other communicators get their turn in between.
pub(super) const MAX_PAYLOAD: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub context: ContextId,
    /// The length of the payload that follows.
    pub len: usize,
    /// In `Stream` and `WindowUpdate`, the stream position up to which this frame's receiver may
    /// send. In the other kinds, how much credit for eager messages is returned to it.
    pub credit: u64,
    pub kind: FrameKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameKind {
    /// Bytes of the collective that has this fingerprint.
    Stream(Fingerprint),
    /// Only raises the stream's limit.
    WindowUpdate,
    /// A whole eager message. `window` is the credit that its sender started with.
    Eager { tag: u32, element: ElementType, window: u32 },
    /// Request to send: announces a message whose data stays with the sender for now.
    Rts { tag: u32, element: ElementType, bytes: u64, id: u32 },
    /// Clear to send: a receive has matched the RTS with this `id`.
    Cts { id: u32 },
    /// The next piece of the message whose CTS had this `id`.
    Data { id: u32 },
    /// Only returns credit for eager messages.
    CreditReturn,
    /// Asks for a `Close` when the receiver closes the communicator, or at once if it already has.
    CloseQuery,
    /// The sender has closed the communicator in good order. No message of its follows on this
    /// channel.
    Close,
}

/// The encoded form. It is in the host's byte order, since ranks whose byte orders differ refuse
/// each other when they join.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    kind: u32,
    len: u32,
    context: u64,
    credit: u64,
    detail: [u64; 3],
}

impl Frame {
    pub(super) fn encode(&self) -> [u8; HEADER_LEN] {
        let (kind, detail) = match self.kind {
            FrameKind::Stream(fingerprint) => (1, bytemuck::cast(fingerprint)),
            FrameKind::WindowUpdate => (2, [0; 3]),
            FrameKind::Eager { tag, element, window } => {
                (3, [pair(tag, window), element.encode(), 0])
            }
            FrameKind::Rts { tag, element, bytes, id } => {
                (4, [pair(tag, id), element.encode(), bytes])
            }
            FrameKind::Cts { id } => (5, [pair(0, id), 0, 0]),
            FrameKind::Data { id } => (6, [pair(0, id), 0, 0]),
            FrameKind::CreditReturn => (7, [0; 3]),
            FrameKind::CloseQuery => (8, [0; 3]),
            FrameKind::Close => (9, [0; 3]),
        };
        let (len, context, credit) = (self.len as u32, self.context.0, self.credit);
        bytemuck::cast(Header { kind, len, context, credit, detail })
    }

    pub(super) fn decode(bytes: &[u8; HEADER_LEN]) -> Result<Self, LinkError> {
        let Header { kind, len, context, credit, detail } = bytemuck::cast(*bytes);
        let (tag, id, element) =
            (detail[0] as u32, (detail[0] >> 32) as u32, ElementType::decode(detail[1]));
        let (kind, lengths) = match kind {
            1 => (FrameKind::Stream(bytemuck::cast(detail)), 1..=MAX_PAYLOAD),
            2 => (FrameKind::WindowUpdate, 0..=0),
            3 => (FrameKind::Eager { tag, element, window: id }, 0..=MAX_PAYLOAD),
            4 => (FrameKind::Rts { tag, element, bytes: detail[2], id }, 0..=0),
            5 => (FrameKind::Cts { id }, 0..=0),
            6 => (FrameKind::Data { id }, 0..=MAX_PAYLOAD),
            7 => (FrameKind::CreditReturn, 0..=0),
            8 => (FrameKind::CloseQuery, 0..=0),
            9 => (FrameKind::Close, 0..=0),
            _ => return Err(LinkError::Protocol("a frame of unknown kind")),
        };
        require(lengths.contains(&(len as usize)), "a frame of impossible length")?;
        Ok(Self { context: ContextId(context), len: len as usize, credit, kind })
    }
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
