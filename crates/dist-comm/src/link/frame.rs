//! The header in front of everything that a data link carries.

use bytemuck::{Pod, Zeroable};

use super::LinkError;
use crate::types::{ContextId, ElementType, Fingerprint};

pub(super) const HEADER_LEN: usize = size_of::<Header>();
/// A longer transfer is cut up, so that it holds up other communicators only briefly.
pub(super) const MAX_PAYLOAD: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub context: ContextId,
    /// The length of the payload that follows.
    pub len: usize,
    /// For `Stream` and `Grant`, the stream position up to which the other side may send.
    /// For the rest, message credit handed back.
    pub credit: u64,
    pub kind: FrameKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameKind {
    /// Bytes of a collective.
    Stream(Fingerprint),
    Grant,
    /// A whole message, sent unasked. `window` is the credit that its sender started with.
    Message {
        tag: u32,
        element: ElementType,
        window: u32,
    },
    /// A message that waits at its sender.
    Offer {
        tag: u32,
        element: ElementType,
        bytes: u64,
        id: u32,
    },
    /// Asks for an offered message.
    Accept {
        id: u32,
    },
    /// A piece of an accepted message.
    Body {
        id: u32,
    },
    Refund,
    /// Asks for a `Farewell` when the communicator closes, or at once if it has.
    Inquiry,
    /// Its sender has closed the communicator in good order. Every message of its is ahead of this.
    Farewell,
}

/// In the byte order of the host: ranks that differ in it refuse each other when they join.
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
            FrameKind::Grant => (2, [0; 3]),
            FrameKind::Message { tag, element, window } => {
                (3, [pair(tag, window), element.encode(), 0])
            }
            FrameKind::Offer { tag, element, bytes, id } => {
                (4, [pair(tag, id), element.encode(), bytes])
            }
            FrameKind::Accept { id } => (5, [pair(0, id), 0, 0]),
            FrameKind::Body { id } => (6, [pair(0, id), 0, 0]),
            FrameKind::Refund => (7, [0; 3]),
            FrameKind::Inquiry => (8, [0; 3]),
            FrameKind::Farewell => (9, [0; 3]),
        };
        bytemuck::cast(Header {
            kind,
            len: self.len as u32,
            context: self.context.0,
            credit: self.credit,
            detail,
        })
    }

    pub(super) fn decode(bytes: &[u8; HEADER_LEN]) -> Result<Self, LinkError> {
        let Header { kind, len, context, credit, detail } = bytemuck::cast(*bytes);
        let (tag, id, element) =
            (detail[0] as u32, (detail[0] >> 32) as u32, ElementType::decode(detail[1]));
        let (kind, lengths) = match kind {
            1 => (FrameKind::Stream(bytemuck::cast(detail)), 1..=MAX_PAYLOAD),
            2 => (FrameKind::Grant, 0..=0),
            3 => (FrameKind::Message { tag, element, window: id }, 0..=MAX_PAYLOAD),
            4 => (FrameKind::Offer { tag, element, bytes: detail[2], id }, 0..=0),
            5 => (FrameKind::Accept { id }, 0..=0),
            6 => (FrameKind::Body { id }, 0..=MAX_PAYLOAD),
            7 => (FrameKind::Refund, 0..=0),
            8 => (FrameKind::Inquiry, 0..=0),
            9 => (FrameKind::Farewell, 0..=0),
            _ => return Err(LinkError::Protocol("a frame of unknown kind")),
        };
        if !lengths.contains(&(len as usize)) {
            return Err(LinkError::Protocol("a frame of impossible length"));
        }
        Ok(Self { context: ContextId(context), len: len as usize, credit, kind })
    }
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
