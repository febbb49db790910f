//! What a message is matched by, and what a receive learns of it before its bytes.

use crate::types::{ElementType, Status};

/// A rank and a tag in one word. In a receive's key either may be a wildcard, whose bits are all zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(u64);

const HAS_TAG: u64 = 1 << 32;
const TAG: u64 = 2 * HAS_TAG - 1;
const HAS_RANK: u64 = 1 << 63;
const RANK_SHIFT: u32 = 33;

impl Key {
    #[inline]
    pub(crate) fn new(rank: Option<usize>, tag: Option<u32>) -> Self {
        let rank = rank.map_or(0, |rank| HAS_RANK | (rank as u64) << RANK_SHIFT);
        Self(rank | tag.map_or(0, |tag| HAS_TAG | u64::from(tag)))
    }

    #[inline]
    pub(crate) fn rank(self) -> Option<usize> {
        (self.0 & HAS_RANK != 0).then_some(((self.0 & !HAS_RANK) >> RANK_SHIFT) as usize)
    }

    #[inline]
    pub(crate) fn tag(self) -> Option<u32> {
        (self.0 & HAS_TAG != 0).then_some(self.0 as u32)
    }

    /// Which parts are no wildcard, as a number below 4: 1 for the tag, and 2 for the rank.
    #[inline]
    pub(super) fn pattern(self) -> u8 {
        u8::from(self.0 & HAS_TAG != 0) | u8::from(self.0 & HAS_RANK != 0) << 1
    }

    /// This key, with wildcards where `pattern` has them.
    #[inline]
    pub(super) fn under(self, pattern: u8) -> Self {
        let (tag, rank) =
            (if pattern & 1 == 0 { 0 } else { TAG }, if pattern & 2 == 0 { 0 } else { !TAG });
        Self(self.0 & (tag | rank))
    }

    #[inline]
    pub(super) fn accepts(self, message: Self) -> bool {
        message == self || message.under(self.pattern()) == self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The sender's rank, and the tag.
    pub key: Key,
    /// An encoded [`ElementType`].
    pub element: u64,
    pub bytes: usize,
    /// The number by which the link knows the line that sent it: see `sites`.
    pub site: u16,
}

impl Envelope {
    #[inline]
    pub(crate) fn status(&self) -> Status {
        let count = self.bytes.checked_div(ElementType::decode(self.element).size).unwrap_or(0);
        let (source, tag) = (self.key.rank().unwrap_or(0), self.key.tag().unwrap_or(0));
        Status { source, tag, count, bytes: self.bytes }
    }
}
