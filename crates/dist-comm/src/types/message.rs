//! How a receive selects its message, and what it learns about the message.

/// Describes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its number of elements.
    pub count: usize,
    /// Its length in bytes, which a probe's caller needs if it does not know the elements' type.
    pub bytes: usize,
}

/// In place of a rank: a send to it, and a receive or probe from it, succeed at once and move nothing.
/// It spares the ranks at the edge of a grid their special cases. The [`Status`] has this as its source,
/// and a count of 0.
///
/// It is a number that no slip of arithmetic gives: `rank - 1` on rank 0 is still refused.
#[doc(alias = "MPI_PROC_NULL")]
pub const NULL_PEER: usize = usize::MAX / 3;

/// Which message a receive or probe waits for. `None` is a wildcard.
#[derive(Clone, Copy)]
pub(crate) struct RecvSpec {
    pub source: Option<usize>,
    pub tag: Option<u32>,
}

impl Status {
    #[inline]
    pub(crate) fn of_null_peer(tag: Option<u32>) -> Self {
        Self { source: NULL_PEER, tag: tag.unwrap_or(0), count: 0, bytes: 0 }
    }
}
