//! Reductions whose leaves are not the ranks: logical shards, or the ranks of one side.
//!
//! Each rank holds the partial results of some whole subtrees of the pairwise tree. Chunk by chunk,
//! every rank is sent its stripe of all of them, reduces the rest of the tree, and keeps or shares the result.

use std::ops::Range;

use super::collective::piece;
use super::{AnyBackend, Backend, Collective, Compound, OpResult, Parts, Slices};
use crate::reduce::{Reducer, left_subtree};
use crate::types::{Call, Group};

/// About the most that a rank stages, and is sent, for one chunk.
const SCRATCH: usize = 2 << 20;

/// Which rank holds which subtrees of the pairwise tree.
pub(crate) struct Forest {
    /// The largest subtrees that lie within one rank's leaves, in order, each with that rank.
    subtrees: Vec<(Range<usize>, usize)>,
    leaves: usize,
}

/// One rank's values: a buffer for each of its subtrees.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub buffers: &'a [&'a [u8]],
    pub are_partial: bool,
}

/// What is kept from chunk to chunk.
#[derive(Default)]
struct Scratch {
    staged: Vec<u8>,
    received: Vec<u8>,
}

/// The subtrees that lie within `run`, of the tree over `leaves`.
pub(crate) fn subtrees(leaves: usize, run: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let mut next = run.start;
    std::iter::from_fn(move || {
        let mut node = 0..leaves;
        while next < run.end && (node.start < next || node.end > run.end) {
            let middle = node.start + left_subtree(node.len());
            node = if next < middle { node.start..middle } else { middle..node.end };
        }
        (next < run.end).then(|| std::mem::replace(&mut next, node.end)..node.end)
    })
}

impl Forest {
    /// `runs` has each rank's leaves. Together they count up from 0.
    pub(crate) fn new(leaves: usize, runs: impl Iterator<Item = Range<usize>>) -> Self {
        let of_rank = |(rank, run)| subtrees(leaves, run).map(move |subtree| (subtree, rank));
        Self { subtrees: runs.enumerate().flat_map(of_rank).collect(), leaves }
    }

    /// The tree over `side`, whose ranks each hold a leaf.
    fn of_side(side: Range<usize>) -> Self {
        let leaves = side.len();
        Self {
            subtrees: side.enumerate().map(|(leaf, rank)| (leaf..leaf + 1, rank)).collect(),
            leaves,
        }
    }

    fn held_by(&self, ranks: usize) -> Vec<usize> {
        let mut counts = vec![0; ranks];
        self.subtrees.iter().for_each(|(_, rank)| counts[*rank] += 1);
        counts
    }
}

pub(super) async fn run(
    backend: &mut AnyBackend,
    group: &Group,
    call: &Call,
    work: &mut Compound<'_>,
) -> OpResult {
    match work {
        Compound::Subtrees { forest, values, parts: Some(parts), output, reducer } => {
            let (mut tree, raw) =
                (TreeReduction::new(group, call, forest, reducer), reducer.raw_size());
            let len = tree.chunk_len().div_ceil(group.size());
            for index in 0..(parts.longest() / raw).div_ceil(len).max(1) {
                let stripe = |rank| piece(parts.elements(rank, raw), index, len);
                let own = piece(0..output.len(), index, len * raw);
                tree.reduce_stripes(backend, *values, stripe, &mut output[own]).await?;
            }
        }
        Compound::Subtrees { forest, values, parts: None, output, reducer } => {
            let (mut tree, raw) =
                (TreeReduction::new(group, call, forest, reducer), reducer.raw_size());
            for chunk in chunks(output.len() / raw, tree.chunk_len()) {
                let output = &mut output[chunk.start * raw..chunk.end * raw];
                tree.reduce_chunk(backend, *values, chunk, output).await?;
            }
        }
        Compound::Across { data, reducers } => {
            let (sides, raw) = (group.sides(), reducers[0].raw_size());
            let forests = sides.clone().map(Forest::of_side);
            let mut trees =
                [0, 1].map(|it| TreeReduction::new(group, call, &forests[it], &reducers[it]));
            let mut results = [Vec::new(), Vec::new()];
            for chunk in chunks(data.len() / raw, trees[0].chunk_len().min(trees[1].chunk_len())) {
                let data = &mut data[chunk.start * raw..chunk.end * raw];
                for ((tree, side), result) in trees.iter_mut().zip(&sides).zip(&mut results) {
                    let own = [&*data];
                    let buffers = if side.contains(&group.rank) { &own[..] } else { &[] };
                    let values = Values { buffers, are_partial: false };
                    result.resize(data.len(), 0);
                    tree.reduce_chunk(backend, values, 0..chunk.len(), result).await?;
                }
                data.copy_from_slice(&results[usize::from(sides[0].contains(&group.rank))]);
            }
        }
    }
    Ok(())
}

/// An empty call has one chunk too, because the ranks must still compare fingerprints.
fn chunks(count: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count.div_ceil(len).max(1)).map(move |index| piece(0..count, index, len))
}

/// Reduces a whole forest, chunk by chunk, and gives every rank the result.
struct TreeReduction<'a> {
    group: &'a Group,
    call: &'a Call,
    forest: &'a Forest,
    reducer: &'a Reducer<'a>,
    /// How many subtrees each rank holds.
    held: Vec<usize>,
    most_held: usize,
    scratch: Scratch,
}

impl<'a> TreeReduction<'a> {
    fn new(group: &'a Group, call: &'a Call, forest: &'a Forest, reducer: &'a Reducer<'a>) -> Self {
        let held = forest.held_by(group.size());
        let most_held = held.iter().copied().max().unwrap_or(1);
        Self { group, call, forest, reducer, held, most_held, scratch: Scratch::default() }
    }

    /// In elements.
    fn chunk_len(&self) -> usize {
        (SCRATCH / self.most_held / self.reducer.partial_size()).max(1)
    }

    /// `output` gets the elements in `chunk`, on every rank.
    async fn reduce_chunk(
        &mut self,
        backend: &mut AnyBackend,
        values: Values<'_>,
        chunk: Range<usize>,
        output: &mut [u8],
    ) -> OpResult {
        let (group, raw) = (self.group, self.reducer.raw_size());
        let stripe = |rank| piece(chunk.clone(), rank, chunk.len().div_ceil(group.size()));
        let parts = Parts::of_lengths((0..group.size()).map(|rank| stripe(rank).len() * raw));
        self.reduce_stripes(backend, values, stripe, &mut output[parts.of(group.rank)]).await?;
        let mut gather = Collective::AllGather { input: &[], output: Slices::One(output), parts };
        backend.run(group, self.call, &mut gather).await
    }

    /// Each rank's `output` gets the elements in its `stripe`.
    async fn reduce_stripes(
        &mut self,
        backend: &mut AnyBackend,
        values: Values<'_>,
        stripe: impl Fn(usize) -> Range<usize>,
        output: &mut [u8],
    ) -> OpResult {
        let Self { group, call, reducer, held, scratch, .. } = self;
        let (size, raw, wide) = (group.size(), reducer.raw_size(), reducer.partial_size());
        let lens = || (0..size).map(|rank| stripe(rank).len());
        let own_len = stripe(group.rank).len();

        scratch.staged.resize(values.buffers.len() * lens().sum::<usize>() * wide, 0);
        let (mut room, width) =
            (&mut scratch.staged[..], if values.are_partial { wide } else { raw });
        for stripe in (0..size).map(&stripe) {
            for buffer in values.buffers {
                let (place, rest) = room.split_at_mut(stripe.len() * wide);
                let value = &buffer[stripe.start * width..stripe.end * width];
                reducer.widen(value, values.are_partial, place);
                room = rest;
            }
        }
        scratch.received.resize(self.forest.subtrees.len() * own_len * wide, 0);
        let mut exchange = Collective::Exchange {
            input: Slices::One(&scratch.staged),
            sends: Parts::of_lengths(lens().map(|len| values.buffers.len() * len * wide)),
            output: Slices::One(&mut scratch.received),
            receives: Parts::of_lengths(held.iter().map(|count| count * own_len * wide)),
            longest: Some(self.most_held * lens().max().unwrap_or(0) * wide),
        };
        backend.run(group, call, &mut exchange).await?;

        if own_len > 0 {
            let partials = scratch.received.chunks_mut(own_len * wide);
            let mut partials =
                self.forest.subtrees.iter().map(|(leaves, _)| leaves).zip(partials).peekable();
            reducer.finish(reduce_node(0..self.forest.leaves, &mut partials, reducer), output);
        }
        Ok(())
    }
}

/// Reduces a node of the tree into the first of its subtrees' buffers, which come next in `partials`.
fn reduce_node<'a>(
    node: Range<usize>,
    partials: &mut std::iter::Peekable<impl Iterator<Item = (&'a Range<usize>, &'a mut [u8])>>,
    reducer: &Reducer<'_>,
) -> &'a mut [u8] {
    if let Some((_, whole)) = partials.next_if(|(leaves, _)| **leaves == node) {
        return whole;
    }
    let middle = node.start + left_subtree(node.len());
    let left = reduce_node(node.start..middle, partials, reducer);
    reducer.accumulate(left, reduce_node(middle..node.end, partials, reducer), true);
    left
}
