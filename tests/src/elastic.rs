//! What the tests of shrinking share.

use crate::{Finished, Process};

/// Waits until scenario `survive` has printed the pid of `rank`, and returns it.
#[track_caller]
pub fn ready_pid(process: &Process, rank: usize) -> u32 {
    let line = process.wait_for_line(&format!("rank {rank} is ready"));
    line.split_whitespace().last().and_then(|pid| pid.parse().ok()).expect("the line ends in a pid")
}

/// Waits until each of `ranks`, a process for each, is in the loop of scenario `survive`.
#[track_caller]
pub fn await_ready(ranks: &[Process]) {
    ranks.iter().for_each(|rank| drop(rank.wait_for_line("is ready")));
}

/// Panics unless the job, or the rank, succeeded and `rank` ended in a world of just `survivors`.
#[track_caller]
pub fn assert_survived(finished: &Finished, rank: usize, survivors: &[usize]) {
    let place = survivors.iter().position(|&survivor| survivor == rank).expect("it is a survivor");
    finished.assert_success().assert_stdout(&format!("{place} of {survivors:?}"));
}
