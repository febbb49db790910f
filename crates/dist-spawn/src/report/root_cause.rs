//! Picks the root cause among the ranks that failed. Pure, so every node gets the same answer.
//!
//! A distworld rank blames the peer that made it fail (see `blame`), and the search follows that
//! chain to its end. For any other program there is only the order of the exits, and whether each
//! was a crash.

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

pub(super) fn find(records: &[RankRecord]) -> Option<RootCause> {
    let failures = || records.iter().filter(|record| record.failed());
    let earliest = failures().map(|record| record.ended_at).min()?;
    // A rank that loses a peer often exits with an error or aborts, but rarely crashes. So a crash
    // counts as the first failure if it was seen at about the same time as the earliest exit.
    // SIGKILL counts however late it was seen: it is never a reaction to a lost peer, and a large
    // process can take seconds to die of it.
    let crashed = |record: &RankRecord| match record.status().signal() {
        Some(libc::SIGKILL) => true,
        Some(libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE) => {
            record.ended_at <= earliest.saturating_add(SIMULTANEOUS)
        }
        _ => false,
    };
    let first = failures().min_by_key(|record| (!crashed(record), record.ended_at))?.rank;

    let mut cause = RootCause { culprit: first, failed: first };
    // Each step follows a blame that is earlier than the one before, so the search ends even if
    // ranks blame each other in a cycle.
    let mut before = u64::MAX;
    while let Some(blame) = records[cause.culprit].blame.as_ref().filter(|b| b.at < before)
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

    #[track_caller]
    fn check(rows: &[Row], culprit_and_failed: Option<(usize, usize)>) {
        let record = |(rank, &(wait_status, ms, blame)): (usize, &Row)| RankRecord {
            rank,
            wait_status,
            ended_at: ms * 1000,
            ended_by_supervisor: wait_status == ENDED_BY_US,
            blame: blame.map(|(culprit, ms)| Blame { culprit, at: ms * 1000 }),
            ..RankRecord::default()
        };
        let records: Vec<_> = rows.iter().enumerate().map(record).collect();
        assert_eq!(find(&records).map(|cause| (cause.culprit, cause.failed)), culprit_and_failed);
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
