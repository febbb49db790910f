//! One bucket's sum over logical shards.

use dist_comm::{Op, Result, ShardReducer, Shards};

use super::bucket::Bucket;
use crate::values::Values;

/// Every shard must add a value, but a bucket of frozen parameters should cost nothing. So the zeros of
/// shards that had no gradient for it are added only once they turn out to be needed.
pub(super) struct Tree {
    pub reducer: ShardReducer<u8>,
    /// How many of this rank's shards have been added in this step.
    pub added: usize,
}

impl Tree {
    pub(super) fn new(bucket: &Bucket, shards: Shards) -> Self {
        Self { reducer: bucket.world.shard_reducer(shards, Op::Mean), added: 0 }
    }

    /// Adds the value of this rank's shard number `pass`.
    pub(super) fn add(&mut self, bucket: &Bucket, pass: usize, value: &Values) -> Result<()> {
        self.fill(bucket, pass)?;
        self.added += 1;
        self.reducer.add(value.as_ref())
    }

    /// Adds zeros until this many shards have a value.
    pub(super) fn fill(&mut self, bucket: &Bucket, shards: usize) -> Result<()> {
        while self.added < shards {
            self.reducer.add(Values::zeros(bucket.dtype, bucket.len()).as_ref())?;
            self.added += 1;
        }
        Ok(())
    }
}
