//! Cuts each epoch's samples into batches of one size, whatever the number of ranks.

use dist_comm::{Samples, Shards};

use crate::error::{Result, require};

/// How far training has come. A [checkpoint](crate::checkpoint) keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Progress {
    /// How many steps are complete.
    pub step: u64,
    /// How many epochs are complete.
    pub epoch: u64,
    /// How many samples of the current epoch have been taken.
    pub position: u64,
}

/// What becomes of the samples at the end of an epoch that do not fill a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LastBatch {
    /// The epoch's first samples come again, to fill it.
    Pad,
    /// They are left out of this epoch.
    Drop,
}

/// A data set as an endless series of shuffled batches. It knows no rank, and holds no position.
///
/// ```
/// # use dist_comm::{Samples, Shards};
/// # use dist_train::{Batches, LastBatch, Progress};
/// let batches = Batches::new(Samples::new(10, 42), 4, LastBatch::Pad)?;
/// let (shards, mut progress) = (Shards::new(2)?, Progress::default());
/// while progress.epoch < 1 {
///     let batch = batches.next(&mut progress);
///     assert_eq!(batch.samples(shards, 1).len(), 2);
/// }
/// assert_eq!(progress.step, 3);
/// # Ok::<(), dist_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "DistributedSampler")]
pub struct Batches {
    samples: Samples,
    size: u64,
    /// The fewest samples that an epoch must have left for another batch.
    fewest: u64,
}

/// The samples of one step, over all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    batches: Batches,
    start: Progress,
}

impl Batches {
    /// Batches of `size` samples, over all ranks.
    ///
    /// # Errors
    /// If there would be none.
    pub fn new(samples: Samples, size: usize, last: LastBatch) -> Result<Self> {
        let (count, fewest) = (samples.count(), if last == LastBatch::Pad { 1 } else { size });
        require!(size > 0, "a batch has at least one sample");
        require!(count >= fewest, "{count} samples do not fill a batch of {size}");
        Ok(Self { samples, size: size as u64, fewest: fewest as u64 })
    }

    /// The batch at `progress`, which then moves past it and counts a step.
    pub fn next(&self, progress: &mut Progress) -> Batch {
        // The position may come from a run with another size of batch.
        self.end_epoch_if_spent(progress);
        let start = *progress;
        progress.step = progress.step.saturating_add(1);
        progress.position = progress.position.saturating_add(self.size);
        self.end_epoch_if_spent(progress);
        Batch { batches: *self, start }
    }

    fn end_epoch_if_spent(&self, progress: &mut Progress) {
        if (self.samples.count() as u64).saturating_sub(progress.position) < self.fewest {
            (progress.epoch, progress.position) = (progress.epoch.saturating_add(1), 0);
        }
    }
}

impl Batch {
    /// The epoch that it belongs to, for [`Samples::seed`].
    pub fn epoch(&self) -> u64 {
        self.start.epoch
    }

    /// The indices of the samples of one of its `shards`. To divide it among the ranks, pass as many
    /// shards as there are ranks, and this rank.
    pub fn samples(&self, shards: Shards, shard: usize) -> Vec<usize> {
        let (Batches { samples, size, .. }, Progress { epoch, position, .. }) =
            (self.batches, self.start);
        let positions = shards.positions(shard, position..position.saturating_add(size));
        positions.filter_map(|at| samples.shuffled(epoch, at % samples.count() as u64)).collect()
    }
}
