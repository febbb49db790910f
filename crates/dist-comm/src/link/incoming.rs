//! A message on the receiving side: from the arrival of its envelope until a receive has all its bytes.

use super::queue::Entry;
use super::{Envelope, LinkError, RequestId};
use crate::types::{ContextId, ProcessId};

/// A message of up to this many bytes needs no allocation of its own.
const SHORT: usize = 24;

/// A message that this process knows of, and that no receive has finished taking.
pub(super) struct Message {
    pub context: ContextId,
    pub from: ProcessId,
    pub envelope: Envelope,
    /// When it arrived, beside all others.
    pub order: u64,
    /// Whether its sender gets credit back when it has been received.
    pub holds_credit: bool,
    pub body: Body,
}

/// Where a message's bytes are.
pub(super) enum Body {
    Short([u8; SHORT]),
    /// The first `filled` have come. `data` is empty until there are any. If a receive matches before the
    /// rest have, it gets them all at the end, so that one which is dropped again has cost no copy.
    Buffered {
        data: Vec<u8>,
        filled: usize,
        receive: Option<RequestId>,
    },
    /// The first `filled` are in the buffer of its receive.
    Receiving {
        receive: RequestId,
        filled: usize,
    },
    /// With the sender's request of this id, which has sent an RTS.
    Announced {
        send: u32,
    },
    /// With a synchronous send of this process.
    Local {
        send: RequestId,
    },
    /// They will never all come.
    Lost(LinkError),
}

/// What a match obliges this process to tell the message's sender.
#[must_use]
pub(super) enum Reply {
    None,
    /// An eager message of this length has been received, so its credit can be returned.
    Credit(ProcessId, usize),
    Cts {
        to: ProcessId,
        send: u32,
        message: u32,
    },
}

/// A message that a matched probe has taken out of the unexpected queue.
pub(crate) struct Claim {
    pub(super) message: u32,
    /// Tells the message from a later one with its id, should its communicator close meanwhile.
    pub(super) order: u64,
}

impl Body {
    /// For a message none of whose bytes have come.
    pub(super) const EMPTY: Self = Self::Buffered { data: Vec::new(), filled: 0, receive: None };

    #[inline]
    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        let mut short = [0; SHORT];
        match short.get_mut(..bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => {
                return Self::Buffered { data: bytes.to_vec(), filled: bytes.len(), receive: None };
            }
        }
        Self::Short(short)
    }

    /// The receive that waits for the rest of it.
    pub(super) fn receive(&self) -> Option<RequestId> {
        match *self {
            Self::Buffered { receive, .. } => receive,
            Self::Receiving { receive, .. } => Some(receive),
            _ => None,
        }
    }
}

impl Message {
    pub(super) fn entry(&self, id: u32) -> Entry {
        Entry { key: self.envelope.key, order: self.order, id }
    }

    pub(super) fn credit(&self) -> Reply {
        if self.holds_credit { Reply::Credit(self.from, self.envelope.bytes) } else { Reply::None }
    }
}
