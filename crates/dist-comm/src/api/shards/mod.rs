//! Logical shards: work that is divided by a fixed number rather than by the number of ranks, so that
//! its results have the same bits in a world of any size.

mod reducer;
mod samples;

use std::ops::Range;

pub use reducer::ShardReducer;
pub use samples::Samples;

use crate::types::{ErrorKind, Result};

/// A job's number of logical shards, and how they and their samples are dealt out.
///
/// ```
/// let shards = dist_comm::Shards::new(8)?;
/// assert_eq!([0, 1, 2].map(|rank| shards.of_rank(rank, 3)), [0..2, 2..5, 5..8]);
/// assert_eq!(shards.positions(1, 640..704), 648..656);
/// # Ok::<(), dist_comm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shards {
    count: usize,
}

impl Shards {
    /// The most shards of a job.
    pub const MAX: usize = 1 << 30;

    /// A job of `count` shards, which can keep up to that many ranks busy.
    ///
    /// # Errors
    /// Unless `count` is from 1 to [`MAX`](Self::MAX).
    pub fn new(count: usize) -> Result<Self> {
        if (1..=Self::MAX).contains(&count) {
            return Ok(Self { count });
        }
        let why = format!("a job has 1 to {} shards, not {count}", Self::MAX);
        Err(ErrorKind::InvalidArgument(why).into())
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// The run of shards that `rank` holds in a world of `size`. Runs differ in length by at most one.
    /// With more ranks than shards, some hold none, and so does a rank past the last.
    pub fn of_rank(self, rank: usize, size: usize) -> Range<usize> {
        let run = even_part(0..self.count as u64, rank, size);
        run.start as usize..run.end as usize
    }

    /// The part of a `batch` of positions that belongs to `shard`, whichever rank holds it; empty for
    /// a shard past the last. [`Samples::shuffled`] gives the sample at each. The parts are the same
    /// in every release.
    pub fn positions(self, shard: usize, batch: Range<u64>) -> Range<u64> {
        even_part(batch, shard, self.count)
    }
}

/// Part number `index` of `whole`, divided into `parts` whose lengths differ by at most one. Empty
/// if there is no such part.
fn even_part(whole: Range<u64>, index: usize, parts: usize) -> Range<u64> {
    let len = u128::from(whole.end.saturating_sub(whole.start));
    let offset = |index: usize| (len * index.min(parts) as u128).checked_div(parts as u128);
    let boundary = |index| whole.start + offset(index).unwrap_or(0) as u64;
    boundary(index)..boundary(index.saturating_add(1))
}
