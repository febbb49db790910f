//! What the control plane spreads to every process.

use serde::{Deserialize, Serialize};

use super::Note;
use crate::call::Fingerprint;
use crate::group::Cause;
use crate::id::{ContextId, ProcessId};
use crate::process::Departure;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fact {
    Departed(ProcessId, Departure),
    Failed(ContextId, Cause),
    /// Ranks that disagree may exchange no data at all, so one that has waited says what it waits in.
    Waiting(ContextId, Report),
    Vote(Ballot, Note),
    /// Who ends the job, with which exit status, and the worlds that it has communicators with.
    Aborted(ProcessId, i32, Vec<ProcessId>),
}

/// One shrink: of which communicator, and into which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub old: ContextId,
    pub new: ContextId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub rank: usize,
    pub seq: u64,
    pub fingerprint: Fingerprint,
    pub location: Option<String>,
}

/// Facts on one topic say the same, so only the first is passed on. However many ranks wait in a
/// call, that is one flood.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Departed(ProcessId, std::mem::Discriminant<Departure>),
    Failed(ContextId),
    Waiting(ContextId, Fingerprint),
    Vote(Ballot, (std::mem::Discriminant<Note>, usize, usize)),
    Aborted(ProcessId),
}

impl Fact {
    pub(super) fn topic(&self) -> Topic {
        match self {
            Self::Departed(process, how) => Topic::Departed(*process, std::mem::discriminant(how)),
            Self::Failed(context, _) => Topic::Failed(*context),
            Self::Waiting(context, report) => Topic::Waiting(*context, report.fingerprint),
            Self::Vote(ballot, note) => Topic::Vote(*ballot, note.subject()),
            Self::Aborted(process, ..) => Topic::Aborted(*process),
        }
    }

    pub(super) fn is_about(&self, context: ContextId) -> bool {
        matches!(self, Self::Failed(subject, _) | Self::Waiting(subject, _) | Self::Vote(Ballot { old: subject, .. }, _) if *subject == context)
    }
}
