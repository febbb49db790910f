//! Which samples each step takes.

use dist_comm::{Samples, Shards};
use dist_train::{Batches, LastBatch, Progress};

use crate::toy::assert_says;

/// The samples of one epoch in the order in which they are taken, and the number of steps.
fn epoch(count: usize, size: usize, last: LastBatch, shards: usize) -> (Vec<usize>, u64) {
    let batches = Batches::new(Samples::new(count, 3), size, last).unwrap();
    let (shards, mut progress, mut all) =
        (Shards::new(shards).unwrap(), Progress::default(), vec![]);
    while progress.epoch == 0 {
        let batch = batches.next(&mut progress);
        all.extend((0..shards.count()).flat_map(|shard| batch.samples(shards, shard)));
    }
    assert_eq!(progress.position, 0);
    (all, progress.step)
}

#[test]
fn the_last_batch_is_padded_from_the_start_or_dropped() {
    for (count, size, shards) in [(12, 4, 2), (13, 4, 4), (15, 4, 3), (3, 8, 4), (1, 1, 5)] {
        let order = (0..).map_while(|at| Samples::new(count, 3).shuffled(0, at));
        let first =
            |steps: usize| (order.clone().cycle().take(steps * size).collect(), steps as u64);
        assert_eq!(epoch(count, size, LastBatch::Pad, shards), first(count.div_ceil(size)));
        if count >= size {
            assert_eq!(epoch(count, size, LastBatch::Drop, shards), first(count / size));
        }
    }
}

#[test]
fn a_run_goes_on_from_its_position_with_another_size_of_batch() {
    let (samples, whole) = (Samples::new(10, 3), Shards::new(1).unwrap());
    let batches = |size| Batches::new(samples, size, LastBatch::Drop).unwrap();
    let mut progress = Progress::default();
    batches(4).next(&mut progress);
    assert_eq!(batches(1).next(&mut progress).samples(whole, 0), [samples.shuffled(0, 4).unwrap()]);
    assert_eq!(batches(6).next(&mut progress).epoch(), 1);
}

#[test]
fn data_that_gives_no_batch_is_refused() {
    assert_says(Batches::new(Samples::new(3, 0), 4, LastBatch::Drop), &["3 samples", "batch of 4"]);
    assert_says(Batches::new(Samples::new(0, 0), 4, LastBatch::Pad), &["0 samples"]);
    assert_says(Batches::new(Samples::new(3, 0), 0, LastBatch::Pad), &["at least one"]);
}
