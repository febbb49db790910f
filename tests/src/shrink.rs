//! What the tests of shrinking share.

use crate::{Finished, Process};

/// Waits until scenario `survive` has printed the pid of `rank`, and returns it.
#[track_caller]
pub fn ready_pid(process: &Process, rank: usize) -> u32 {
    process.wait_for_pids(&format!("rank {rank} is ready"), 1)[0]
}

/// Panics unless the job, or the rank, succeeded and `rank` ended in a world of just `survivors`.
#[track_caller]
pub fn assert_survived(finished: &Finished, rank: usize, survivors: &[usize]) {
    let place = survivors.iter().position(|&survivor| survivor == rank).expect("it is a survivor");
    finished.assert_success().assert_stdout(&format!("{place} of {survivors:?}"));
}
