//! Reductions in which only neighbours in rank order talk, for ranks that are cabled as a ring.
//!
//! A block travels from the first rank to the last as the folded subtrees of the ranks so far, one
//! for each bit of their number, so the tree order holds. Results return over the same cables, in
//! the direction that is otherwise idle.

use std::ops::Range;

use crate::backend::Parts;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule, Span};

#[derive(Clone, Copy)]
pub(crate) struct Relay {
    pub size: usize,
    /// The most elements in one block.
    pub chunk: usize,
    /// If so, a single partial result travels.
    pub is_order_free: bool,
}

impl Relay {
    /// With a root, the other ranks' buffers stay as they are.
    pub(crate) fn reduce(self, count: usize, root: Option<usize>) -> Schedule<'static> {
        let write = move |index, block: &mut Block| {
            let data = Area::Output.at(piece(0..count, index, self.chunk));
            let wanted_by = root.map_or(0..self.size, |root| root..root + 1);
            self.there_and_back(block, data, data, wanted_by);
        };
        self.schedule(count.div_ceil(self.chunk), root.is_none() && count > 0, write)
    }

    /// `parts` is in bytes, of elements of `element_size`.
    pub(crate) fn reduce_scatter(self, parts: &Parts, element_size: usize) -> Schedule<'_> {
        let write = move |index: usize, block: &mut Block| {
            let (owner, round) = (index % self.size, index / self.size);
            let part = parts.elements(owner, element_size);
            let own = Area::Input.at(piece(part, round, self.chunk));
            let target = Span { area: Area::Output, start: round * self.chunk, len: own.len };
            self.there_and_back(block, own, target, owner..owner + 1);
        };
        self.schedule(
            self.size * (parts.longest() / element_size).div_ceil(self.chunk),
            false,
            write,
        )
    }

    pub(crate) fn scan(self, count: usize, is_inclusive: bool) -> Schedule<'static> {
        let write = move |index, block: &mut Block| {
            let data = Area::Output.at(piece(0..count, index, self.chunk));
            let mut prefix = self.pass_on(block, data);
            if block.rank > 0 {
                prefix.extend(is_inclusive.then_some(data));
                block.next_stage();
                finish(block, &prefix, data);
            }
            block.stage = self.size;
        };
        self.schedule(count.div_ceil(self.chunk), false, write)
    }

    /// A block for each stage keeps every cable busy.
    fn schedule<'a>(
        self,
        blocks: usize,
        hears_everyone: bool,
        write: impl Fn(usize, &mut Block) + Send + Sync + 'a,
    ) -> Schedule<'a> {
        Schedule { blocks, under_way: 2 * self.size, hears_everyone, write: Box::new(write) }
    }

    /// Folds every rank's `own`, and leaves the result in the `target` of the ranks `wanted_by`.
    fn there_and_back(self, block: &mut Block, own: Span, target: Span, wanted_by: Range<usize>) {
        let (rank, last) = (block.rank, self.size - 1);
        let mut subtrees = self.pass_on(block, own);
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

    /// In stage `r`, rank `r` hands rank `r + 1` the subtrees of the ranks up to itself. Returns
    /// those of the ranks before this one, in order, and stays in this rank's stage.
    fn pass_on(self, block: &mut Block, own: Span) -> Vec<Span> {
        let rank = block.rank;
        block.stage = rank.saturating_sub(1);
        let receive = |leaves| block.receive_fold(rank - 1, leaves, own.len);
        let before: Vec<_> = self.subtrees(rank).map(receive).collect();
        block.stage = rank;
        if rank + 1 < self.size {
            let (kept, merged) = before.split_at(self.subtrees(rank + 1).count() - 1);
            let newest = merged.iter().rfold(own, |right, &left| block.combine(left, right));
            kept.iter().chain([&newest]).for_each(|&subtree| block.send(rank + 1, subtree));
        }
        before
    }

    /// The sizes of the pieces in which the first `ranks` ranks travel.
    fn subtrees(self, ranks: usize) -> impl Iterator<Item = usize> {
        let bits = (0..usize::BITS).rev().map(move |bit| ranks & 1 << bit);
        let sizes =
            bits.filter(move |_| !self.is_order_free).chain(self.is_order_free.then_some(ranks));
        sizes.filter(|&leaves| leaves > 0)
    }
}

/// The tree over falling powers of two, and then one more rank, folds from the right.
fn finish(block: &mut Block, subtrees: &[Span], into: Span) {
    let right =
        subtrees[1..].iter().rev().copied().reduce(|right, left| block.combine(left, right));
    block.fold(subtrees[0], right, into, true);
}
