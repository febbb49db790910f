//! The format of the header that precedes every payload on a link.

use bytemuck::{Pod, Zeroable};

use super::sites::MAX_PATH;
use super::{Envelope, Key, LinkError, require};
use crate::types::{ContextId, Fingerprint};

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
    Eager(Eager),
    /// Request to send: announces a message whose data stays for now with the request `send`.
    Rts {
        envelope: Envelope,
        send: u32,
    },
    /// Clear to send: a receive has matched the RTS of `send`, which the receiver knows as `message`.
    Cts {
        send: u32,
        message: u32,
    },
    /// The next piece of that message.
    Data {
        message: u32,
    },
    /// Only returns credit for eager messages.
    CreditReturn,
    /// Asks for a `Close` when the receiver closes the communicator, or at once if it already has.
    CloseQuery,
    /// The sender has closed the communicator in good order. No message of its follows on this
    /// channel.
    Close,
    /// Shows that the link still carries bytes. It belongs to no communicator.
    Heartbeat,
    /// Announces a line that sends messages. The payload is its file's path.
    Site {
        line: u32,
    },
}

/// A whole eager message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Eager {
    pub envelope: Envelope,
    /// The credit that its sender started with.
    pub window: u32,
}

/// The encoded form. It is in the host's byte order, since ranks whose byte orders differ refuse
/// each other when they join.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Header {
    kind_and_len: u64,
    context: u64,
    credit: u64,
    detail: [u64; 3],
}

/// An envelope's site shares a word with its element type, whose size is far below 2^40.
const SITE_SHIFT: u32 = 48;
const EAGER: u32 = 3;

impl Frame {
    #[inline(always)]
    pub(super) fn encode(&self) -> Header {
        let words = |Envelope { key, element, site, .. }, last| {
            let address = pair(key.tag().unwrap_or(0), key.rank().unwrap_or(0) as u32);
            [address, element | u64::from(site) << SITE_SHIFT, last]
        };
        let mut credit = self.credit;
        let (kind, detail) = match self.kind {
            FrameKind::Stream(fingerprint) => (1, bytemuck::cast(fingerprint)),
            FrameKind::WindowUpdate => (2, [0; 3]),
            FrameKind::Eager(Eager { envelope, window }) => (EAGER, words(envelope, window.into())),
            FrameKind::Rts { envelope, send } => {
                // The detail is full, and returned credit needs only half of its word.
                credit = pair(credit as u32, send);
                (4, words(envelope, envelope.bytes as u64))
            }
            FrameKind::Cts { send, message } => (5, [pair(send, message), 0, 0]),
            FrameKind::Data { message } => (6, [pair(0, message), 0, 0]),
            FrameKind::CreditReturn => (7, [0; 3]),
            FrameKind::CloseQuery => (8, [0; 3]),
            FrameKind::Close => (9, [0; 3]),
            FrameKind::Site { line } => (10, [pair(line, 0), 0, 0]),
            FrameKind::Heartbeat => (11, [0; 3]),
        };
        let (kind_and_len, context) = (pair(kind, self.len as u32), self.context.0);
        Header { kind_and_len, context, credit, detail }
    }

    pub(super) fn decode(header: Header) -> Result<Self, LinkError> {
        let Header { kind_and_len, context, mut credit, detail } = header;
        let ((kind, len), (low, high)) = (halves(kind_and_len), halves(detail[0]));
        let len = len as usize;
        let (kind, lengths) = match kind {
            1 => (FrameKind::Stream(bytemuck::cast(detail)), 1..=MAX_PAYLOAD),
            2 => (FrameKind::WindowUpdate, 0..=0),
            EAGER => (FrameKind::Eager(header.eager()), 0..=MAX_PAYLOAD),
            4 => {
                let bytes = usize::try_from(detail[2])
                    .map_err(|_| LinkError::Protocol("a message too long to address"))?;
                let (returned, send) = halves(credit);
                credit = returned.into();
                (FrameKind::Rts { envelope: header.envelope(bytes), send }, 0..=0)
            }
            5 => (FrameKind::Cts { send: low, message: high }, 0..=0),
            6 => (FrameKind::Data { message: high }, 1..=MAX_PAYLOAD),
            7 => (FrameKind::CreditReturn, 0..=0),
            8 => (FrameKind::CloseQuery, 0..=0),
            9 => (FrameKind::Close, 0..=0),
            10 => (FrameKind::Site { line: low }, 0..=MAX_PATH),
            11 => (FrameKind::Heartbeat, 0..=0),
            _ => return Err(LinkError::Protocol("a frame of unknown kind")),
        };
        require(lengths.contains(&len), "a frame of impossible length")?;
        Ok(Self { context: ContextId(context), len, credit, kind })
    }
}

impl Header {
    #[inline(always)]
    pub(super) fn of(bytes: &[u8; HEADER_LEN]) -> Self {
        bytemuck::cast(*bytes)
    }

    /// Its communicator, credit and message, if it is the usual kind. The length is not checked.
    #[inline(always)]
    pub(super) fn as_eager(&self) -> Option<(ContextId, u64, Eager)> {
        (self.kind_and_len as u32 == EAGER)
            .then(|| (ContextId(self.context), self.credit, self.eager()))
    }

    #[inline(always)]
    fn eager(&self) -> Eager {
        let (_, len) = halves(self.kind_and_len);
        Eager { envelope: self.envelope(len as usize), window: self.detail[2] as u32 }
    }

    #[inline(always)]
    fn envelope(&self, bytes: usize) -> Envelope {
        let ((tag, rank), word) = (halves(self.detail[0]), self.detail[1]);
        let (element, site) = (word & ((1 << SITE_SHIFT) - 1), (word >> SITE_SHIFT) as u16);
        Envelope { key: Key::new(Some(rank as usize), Some(tag)), element, bytes, site }
    }
}

#[inline]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
