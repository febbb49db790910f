//! Picks the root cause among the ranks that failed. Pure, so every node gets the same answer.
//!
//! A distworld rank blames the peer that made it fail (see `blame`), and the search follows that
//! chain to its end. For any other program there is only the order of the exits, and whether each
//! was a crash.
//!
//! A job with a minimum of ranks outlives its first failures, so there the search starts from the one
//! that left too few.

use std::os::unix::process::ExitStatusExt;

use super::RankRecord;

/// Exits this close together, in microseconds, may have been seen in either order.
const SIMULTANEOUS: u64 = 100_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct RootCause {
    /// The rank at the end of the chain of blame. It may have exited with code 0, or have run until
    /// the supervisor ended it.
    pub culprit: usize,
    /// The rank nearest the culprit in that chain that failed before the supervisor ended it; often
    /// the culprit itself. Its status becomes the job's.
    pub failed: usize,
}

impl RootCause {
    /// The ranks that had failed before the culprit, and not because of it, in the order of their exits.
    pub fn outlived(self, records: &[RankRecord]) -> Vec<usize> {
        let order = exit_order(records);
        let is_earlier = |record: &&RankRecord| {
            order[record.rank] < order[self.culprit]
                && record.rank != self.failed
                && record.blame.as_ref().is_none_or(|blame| blame.culprit != self.culprit)
        };
        failures(records).into_iter().filter(is_earlier).map(|record| record.rank).collect()
    }
}

/// For each rank, a key that sorts its exit. A busy supervisor sees exits together or in the wrong
/// order, but a rank that recovered from a peer's loss ended after that peer.
fn exit_order(records: &[RankRecord]) -> Vec<(u64, u64)> {
    let mut order: Vec<_> = records.iter().map(|record| (record.ended_at, u64::MAX)).collect();
    for survivor in records {
        if let Some(blame) = &survivor.recovered_from
            && let Some(lost) = records.get(blame.culprit)
            && may_have_ended_by(lost, survivor.ended_at)
        {
            let (ended_at, blamed_at) = order[lost.rank];
            order[lost.rank] = (ended_at.min(survivor.ended_at), blamed_at.min(blame.at));
        }
    }
    order
}

/// SIGKILL counts however late it was seen: it is never a reaction to a lost peer, and a large
/// process can take seconds to die of it.
fn may_have_ended_by(record: &RankRecord, time: u64) -> bool {
    record.ended_at <= time.saturating_add(SIMULTANEOUS)
        || record.status().signal() == Some(libc::SIGKILL)
}

/// In the order of their exits.
fn failures(records: &[RankRecord]) -> Vec<&RankRecord> {
    let order = exit_order(records);
    let mut failures: Vec<_> = records.iter().filter(|record| record.failed()).collect();
    failures.sort_by_key(|record| order[record.rank]);
    failures
}

/// A rank that loses a peer often exits with an error or aborts, but rarely ends in one of these ways.
fn has_crashed(record: &RankRecord) -> bool {
    let crashes = [libc::SIGKILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
    record.status().signal().is_some_and(|signal| crashes.contains(&signal))
}

pub(super) fn find(records: &[RankRecord], min_ranks: Option<usize>) -> Option<RootCause> {
    let failures = failures(records);
    // A job also ends above its minimum, when the last rank that is not stopped has failed.
    let spare = min_ranks.map_or(0, |least| records.len().saturating_sub(least));
    let failures = &failures[spare.min(failures.len().checked_sub(1)?)..];
    // A crash counts as the first failure unless it is known to have followed the earliest exit.
    let is_early_crash = |record: &&&RankRecord| {
        has_crashed(record) && may_have_ended_by(record, failures[0].ended_at)
    };
    let first = failures.iter().find(is_early_crash).unwrap_or(&failures[0]).rank;

    let mut cause = RootCause { culprit: first, failed: first };
    // Each step follows a blame that is earlier than the one before, so the search ends even if
    // ranks blame each other in a cycle.
    let mut before = u64::MAX;
    // A rank that is expected to outlive its peers was not made to crash by losing one.
    let is_own_fault = |record| min_ranks.is_some() && has_crashed(record);
    while !is_own_fault(&records[cause.culprit])
        && let Some(blame) = records[cause.culprit].blame.as_ref().filter(|b| b.at < before)
        && let Some(blamed) = records.get(blame.culprit).filter(|blamed| !blamed.tolerated)
    {
        let blamed_first = blamed
            .blame
            .as_ref()
            .is_some_and(|theirs| theirs.culprit == cause.culprit && theirs.at < blame.at);
        if blamed_first {
            break;
        }
        let failed = if blamed.failed() { blamed.rank } else { cause.failed };
        cause = RootCause { culprit: blamed.rank, failed };
        before = blame.at;
    }
    Some(cause)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Blame;

    const ERROR: i32 = 1 << 8;
    const ENDED_BY_US: i32 = libc::SIGTERM;

    /// A wait status, the millisecond of the exit, and whom the rank blamed at which one.
    type Row = (i32, u64, Option<(usize, u64)>);

    fn records(rows: &[Row]) -> Vec<RankRecord> {
        let record = |(rank, &(wait_status, ms, blame)): (usize, &Row)| RankRecord {
            rank,
            wait_status,
            ended_at: ms * 1000,
            ended_by_supervisor: wait_status == ENDED_BY_US,
            blame: blame.map(|(culprit, ms)| Blame { culprit, at: ms * 1000 }),
            ..RankRecord::default()
        };
        rows.iter().enumerate().map(record).collect()
    }

    #[track_caller]
    fn check(rows: &[Row], culprit_and_failed: Option<(usize, usize)>) {
        let cause = find(&records(rows), None);
        assert_eq!(cause.map(|cause| (cause.culprit, cause.failed)), culprit_and_failed);
    }

    #[track_caller]
    fn check_with_minimum(least: usize, rows: &[Row], culprit: usize, outlived: &[usize]) {
        let records = records(rows);
        let cause = find(&records, Some(least)).unwrap();
        assert_eq!((cause.culprit, &cause.outlived(&records)[..]), (culprit, outlived));
    }

    #[test]
    fn with_a_minimum_the_loss_that_left_too_few_is_the_cause() {
        const KILLED: Row = (libc::SIGKILL, 1, None);
        check_with_minimum(2, &[KILLED, (ERROR, 50, None), (ENDED_BY_US, 600, None)], 1, &[0]);
        // Rank 1 had gone on without withdrawing its blame.
        let rows = [KILLED, (libc::SIGKILL, 50, Some((0, 2))), (ERROR, 60, Some((0, 2)))];
        check_with_minimum(2, &rows, 1, &[0]);
        // Rank 1 is slow to exit.
        check_with_minimum(2, &[KILLED, (ERROR, 900, None), (ERROR, 60, Some((1, 50)))], 1, &[0]);
        // Nobody could go on without rank 0.
        let rows = [KILLED, (ERROR, 3, Some((0, 2))), (ERROR, 4, Some((0, 2)))];
        check_with_minimum(1, &rows, 0, &[]);
        check_with_minimum(1, &[KILLED, (ERROR, 50, None), (ENDED_BY_US, 600, None)], 1, &[0]);
    }

    #[test]
    fn a_loss_that_a_rank_recovered_from_precedes_its_exit_however_the_two_were_seen() {
        // Each rank but the last recovers from the loss of the next.
        let cause = |rows: &[Row]| {
            let mut records = records(rows);
            for rank in 1..rows.len() {
                let at = (rows.len() - rank) as u64;
                records[rank - 1].recovered_from = Some(Blame { culprit: rank, at });
            }
            let cause = find(&records, Some(1)).unwrap();
            (cause.culprit, cause.outlived(&records))
        };
        assert_eq!(cause(&[(ERROR, 5, None); 3]), (0, vec![2, 1]));
        assert_eq!(cause(&[(ERROR, 5, None), (ERROR, 9, None)]), (0, vec![1]));
        assert_eq!(cause(&[(ERROR, 5, None), (libc::SIGKILL, 4000, None)]), (0, vec![1]));
        // A rank that was blamed may have stayed in the job, and failed much later.
        assert_eq!(cause(&[(ERROR, 5, None), (ERROR, 4000, None)]), (1, vec![0]));
    }

    #[test]
    fn without_blame_order_and_manner_decide() {
        check(&[(0, 1, None), (ENDED_BY_US, 2, None)], None);
        check(&[(ERROR, 9, None), (ERROR, 5, None)], Some((1, 1)));
        check(&[(ERROR, 5, None), (libc::SIGKILL, 4000, None)], Some((1, 1)));
        check(&[(ERROR, 5, None), (libc::SIGSEGV, 9, None)], Some((1, 1)));
        check(&[(ERROR, 5, None), (libc::SIGSEGV, 400, None)], Some((0, 0)));
        check(&[(ERROR, 5, None), (libc::SIGABRT, 6, None)], Some((0, 0)));
    }

    #[test]
    fn blame_is_followed_to_its_root() {
        check(
            &[(ERROR, 5, Some((1, 3))), (ERROR, 6, Some((2, 2))), (ERROR, 900, None)],
            Some((2, 2)),
        );
        check(&[(ERROR, 5, Some((1, 3))), (0, 1, None)], Some((1, 0)));
        check(&[(ERROR, 5, Some((1, 3))), (ENDED_BY_US, 900, None)], Some((1, 0)));
        check(&[(ERROR, 5, Some((7, 3)))], Some((0, 0)));
    }

    #[test]
    fn of_two_ranks_that_blame_each_other_the_earlier_blame_counts() {
        check(&[(ERROR, 5, Some((1, 3))), (ERROR, 6, Some((0, 4)))], Some((1, 1)));
        check(&[(ERROR, 6, Some((1, 3))), (ERROR, 5, Some((0, 4)))], Some((1, 1)));
    }
}
