//! Messages from one process to another.
//!
//! Those from one sender that match one receive arrive in the order in which they were sent. A receive's
//! buffer may be longer than its message. A call with no tag sends tag 0, and receives any.

pub(crate) mod buffered;
mod destination;
mod message;
mod send_receive;
mod source;

use std::fmt;

pub use self::destination::Destination;
pub use self::message::{MatchedReceiveVec, Message, ReceiveFuture};
pub use self::send_receive::{
    send_receive, send_receive_into, send_receive_into_with_tags, send_receive_replace_into,
    send_receive_replace_into_with_tags, send_receive_with_tags,
};
pub use self::source::Source;
use crate::datatype::Datatype;
use crate::handle::ANY;
use crate::{Count, Rank, Tag};

/// This module's traits.
pub mod traits {
    pub use super::{Destination, MatchedReceiveVec, Source};
}

/// MPI's count for a message that is no whole number of elements.
const UNDEFINED: Count = -32766;

/// Describes a message.
#[derive(Clone, Copy)]
pub struct Status {
    source: Rank,
    tag: Tag,
    bytes: usize,
}

impl Status {
    /// That of a call which received nothing.
    pub(crate) const EMPTY: Self = Self { source: ANY, tag: ANY, bytes: 0 };

    /// `first` is the rank in distworld's communicator that MPI calls source 0.
    #[inline]
    pub(crate) fn new(status: distworld::Status, first: usize) -> Self {
        Self {
            source: (status.source - first) as Rank,
            tag: status.tag as Tag,
            bytes: status.bytes,
        }
    }

    /// The rank that sent it.
    pub fn source_rank(&self) -> Rank {
        self.source
    }

    /// Its tag.
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// How many elements of `d` it has. That is negative if it is no whole number, or too large.
    pub fn count<D: Datatype>(&self, d: D) -> Count {
        match d.typemap().size {
            0 => 0,
            size if self.bytes.is_multiple_of(size) => {
                (self.bytes / size).try_into().unwrap_or(UNDEFINED)
            }
            _ => UNDEFINED,
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status").field("source_rank", &self.source).field("tag", &self.tag).finish()
    }
}
