//! Why a communicator failed, in the form that is gossiped to its other ranks.
//!
//! An [`ErrorKind`] is worded for one rank: a mismatch, for one, says which call is "ours". So ranks
//! exchange a [`Cause`], and each turns it into an error of its own.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Call, ErrorKind, ExitReason, Fingerprint, Group, Party, ProcessId};

/// Ranks are those of the communicator that failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// A call needed this rank, which had exited or closed the communicator.
    Exited(usize, ExitReason),
    /// The first process has lost its link to the second, for a reason that is `Silent` or `Unreachable`.
    Link([ProcessId; 2], ExitReason),
    /// This rank could not go on, for the given reason.
    Failed(usize, String),
    /// This process will never form the communicator, because the split that makes it failed there.
    /// If it failed for the loss of another process, that one is to blame.
    Withdrew(ProcessId, String, Option<(ProcessId, ExitReason)>),
    Mismatch(Box<[CallDescription; 2]>),
    /// The call of rank `reporter` outlasted its limit, since the `missing` ranks had not made theirs.
    Timeout {
        reporter: usize,
        missing: Vec<usize>,
        after: Duration,
    },
    /// The ranks that are stuck, and the report.
    Deadlock(Vec<usize>, Arc<str>),
}

/// What one of two disagreeing ranks did, in words.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CallDescription {
    pub rank: usize,
    pub action: String,
    pub location: Option<String>,
    /// A collective's number and fingerprint, by which a third rank finds which side it is on.
    pub call: Option<(u64, Fingerprint)>,
}

/// Which collective a rank is in, for other ranks to compare with their own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CallReport {
    pub rank: usize,
    pub seq: u64,
    pub fingerprint: Fingerprint,
    pub location: Option<String>,
}

impl CallReport {
    pub(crate) fn new(rank: usize, call: &Call) -> Self {
        Self { rank, seq: call.seq, fingerprint: call.fingerprint, location: Some(call.location()) }
    }
}

impl Cause {
    /// Why a new communicator of `group` cannot work, if this process has lost a member already.
    pub(crate) fn among(group: &Group) -> Option<Self> {
        group.members.iter().enumerate().find_map(|(rank, member)| {
            let reason = member.exit_reason.get().filter(|reason| reason.is_fatal())?.clone();
            Some(match member.is_given_up() {
                true => Self::Link([group.members[group.rank].id, member.id], reason),
                false => Self::Exited(rank, reason),
            })
        })
    }

    /// This rank will form no child of `parent`, since the call that makes it failed with `error`.
    pub(crate) fn withdrawal(parent: &Group, error: &ErrorKind) -> Self {
        let how = match error {
            ErrorKind::PeerDied { .. } => Some(ExitReason::Died),
            ErrorKind::PeerPanicked { .. } => Some(ExitReason::Panicked),
            ErrorKind::PeerSilent { silence, .. } => Some(ExitReason::Silent(*silence)),
            _ => None,
        };
        let lost = (0..parent.size()).find(|&rank| Some(&parent.peer(rank)) == error.blamed());
        let loss = lost.map(|rank| parent.members[rank].id).zip(how);
        Self::Withdrew(parent.members[parent.rank].id, error.to_string(), loss)
    }

    /// The mismatch between two ranks' collectives.
    pub(crate) fn mismatch(reports: [CallReport; 2]) -> Self {
        let are_in_step = reports[0].fingerprint.seq == reports[1].fingerprint.seq;
        Self::Mismatch(Box::new(reports.map(|CallReport { rank, seq, fingerprint, location }| {
            let number = if are_in_step { String::new() } else { format!(" as its call #{seq}") };
            let action = format!("called {fingerprint}{number}");
            CallDescription { rank, action, location, call: Some((seq, fingerprint)) }
        })))
    }

    /// A mismatch that only its two ranks take part in. Each side is a rank, an action and a location.
    pub(crate) fn pairwise(sides: [(usize, String, Option<String>); 2]) -> Self {
        let describe =
            |(rank, action, location)| CallDescription { rank, action, location, call: None };
        Self::Mismatch(Box::new(sides.map(describe)))
    }

    /// Whether it is a mismatch of collectives, and `own_call` cannot yet find this rank's.
    pub(crate) fn is_ahead_of(&self, own_call: impl Fn(u64) -> Option<Call>) -> bool {
        let Self::Mismatch(sides) = self else { return false };
        sides.iter().filter_map(|side| side.call).any(|(seq, _)| own_call(seq).is_none())
    }

    /// The error for this rank. `own_call` finds the collective that this rank made with a number.
    pub(crate) fn explain(
        &self,
        group: &Group,
        own_call: impl Fn(u64) -> Option<Call>,
    ) -> ErrorKind {
        let failed = |rank, reason: &str| ErrorKind::PeerFailed {
            peer: group.peer(rank),
            reason: reason.into(),
        };
        match self {
            Self::Exited(rank, reason) => reason.blame(group.peer(*rank)),
            Self::Link(ends, reason) => {
                let [by, lost] = ends.map(|end| group.rank_of(end).unwrap_or(usize::MAX));
                let what = match reason {
                    ExitReason::Unreachable(what) => what.clone(),
                    ExitReason::Silent(time) if lost == group.rank => {
                        format!("carried nothing for {time:.1?}")
                    }
                    _ => return reason.blame(group.peer(lost)),
                };
                let [other, peer] = if lost == group.rank { [lost, by] } else { [by, lost] };
                let reason = format!("its link to {} {what}", group.peer(other));
                ErrorKind::PeerUnreachable { peer: group.peer(peer), reason }
            }
            Self::Failed(rank, reason) => failed(*rank, reason),
            Self::Withdrew(_, _, Some((lost, how)))
                if let Some(lost) = group.rank_of(*lost).filter(|lost| *lost != group.rank) =>
            {
                how.blame(group.peer(lost))
            }
            Self::Withdrew(id, reason, _) => {
                failed(group.rank_of(*id).unwrap_or(usize::MAX), reason)
            }
            Self::Deadlock(stuck, report) => ErrorKind::Deadlock {
                stuck: stuck.iter().map(|&rank| group.peer(rank)).collect(),
                report: Arc::clone(report),
            },
            Self::Timeout { missing, after, .. } => ErrorKind::Timeout {
                missing: missing.iter().map(|&rank| group.peer(rank)).collect(),
                after: *after,
            },
            Self::Mismatch(sides) => {
                let [first, second] = &**sides;
                let is_like_ours =
                    |(seq, theirs)| own_call(seq).is_some_and(|call| call.fingerprint == theirs);
                let is_second = second.rank == group.rank || second.call.is_some_and(is_like_ours);
                let sides = if is_second { [second, first] } else { [first, second] };
                let [ours, theirs] = sides.map(|side| {
                    let CallDescription { rank, action, location, .. } = side.clone();
                    Box::new(Party { peer: group.peer(rank), action, location })
                });
                ErrorKind::Mismatch { theirs, ours }
            }
        }
    }
}
