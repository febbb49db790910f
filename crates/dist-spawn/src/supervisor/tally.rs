//! Counts ranks by state, to tell whether a job with a minimum of ranks can go on.

use crate::process::Child;
use crate::report::Record;

/// The states of one node's ranks or, added up, of the job's.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Tally {
    pub running: u64,
    pub stopped: u64,
    pub succeeded: u64,
}

impl Tally {
    pub fn of(children: &[Child], records: &[Record]) -> Self {
        let mut tally = Self::default();
        for (child, record) in children.iter().zip(records) {
            match child.status {
                None if child.stopped => tally.stopped += 1,
                None => tally.running += 1,
                Some(_) => tally.succeeded += u64::from(record.succeeded()),
            }
        }
        tally
    }

    /// Too few ranks are left; or the last that ran have ended since `before`, and only stopped ones
    /// remain. A job whose ranks are merely all stopped is left alone.
    pub fn calls_for_ending(self, before: Self, min_ranks: usize) -> bool {
        let Self { running, stopped, succeeded } = self;
        let has_one_ended = running + stopped < before.running + before.stopped;
        running + stopped + succeeded < min_ranks as u64
            || (running == 0 && stopped > 0 && has_one_ended)
    }
}
