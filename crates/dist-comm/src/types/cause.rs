//! Why a communicator failed, in the form that travels to its other ranks.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::{Call, ErrorKind, ExitReason, Fingerprint, Group, Party, ProcessId};

/// Ranks are those of the communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// A call needed this rank.
    Departed(usize, ExitReason),
    Failed(usize, String),
    /// This process will not form the communicator, since the call that was to make it failed there.
    Withdrew(ProcessId, String),
    Mismatch(Box<[CallDescription; 2]>),
    Timeout {
        missing: Vec<usize>,
        after: Duration,
    },
}

/// What one of two disagreeing ranks did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CallDescription {
    pub rank: usize,
    pub action: String,
    pub location: Option<String>,
    /// The call, where a third rank can tell by it which side it is on.
    pub call: Option<(u64, Fingerprint)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CallReport {
    pub rank: usize,
    pub seq: u64,
    pub fingerprint: Fingerprint,
    pub location: Option<String>,
}

impl CallReport {
    pub(crate) fn new(rank: usize, call: &Call) -> Self {
        Self { rank, seq: call.seq, fingerprint: call.fingerprint, location: Some(call.place()) }
    }
}

impl Cause {
    pub(crate) fn mismatch(reports: [CallReport; 2]) -> Self {
        let are_in_step = reports[0].fingerprint.seq == reports[1].fingerprint.seq;
        Self::Mismatch(Box::new(reports.map(|CallReport { rank, seq, fingerprint, location }| {
            let number = if are_in_step { String::new() } else { format!(" as its call #{seq}") };
            CallDescription {
                rank,
                action: format!("called {fingerprint}{number}"),
                location,
                call: Some((seq, fingerprint)),
            }
        })))
    }

    /// Whether it is about a collective that a rank which has entered so many is yet to make.
    pub(crate) fn is_ahead_of(&self, entered: u64) -> bool {
        let Self::Mismatch(claims) = self else { return false };
        claims.iter().filter_map(|claim| claim.call).any(|(seq, _)| seq > entered)
    }

    /// Words it for this rank. `own_call` finds the call that this rank made with a given number.
    pub(crate) fn explain(
        &self,
        group: &Group,
        own_call: impl Fn(u64) -> Option<Call>,
    ) -> ErrorKind {
        match self {
            Self::Departed(rank, how) => how.blame(group.peer(*rank)),
            Self::Failed(rank, reason) => {
                ErrorKind::PeerFailed { peer: group.peer(*rank), reason: reason.clone() }
            }
            Self::Withdrew(process, reason) => {
                let rank = group.members.iter().position(|member| member.id == *process);
                ErrorKind::PeerFailed {
                    peer: group.peer(rank.unwrap_or(usize::MAX)),
                    reason: reason.clone(),
                }
            }
            Self::Timeout { missing, after } => ErrorKind::Timeout {
                missing: missing.iter().map(|&rank| group.peer(rank)).collect(),
                after: *after,
            },
            Self::Mismatch(claims) => {
                let is_like_ours = |claim: &CallDescription| {
                    claim.rank == group.rank
                        || claim.call.is_some_and(|(seq, theirs)| {
                            own_call(seq).is_some_and(|call| call.fingerprint == theirs)
                        })
                };
                let [first, second] = &**claims;
                let (ours, theirs) =
                    if is_like_ours(second) { (second, first) } else { (first, second) };
                let party = |claim: &CallDescription| Party {
                    peer: group.peer(claim.rank),
                    action: claim.action.clone(),
                    location: claim.location.clone(),
                };
                ErrorKind::Mismatch { theirs: party(theirs).into(), ours: party(ours).into() }
            }
        }
    }
}
