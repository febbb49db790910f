//! Compares the ranks' collectives, many in one round.
//!
//! A round is a host collective under the fingerprint and the line of its first call. So the host
//! reports a rank that made another call, or none, as it would for a call of its own. The round's
//! data has digests of the calls after the first. It passes those up to the first that differs or
//! that some rank has yet to make, and that one begins the next round.

use std::collections::VecDeque;

use crate::api::{Communicator, Request};
use crate::types::Call;
use crate::util::digest;

/// The calls of a round, after its first.
const WINDOW: usize = 63;

#[derive(Default)]
pub(super) struct Audit {
    /// Each with its ticket.
    unchecked: VecDeque<(u64, Call)>,
    round: Option<Request<Vec<u64>>>,
}

impl Audit {
    pub(super) fn add(&mut self, ticket: u64, call: Call) {
        self.unchecked.push_back((ticket, call));
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.unchecked.front().map(|(ticket, _)| *ticket)
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        loop {
            if self.round.is_none() {
                let mut calls = self.unchecked.iter().map(|(_, call)| call);
                let Some(first) = calls.next() else { return };
                let digests = calls.map(|call| digest(bytemuck::bytes_of(&call.fingerprint)));
                self.round = Some(host.start_maximum(*first, offer(digests)));
            }
            // A round that fails has failed the host communicator.
            let Some(Ok(greatest)) = self.round.take_if(|round| round.test()).map(Request::wait)
            else {
                return;
            };
            self.unchecked.drain(..self.unchecked.len().min(1 + count_agreed(&greatest)));
        }
    }
}

/// Each digest beside its complement, so that maxima over ranks give the greatest and the least.
/// No digest can make the pair that stands for a call not yet made.
fn offer(digests: impl Iterator<Item = u64>) -> Vec<u64> {
    let pairs = digests.map(|digest| [digest >> 1, !(digest >> 1)]);
    pairs.chain(std::iter::repeat([u64::MAX; 2])).take(WINDOW).flatten().collect()
}

fn count_agreed(greatest: &[u64]) -> usize {
    greatest.chunks_exact(2).take_while(|pair| pair[0] == !pair[1]).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreed(ranks: &[&[u64]]) -> usize {
        let offers = ranks.iter().map(|digests| offer(digests.iter().copied()));
        let greatest = offers.reduce(|a, b| a.iter().zip(b).map(|(a, b)| b.max(*a)).collect());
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
