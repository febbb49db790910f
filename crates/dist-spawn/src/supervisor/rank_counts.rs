//! Counts ranks by state, to tell whether a job with a minimum of ranks can go on.

use crate::process::Child;
use crate::report::RankRecord;

/// The states of one node's ranks or, added up, of the job's.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct RankCounts {
    pub running: u64,
    pub stopped: u64,
    pub succeeded: u64,
}

impl RankCounts {
    pub fn of(children: &[Child], records: &[RankRecord]) -> Self {
        let mut counts = Self::default();
        for (child, record) in children.iter().zip(records) {
            match child.status {
                None if child.stopped => counts.stopped += 1,
                None => counts.running += 1,
                Some(_) => counts.succeeded += u64::from(record.succeeded()),
            }
        }
        counts
    }

    /// Whether the job must end, given the counts `before` at the previous check. It must if fewer
    /// than `min_ranks` are alive or have succeeded. It also must if a rank has just exited and
    /// only stopped ones remain, since those would never finish. A job whose ranks were all
    /// stopped, with no exit, is left alone: it may be resumed.
    pub fn should_end_job(self, before: Self, min_ranks: usize) -> bool {
        let Self { running, stopped, succeeded } = self;
        let has_one_ended = running + stopped < before.running + before.stopped;
        running + stopped + succeeded < min_ranks as u64
            || (running == 0 && stopped > 0 && has_one_ended)
    }
}
