//! Reductions along a chain, in which only neighbours in rank order talk. They serve ranks that are
//! cabled as a ring, and the ascending order on any ranks.
//!
//! A block travels from the first rank to the last. To keep the tree order, it travels as the
//! values of the complete subtrees over the ranks so far, one for each set bit in the number of
//! those ranks. The result returns over the same cables, in the direction that would otherwise be
//! idle.

use std::ops::Range;

use crate::backend::Parts;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule, Span};

#[derive(Clone, Copy)]
pub(crate) struct Chain {
    pub size: usize,
    /// The most elements in one block.
    pub chunk: usize,
    /// Whether to fold from left to right. If so, a single partial result travels instead of the
    /// subtrees.
    pub is_ascending: bool,
}

impl Chain {
    /// With a root, the other ranks' buffers stay as they are.
    pub(crate) fn reduce(self, count: usize, root: Option<usize>) -> Schedule<'static> {
        let generate = move |index, block: &mut Block| {
            let data = Area::Output.at(piece(0..count, index, self.chunk));
            let wanted_by = root.map_or(0..self.size, |root| root..root + 1);
            self.round_trip(block, data, data, wanted_by);
        };
        let blocks = count.div_ceil(self.chunk);
        self.deepen(Schedule::new(blocks, root.is_none() && count > 0, generate))
    }

    /// `parts` is in bytes, of elements of `element_size`.
    pub(crate) fn reduce_scatter(self, parts: &Parts, element_size: usize) -> Schedule<'_> {
        let generate = move |index: usize, block: &mut Block| {
            let (owner, round) = (index % self.size, index / self.size);
            let part = parts.elements(owner, element_size);
            let own = Area::Input.at(piece(part, round, self.chunk));
            let target = Span { area: Area::Output, start: round * self.chunk, len: own.len };
            self.round_trip(block, own, target, owner..owner + 1);
        };
        let blocks = self.size * (parts.longest() / element_size).div_ceil(self.chunk);
        self.deepen(Schedule::new(blocks, false, generate))
    }

    pub(crate) fn scan(self, count: usize, is_inclusive: bool) -> Schedule<'static> {
        let generate = move |index, block: &mut Block| {
            let data = Area::Output.at(piece(0..count, index, self.chunk));
            let mut prefix = self.forward(block, data);
            if block.rank > 0 {
                prefix.extend(is_inclusive.then_some(data));
                block.next_stage();
                finish(block, &prefix, data);
            }
            block.stage = self.size;
        };
        self.deepen(Schedule::new(count.div_ceil(self.chunk), false, generate))
    }

    /// Each stage uses one cable, so keeping every cable busy takes a block in each stage.
    fn deepen(self, schedule: Schedule<'_>) -> Schedule<'_> {
        Schedule { depth: 2 * self.size, ..schedule }
    }

    /// Reduces every rank's `own` on the way up the chain, and on the way back leaves the result in
    /// the `target` of the ranks `wanted_by`.
    fn round_trip(self, block: &mut Block, own: Span, target: Span, wanted_by: Range<usize>) {
        let (rank, last) = (block.rank, self.size - 1);
        let mut subtrees = self.forward(block, own);
        if rank >= wanted_by.start {
            let result = if wanted_by.contains(&rank) { target } else { block.scratch(1, own.len) };
            if rank == last {
                subtrees.push(own);
                finish(block, &subtrees, result);
            } else {
                block.stage = 2 * last - rank - 1;
                block.receive(rank + 1, result);
                block.next_stage();
            }
            if rank > wanted_by.start {
                block.send(rank - 1, result);
            }
        }
        block.stage = 2 * last;
    }

    /// In stage `r`, rank `r` sends rank `r + 1` the subtrees over the ranks up to itself. Returns
    /// the subtrees over the ranks before this one, in order, and leaves `block` in this rank's
    /// stage.
    fn forward(self, block: &mut Block, own: Span) -> Vec<Span> {
        let rank = block.rank;
        block.stage = rank.saturating_sub(1);
        let receive = |leaves| block.receive_subtree(rank - 1, leaves, own.len);
        let before: Vec<_> = self.subtrees(rank).map(receive).collect();
        block.stage = rank;
        if rank + 1 < self.size {
            let (kept, merged) = before.split_at(self.subtrees(rank + 1).count() - 1);
            let newest = merged.iter().rfold(own, |right, &left| block.combine(left, right));
            kept.iter().chain([&newest]).for_each(|&subtree| block.send(rank + 1, subtree));
        }
        before
    }

    /// How many leaves each subtree over the first `ranks` ranks has, from left to right.
    fn subtrees(self, ranks: usize) -> impl Iterator<Item = usize> {
        let bits = (0..usize::BITS).rev().map(move |bit| ranks & 1 << bit);
        let sizes =
            bits.filter(move |_| !self.is_ascending).chain(self.is_ascending.then_some(ranks));
        sizes.filter(|&leaves| leaves > 0)
    }
}

/// Reduces `subtrees` to a final result. Their sizes are falling powers of two, perhaps followed by
/// one more rank, and the pairwise tree combines such a list from the right.
fn finish(block: &mut Block, subtrees: &[Span], into: Span) {
    let right =
        subtrees[1..].iter().rev().copied().reduce(|right, left| block.combine(left, right));
    block.reduce(subtrees[0], right, into, true);
}
