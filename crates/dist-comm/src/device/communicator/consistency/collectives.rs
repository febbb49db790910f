//! Checks that all ranks made the same collectives, many calls at a time.
//!
//! A *round* is one all-reduce on the host communicator. It carries the fingerprint and the source
//! line of the oldest unchecked call, so the host communicator itself reports a rank that made a
//! different call, or none. Its data holds digests of the calls that follow. Those pass too, up to
//! the first one that differs or that some rank has not made yet, which then begins the next round.

use std::collections::VecDeque;

use crate::api::{Communicator, Request};
use crate::types::Call;
use crate::util::digest;

/// How many calls a round checks after its first.
const WINDOW: usize = 63;

#[derive(Default)]
pub(super) struct CollectiveCheck {
    /// Each call with its id, oldest first.
    unchecked: VecDeque<(u64, Call)>,
    round: Option<Request<Vec<u64>>>,
}

impl CollectiveCheck {
    pub(super) fn add(&mut self, id: u64, call: Call) {
        self.unchecked.push_back((id, call));
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.unchecked.front().map(|(id, _)| *id)
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        loop {
            if self.round.is_none() {
                let mut calls = self.unchecked.iter().map(|(_, call)| call);
                let Some(first) = calls.next() else { return };
                let digests = calls.map(|call| digest(bytemuck::bytes_of(&call.fingerprint)));
                self.round = Some(host.start_all_reduce_max(*first, encode(digests)));
            }
            // A round that fails has already failed the host communicator, so its error is dropped.
            let Some(Ok(greatest)) = self.round.take_if(|round| round.test()).map(Request::wait)
            else {
                return;
            };
            self.unchecked.drain(..self.unchecked.len().min(1 + count_agreed(&greatest)));
        }
    }
}

/// Encodes each digest beside its complement. The maximum over ranks then gives both the greatest
/// digest and the least, which are equal only if all ranks agree. A call not yet made is a pair of
/// `u64::MAX`, which no digest can produce because its top bit is cleared.
fn encode(digests: impl Iterator<Item = u64>) -> Vec<u64> {
    let pairs = digests.map(|digest| [digest >> 1, !(digest >> 1)]);
    pairs.chain(std::iter::repeat([u64::MAX; 2])).take(WINDOW).flatten().collect()
}

/// How many leading calls are the same on all ranks, given the maximum of their encodings.
fn count_agreed(greatest: &[u64]) -> usize {
    greatest.chunks_exact(2).take_while(|pair| pair[0] == !pair[1]).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreed(ranks: &[&[u64]]) -> usize {
        let encoded = ranks.iter().map(|digests| encode(digests.iter().copied()));
        let greatest = encoded.reduce(|a, b| a.iter().zip(b).map(|(a, b)| b.max(*a)).collect());
        count_agreed(&greatest.unwrap())
    }

    #[test]
    fn a_round_passes_the_calls_that_all_made_alike() {
        assert_eq!(agreed(&[&[0, u64::MAX], &[0, u64::MAX]]), 2);
        assert_eq!(agreed(&[&[10, 20, 30], &[10, 22, 30], &[10, 20, 30]]), 1);
        assert_eq!(agreed(&[&[10, 0, 30], &[10]]), 1);
        assert_eq!(agreed(&[&[u64::MAX], &[]]), 0);
        assert_eq!(agreed(&[&[], &[]]), 0);
        assert_eq!(agreed(&[&[4; 100], &[4; 100]]), WINDOW);
    }
}
