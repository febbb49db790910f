//! The order and the seeds of a data set's samples, as pure functions of the job's seed.

use crate::util::digest;

/// A data set's samples, shuffled anew in each epoch, with a seed for each. It knows no rank.
/// Orders and seeds are the same on every machine and in every release.
///
/// ```
/// # use dist_comm::{Samples, Shards};
/// let (samples, shards) = (Samples::new(50_000, 42), Shards::new(8)?);
/// let (epoch, shard, batch) = (3, 5, 128..192);
/// for position in shards.positions(shard, batch) {
///     let index = samples.shuffled(epoch, position).unwrap();
///     let seed_for_dropout = samples.seed(epoch, index);
/// }
/// # Ok::<(), dist_comm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Samples {
    count: usize,
    seed: u64,
}

const FEISTEL_ROUNDS: u64 = 8;
/// The `purpose` of the hash that gives a sample's seed. The shuffle's rounds use 1 and up, so that
/// no two uses share a hash.
const SAMPLE_SEED: u64 = 0;

impl Samples {
    /// A data set of `count` samples, in a job with this `seed`.
    pub fn new(count: usize, seed: u64) -> Self {
        Self { count, seed }
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// The index of the sample at `position` in the epoch's order, or `None` past its end. Each sample
    /// comes once in an epoch, and no table is kept.
    pub fn shuffled(self, epoch: u64, position: u64) -> Option<usize> {
        // A Feistel network permutes a range whose length is a power of four. A value that lands
        // past `count` is permuted again until it is in range (cycle walking), which is still
        // one-to-one.
        let count = self.count as u64;
        let half = count.checked_ilog2()? / 2 + 1;
        let mask = (1 << half) - 1;
        let permute = |value: u64| {
            let round =
                |(left, right), round| (right, left ^ self.hash(round, epoch, right) & mask);
            let (left, right) = (1..=FEISTEL_ROUNDS).fold((value >> half, value & mask), round);
            left << half | right
        };
        let walk = std::iter::successors(Some(position), |&value| Some(permute(value)));
        let index = (position < count).then_some(walk)?.skip(1).find(|&index| index < count)?;
        Some(index as usize)
    }

    /// The seed for whatever is random about the sample with this global `index` in this epoch.
    pub fn seed(self, epoch: u64, index: usize) -> u64 {
        self.hash(SAMPLE_SEED, epoch, index as u64)
    }

    fn hash(self, purpose: u64, epoch: u64, value: u64) -> u64 {
        let words = [purpose, self.seed, epoch, value].map(u64::to_le_bytes);
        u64::from_le(digest(words.as_flattened()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
        (0..).map_while(|position| Samples::new(count, seed).shuffled(epoch, position)).collect()
    }

    #[test]
    fn each_sample_comes_once_in_an_epoch() {
        for count in (0..70).chain([255, 256, 257, 1000]) {
            let mut all = order(count, 7, 1);
            all.sort_unstable();
            assert!(all.into_iter().eq(0..count), "{count}");
        }
        assert!(Samples::new(usize::MAX, 0).shuffled(0, usize::MAX as u64 - 1).is_some());
        assert!(order(100, 7, 0) != order(100, 7, 1) && order(100, 7, 0) != order(100, 8, 0));
    }

    #[test]
    fn orders_and_seeds_never_change() {
        assert_eq!(order(10, 42, 3), [5, 3, 4, 8, 1, 6, 0, 9, 2, 7]);
        assert_eq!(Samples::new(10, 42).seed(3, 9), 817_974_315_748_311_175);
    }
}
