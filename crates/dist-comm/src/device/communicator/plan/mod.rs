//! Plans a reduction in the order of the pairwise tree, as a list of NCCL operations and kernel
//! launches. It computes with device addresses, and touches no memory.
//!
//! The buffer is cut into one *stripe* for each rank. A rank receives every other rank's data for
//! its own stripe into its scratch memory, reduces those rows, and sends the result on. That moves
//! as many bytes as a ring does. If the rows would not fit in the scratch, the buffer goes in
//! several *rounds*. A stream runs its steps in order, so each round can reuse the scratch.

#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::device::kernel::Rows;
use crate::device::nccl::{Operation, Transfer};

/// Stripes begin on a GPU's cache line, and so on an element of any type.
pub(crate) const ALIGNMENT: u64 = 128;
/// If all ranks' buffers together are at most this long, each rank gathers and reduces all of them,
/// which takes one step fewer.
const GATHER_LIMIT: u64 = 512 << 10;

#[derive(Debug)]
pub(crate) enum Step {
    Nccl(Operation),
    Reduce { rows: Rows, out: u64 },
}

/// Plans for one rank. All ranks have the same amount of scratch, at least [`ALIGNMENT`] for each.
#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub rank: usize,
    pub size: usize,
    pub scratch: u64,
    pub scratch_bytes: u64,
}

impl Planner {
    pub(crate) fn all_reduce(self, data: u64, bytes: u64) -> impl Iterator<Item = Step> {
        let is_small = bytes <= GATHER_LIMIT.min(self.scratch_bytes) / self.size as u64;
        let small = is_small.then(|| {
            let gather = Operation::AllGather { input: data, output: self.scratch, bytes };
            [Step::Nccl(gather), Step::Reduce { rows: self.rows(bytes, bytes, None), out: data }]
        });
        let large = self.rounds(data, if is_small { 0 } else { bytes }).flat_map(move |round| {
            let (own, stripe) = (round.stripe(self.rank), |rank| round.stripe(rank));
            let gather = if round.stride * self.size as u64 == round.bytes {
                Operation::AllGather { input: own.start, output: round.start, bytes: round.stride }
            } else {
                self.exchange(|_| own.clone(), stripe)
            };
            let [scatter, reduce] = self.reduce_stripe(round.stride, stripe, own.start);
            [scatter, reduce, Step::Nccl(gather)]
        });
        small.into_iter().flatten().chain(large)
    }

    /// Leaves the data of the other ranks as it is.
    pub(crate) fn reduce(self, data: u64, bytes: u64, root: usize) -> impl Iterator<Item = Step> {
        self.rounds(data, bytes).flat_map(move |round| {
            let (own, stripe) = (round.stripe(self.rank), |rank| round.stripe(rank));
            // A rank's own data is read in place, so its row of the scratch is free for the result.
            let spare = self.scratch + self.rank as u64 * round.stride;
            let (out, gather) = if self.rank == root {
                (own.start, self.exchange(|_| 0..0, stripe))
            } else {
                let result = |peer| if peer == root { spare..spare + len(&own) } else { 0..0 };
                (spare, self.exchange(result, |_| 0..0))
            };
            let [scatter, reduce] = self.reduce_stripe(round.stride, stripe, out);
            [scatter, reduce, Step::Nccl(gather)]
        })
    }

    /// `bytes` is the length of the output.
    pub(crate) fn reduce_scatter(
        self,
        input: u64,
        output: u64,
        bytes: u64,
    ) -> impl Iterator<Item = Step> {
        chunks(bytes, self.longest_stripe()).flat_map(move |chunk| {
            let piece = |rank: usize| {
                let part = input + rank as u64 * bytes;
                part + chunk.start..part + chunk.end
            };
            self.reduce_stripe(len(&chunk).next_multiple_of(ALIGNMENT), piece, output + chunk.start)
        })
    }

    /// Sends each rank `r` the range `piece(r)`, and reduces what they send back, together with
    /// this rank's own piece, into `out`.
    fn reduce_stripe(
        self,
        stride: u64,
        piece: impl Fn(usize) -> Range<u64>,
        out: u64,
    ) -> [Step; 2] {
        let own = piece(self.rank);
        let row = |rank: usize| {
            let start = self.scratch + rank as u64 * stride;
            start..start + len(&own)
        };
        let rows = self.rows(stride, len(&own), Some((self.rank, own.start)));
        [Step::Nccl(self.exchange(&piece, row)), Step::Reduce { rows, out }]
    }

    fn rows(self, stride: u64, bytes: u64, own: Option<(usize, u64)>) -> Rows {
        Rows { first: self.scratch, stride, count: self.size, bytes, own }
    }

    fn exchange(
        self,
        send: impl Fn(usize) -> Range<u64>,
        receive: impl Fn(usize) -> Range<u64>,
    ) -> Operation {
        let pair = |peer| Transfer::pair(peer, send(peer), receive(peer));
        let peers = (0..self.size).filter(|&peer| peer != self.rank);
        Operation::Exchange(peers.flat_map(pair).filter(|transfer| transfer.bytes > 0).collect())
    }

    fn rounds(self, data: u64, bytes: u64) -> impl Iterator<Item = Round> {
        let size = self.size as u64;
        chunks(bytes, self.longest_stripe() * size).map(move |chunk| Round {
            start: data + chunk.start,
            bytes: len(&chunk),
            stride: len(&chunk).div_ceil(size).next_multiple_of(ALIGNMENT),
        })
    }

    fn longest_stripe(self) -> u64 {
        self.scratch_bytes / self.size as u64 / ALIGNMENT * ALIGNMENT
    }
}

/// The part of a buffer that one round reduces. Its last stripes may be short or empty.
#[derive(Clone, Copy)]
struct Round {
    start: u64,
    bytes: u64,
    stride: u64,
}

impl Round {
    fn stripe(self, rank: usize) -> Range<u64> {
        let edge = |rank: usize| self.start + self.bytes.min(rank as u64 * self.stride);
        edge(rank)..edge(rank + 1)
    }
}

fn chunks(bytes: u64, most: u64) -> impl Iterator<Item = Range<u64>> {
    (0..bytes.div_ceil(most)).map(move |index| index * most..bytes.min((index + 1) * most))
}

fn len(span: &Range<u64>) -> u64 {
    span.end - span.start
}
