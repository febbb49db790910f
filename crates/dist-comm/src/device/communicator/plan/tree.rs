//! Which ranks combine their partial results, and which part of a result each of them holds.
//!
//! The data is cut into a power of two of *stripes*. The partial result of a subtree of ranks is
//! spread over the ranks of its first full subtree, each of which holds a *share*: a run of stripes.
//! So when two equal subtrees merge, each rank gives half of its share to one partner. When a
//! smaller one merges into a larger, its ranks hand over all that they hold.

use std::ops::Range;

use crate::reduce::left_subtree;

/// The pairwise tree over the ranks of a communicator.
#[derive(Clone, Copy)]
pub(super) struct Tree {
    pub size: usize,
    /// The most merges between a rank and the root.
    pub depth: usize,
}

/// A node of the tree, as one rank sees it: the ranks of its own subtree, and of the other.
pub(super) struct Merge {
    pub ours: Range<usize>,
    pub theirs: Range<usize>,
}

impl Tree {
    pub(super) fn new(size: usize) -> Self {
        Self { size, depth: size.next_power_of_two().ilog2() as usize }
    }

    pub(super) fn stripes(self) -> usize {
        1 << self.depth
    }

    /// The merges above `rank`, from the root down.
    pub(super) fn merges(self, rank: usize) -> Vec<Merge> {
        let (mut merges, mut ranks) = (Vec::new(), 0..self.size);
        while ranks.len() > 1 {
            let middle = ranks.start + left_subtree(ranks.len());
            let (left, right) = (ranks.start..middle, middle..ranks.end);
            let (ours, theirs) = if rank < middle { (left, right) } else { (right, left) };
            ranks = ours.clone();
            merges.push(Merge { ours, theirs });
        }
        merges
    }

    /// The stripes that `rank` holds of the partial result of the subtree `ranks`.
    pub(super) fn share(self, ranks: &Range<usize>, rank: usize) -> Range<usize> {
        let (index, holders) = (rank - ranks.start, holders(ranks));
        let first = self.reverse(index);
        first..first + if index < holders { self.stripes() / holders } else { 0 }
    }

    /// Reverses the bits of an index, which maps a rank to the first stripe of its share and back.
    /// The lowest bit of a rank decides its first merge, and so which half of the stripes it keeps.
    pub(super) fn reverse(self, index: usize) -> usize {
        index.reverse_bits().unbounded_shr(usize::BITS - self.depth as u32)
    }

    /// How many of the stripes before this one are the [`reverse`](Self::reverse) of a rank.
    pub(super) fn ranks_before(self, stripe: usize) -> usize {
        // Each set bit of `stripe` stands for an aligned run of stripes, whose ranks are evenly spaced.
        let bits = (0..=self.depth).filter(|bit| stripe >> bit & 1 == 1);
        let ranks = |bit: usize| {
            let first = self.reverse(stripe >> (bit + 1) << (bit + 1));
            self.size.saturating_sub(first).div_ceil(self.stripes() >> bit)
        };
        bits.map(ranks).sum()
    }

    /// The first rank of each full subtree that is part of no larger one. Every other rank has
    /// shares as long as those of one of these.
    pub(super) fn leaders(self) -> impl Iterator<Item = usize> {
        let bits = (0..=self.depth).filter(move |bit| self.size >> bit & 1 == 1);
        bits.map(move |bit| self.size >> (bit + 1) << (bit + 1))
    }
}

impl Merge {
    pub(super) fn both(&self) -> Range<usize> {
        self.ours.start.min(self.theirs.start)..self.ours.end.max(self.theirs.end)
    }

    /// The ranks of the other subtree whose shares overlap that of `rank`.
    pub(super) fn partners(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let (index, ours, theirs) =
            (rank - self.ours.start, holders(&self.ours), holders(&self.theirs));
        let (step, end) = (ours.min(theirs), if index < ours { theirs } else { 0 });
        (self.theirs.start + index % step..self.theirs.start + end).step_by(step)
    }
}

fn holders(ranks: &Range<usize>) -> usize {
    1 << ranks.len().ilog2()
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
