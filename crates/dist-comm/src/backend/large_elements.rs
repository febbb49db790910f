//! Reductions whose elements are too large for a backend to stage, made of collectives that move bytes.
//!
//! A buffer goes in chunks, each divided into a *stripe* of whole elements for every rank. A rank is
//! sent all ranks' operands for its stripe, as the *rows* of its scratch. It reduces them there, and
//! sends the result on. So its scratch is `SCRATCH`, or one element of each rank if that is more.

use std::ops::Range;

use super::collective::{piece, share};
use super::{AnyBackend, Backend, Collective, Input, OpResult, Parts, ReduceBuffers, Slices};
use crate::reduce::{MAX_USER_ELEMENT, Reducer};
use crate::types::{Call, Group, zeroed_vec};

const SCRATCH: usize = 4 << 20;

/// Whether `work` must be run by this module. Only a user's operator has such elements, so no result
/// here needs scaling or rounding.
#[inline]
pub(super) fn is_needed(work: &Collective<'_>) -> bool {
    match work {
        Collective::Reduce { reducer, .. }
        | Collective::ReduceScatter { reducer, .. }
        | Collective::Scan { reducer, .. } => reducer.raw_size() > MAX_USER_ELEMENT,
        _ => false,
    }
}

pub(super) async fn run(
    backend: &mut AnyBackend,
    group: &Group,
    call: &Call,
    work: &mut Collective<'_>,
) -> OpResult {
    let mut stripes = Stripes { backend, group, call, scratch: Vec::new() };
    match work {
        Collective::Reduce { data, reducer, root } => stripes.reduce(data, reducer, *root).await,
        Collective::ReduceScatter { input, output, parts, reducer } => {
            stripes.reduce_scatter(input, output, parts, reducer).await
        }
        Collective::Scan { data, reducer, is_inclusive } => {
            stripes.scan(data, reducer, *is_inclusive).await
        }
        _ => unreachable!("only reductions have large elements"),
    }
}

struct Stripes<'a> {
    backend: &'a mut AnyBackend,
    group: &'a Group,
    call: &'a Call,
    scratch: Vec<u8>,
}

impl Stripes<'_> {
    async fn reduce(
        &mut self,
        data: &mut ReduceBuffers<'_>,
        reducer: &Reducer<'_>,
        root: Option<usize>,
    ) -> OpResult {
        for stripes in self.chunks(data.len(), reducer) {
            let len = self.collect(Slices::One(data.operand()), &stripes).await?;
            reduce_rows(&mut self.scratch, len, self.group.size(), reducer);
            let (input, output) = (&self.scratch[..len], Slices::One(&mut *data.output));
            let mut work = match root {
                None => Collective::AllGather { input, output, parts: stripes },
                Some(root) => Collective::Exchange {
                    input: Slices::One(input),
                    sends: Parts::Only { rank: root, len },
                    output,
                    longest: Some(stripes.longest()),
                    receives: if root == self.group.rank { stripes } else { Parts::NONE },
                },
            };
            self.backend.run(self.group, self.call, &mut work).await?;
        }
        Ok(())
    }

    async fn reduce_scatter(
        &mut self,
        input: &mut Input<'_>,
        output: &mut [u8],
        parts: &Parts,
        reducer: &Reducer<'_>,
    ) -> OpResult {
        let (size, stripe_len) = (self.group.size(), self.stripe_len(reducer));
        for index in 0..parts.longest().div_ceil(stripe_len).max(1) {
            let stripes = ranges(size, |owner| parts.piece(owner, index, stripe_len));
            let len = self.collect(input.reborrow(), &stripes).await?;
            reduce_rows(&mut self.scratch, len, size, reducer);
            let place = piece(0..output.len(), index, stripe_len);
            output[place].copy_from_slice(&self.scratch[..len]);
        }
        Ok(())
    }

    async fn scan(
        &mut self,
        data: &mut ReduceBuffers<'_>,
        reducer: &Reducer<'_>,
        is_inclusive: bool,
    ) -> OpResult {
        let size = self.group.size();
        // The row that holds a rank's result. Rank 0 has none in an exclusive scan.
        let row_for = |rank: usize| rank.checked_sub(usize::from(!is_inclusive));
        for stripes in self.chunks(data.len(), reducer) {
            let len = self.collect(Slices::One(data.operand()), &stripes).await?;
            scan_rows(&mut self.scratch, len, size - usize::from(!is_inclusive), reducer);
            let result = |rank| row_for(rank).map_or(0..0, |row| row * len..(row + 1) * len);
            let mut work = Collective::Exchange {
                input: Slices::One(&self.scratch),
                sends: ranges(size, result),
                output: Slices::One(data.output),
                longest: Some(stripes.longest()),
                receives: row_for(self.group.rank).map_or(Parts::NONE, |_| stripes),
            };
            self.backend.run(self.group, self.call, &mut work).await?;
        }
        Ok(())
    }

    /// Sends each rank its stripe of `input`, and fills the rows. Returns the length of a row.
    async fn collect(&mut self, input: Input<'_>, stripes: &Parts) -> OpResult<usize> {
        let len = stripes.of(self.group.rank).len();
        let total = len.saturating_mul(self.group.size());
        // No stripe is longer than the same rank's in the first chunk, so this allocates once.
        if self.scratch.len() < total {
            self.scratch = zeroed_vec(total)?;
        }
        let mut work = Collective::Exchange {
            input,
            sends: stripes.clone(),
            output: Slices::One(&mut self.scratch),
            receives: Parts::Even(len),
            longest: Some(stripes.longest()),
        };
        self.backend.run(self.group, self.call, &mut work).await?;
        Ok(len)
    }

    /// In bytes.
    fn stripe_len(&self, reducer: &Reducer<'_>) -> usize {
        (SCRATCH / self.group.size() / reducer.raw_size()).max(1) * reducer.raw_size()
    }

    /// The stripes of each chunk of a buffer of `len` bytes. An empty buffer has one chunk too, because
    /// the ranks must still compare fingerprints.
    fn chunks(&self, len: usize, reducer: &Reducer<'_>) -> impl Iterator<Item = Parts> + use<> {
        let (size, element) = (self.group.size(), reducer.raw_size());
        let chunk_len = self.stripe_len(reducer).saturating_mul(size).min(len).max(1);
        (0..len.div_ceil(chunk_len).max(1)).map(move |index| {
            ranges(size, |owner| share(piece(0..len, index, chunk_len), owner, size, element))
        })
    }
}

fn ranges(ranks: usize, of_rank: impl Fn(usize) -> Range<usize>) -> Parts {
    Parts::Ranges((0..ranks).map(of_rank).collect())
}

/// Reduces `rows` rows of `len` bytes into the first.
fn reduce_rows(scratch: &mut [u8], len: usize, rows: usize, reducer: &Reducer<'_>) {
    let mut combine = |left, right| {
        let (left, right) = two_rows(scratch, len, left, right);
        reducer.combine(left, right);
    };
    if reducer.is_ascending() {
        return (1..rows).for_each(|right| combine(0, right));
    }
    for distance in distances(rows) {
        (distance..rows).step_by(2 * distance).for_each(|right| combine(right - distance, right));
    }
}

/// Replaces each of `rows` rows of `len` bytes with the reduction of the rows up to it.
fn scan_rows(scratch: &mut [u8], len: usize, rows: usize, reducer: &Reducer<'_>) {
    let mut combine = |left, right| {
        let (left, right) = two_rows(scratch, len, left, right);
        reducer.combine_into_right(left, right);
    };
    if reducer.is_ascending() {
        return (1..rows).for_each(|right| combine(right - 1, right));
    }
    // Each row of a right subtree takes in the total of its left sibling, which is that one's last row.
    for distance in distances(rows) {
        let in_right_subtrees = (0..rows).filter(|row| row & distance != 0);
        in_right_subtrees.for_each(|right| combine(right / distance * distance - 1, right));
    }
}

/// 1, 2, 4, ... below `rows`.
fn distances(rows: usize) -> impl Iterator<Item = usize> {
    (0..rows.next_power_of_two().ilog2()).map(|level| 1 << level)
}

fn two_rows(scratch: &mut [u8], len: usize, left: usize, right: usize) -> (&mut [u8], &mut [u8]) {
    let (before, rest) = scratch.split_at_mut(right * len);
    (&mut before[left * len..][..len], &mut rest[..len])
}
