//! A collective, described in bytes. The API has checked that its lengths fit together.

use std::ops::Range;

use super::subtrees::{Forest, Values};
use super::{Input, Output, ReduceBuffers, SegmentSlice};
use crate::reduce::Reducer;
use crate::types::ErrorKind;

pub(crate) enum Collective<'a> {
    Barrier,
    Broadcast {
        data: &'a mut [u8],
        root: usize,
    },
    /// With no root, every rank gets the result.
    Reduce {
        data: ReduceBuffers<'a>,
        reducer: Reducer<'a>,
        root: Option<usize>,
    },
    /// `parts` divides `input`.
    ReduceScatter {
        input: Input<'a>,
        output: &'a mut [u8],
        parts: Parts,
        reducer: Reducer<'a>,
    },
    Scan {
        data: ReduceBuffers<'a>,
        reducer: Reducer<'a>,
        is_inclusive: bool,
    },
    /// `parts` divides `output`. With an empty `input`, this rank's part is in `output` already.
    AllGather {
        input: &'a [u8],
        output: Output<'a>,
        parts: Parts,
    },
    /// Each rank sends each other a part, maybe an empty one: all-to-all, gather and scatter.
    Exchange {
        input: Input<'a>,
        sends: Parts,
        output: Output<'a>,
        receives: Parts,
        /// The longest part that any rank sends. With variable counts no rank knows it at first; the
        /// check of the counts finds it, before a backend sees the exchange.
        longest: Option<usize>,
    },
    /// Memory that peers can read. A backend that has none leaves `slice` empty.
    Allocate {
        len: usize,
        slice: &'a mut Option<Result<SegmentSlice, ErrorKind>>,
    },
    /// A backend never sees this, only the collectives that it is made of.
    Compound(Box<Compound<'a>>),
}

/// A reduction that is made of several collectives.
pub(crate) enum Compound<'a> {
    /// With `parts`, which divides a value in its raw form, each rank gets only its part of the result.
    Subtrees {
        forest: Forest,
        values: Values<'a>,
        parts: Option<Parts>,
        output: &'a mut [u8],
        reducer: Reducer<'a>,
    },
    /// Each side of an intercommunicator gets the other's reduction. There is a reducer for each side.
    Across { data: &'a mut [u8], reducers: [Reducer<'a>; 2] },
}

/// A buffer divided among the ranks.
#[derive(Clone, Debug)]
pub(crate) enum Parts {
    Even(usize),
    /// All of it belongs to one rank.
    Only {
        rank: usize,
        len: usize,
    },
    /// Where each rank's part lies: in any order, maybe with gaps, and apart if they are written.
    Ranges(Vec<Range<usize>>),
}

impl Parts {
    pub(crate) const NONE: Self = Self::Even(0);

    /// Parts that lie one after another.
    pub(crate) fn of_lengths(lengths: impl Iterator<Item = usize>) -> Self {
        let ranges = lengths.scan(0, |end, len| {
            *end += len;
            Some(*end - len..*end)
        });
        Self::Ranges(ranges.collect())
    }

    /// [`of`](Self::of), counted in elements rather than bytes.
    pub(crate) fn elements(&self, rank: usize, element_size: usize) -> Range<usize> {
        let bytes = self.of(rank);
        bytes.start / element_size..bytes.end / element_size
    }

    #[inline]
    pub(crate) fn of(&self, rank: usize) -> Range<usize> {
        match *self {
            Self::Even(len) => rank * len..(rank + 1) * len,
            Self::Only { rank: owner, len } => 0..if rank == owner { len } else { 0 },
            Self::Ranges(ref ranges) => ranges[rank].clone(),
        }
    }

    /// Piece number `index` of a rank's part, when parts are cut into pieces of `len`. May be empty.
    #[inline]
    pub(crate) fn piece(&self, rank: usize, index: usize, len: usize) -> Range<usize> {
        piece(self.of(rank), index, len)
    }

    pub(crate) fn are_all_filled(&self, ranks: usize) -> bool {
        (0..ranks).all(|rank| !self.of(rank).is_empty())
    }

    pub(crate) fn longest(&self) -> usize {
        match self {
            Self::Even(len) | Self::Only { len, .. } => *len,
            Self::Ranges(ranges) => ranges.iter().map(Range::len).max().unwrap_or(0),
        }
    }
}

/// Piece number `index` of `whole`, cut into pieces of `len`.
#[inline]
pub(crate) fn piece(whole: Range<usize>, index: usize, len: usize) -> Range<usize> {
    let start = (whole.start + index * len).min(whole.end);
    start..(start + len).min(whole.end)
}

/// Share number `index` of `whole`, divided into `shares` that begin at multiples of `grain`.
#[inline]
pub(crate) fn share(
    whole: Range<usize>,
    index: usize,
    shares: usize,
    grain: usize,
) -> Range<usize> {
    let len = whole.len().div_ceil(shares).next_multiple_of(grain);
    piece(whole, index, len)
}
