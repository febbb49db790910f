//! What the control plane spreads to every process.

use serde::{Deserialize, Serialize};

use super::PaxosMessage;
use crate::types::{CallReport, Cause, ContextId, ExitReason, Fingerprint, ProcessId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Exited(ProcessId, ExitReason),
    Failed(ContextId, Cause),
    /// Ranks that disagree may exchange no data at all, so one that has waited says what it waits in.
    Waiting(ContextId, CallReport),
    Paxos(InstanceId, PaxosMessage),
    /// Who ends the job, with which exit status, and the worlds that it has communicators with.
    Aborted(ProcessId, i32, Vec<ProcessId>),
}

/// One shrink: of which communicator, and into which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InstanceId {
    pub old: ContextId,
    pub new: ContextId,
}

/// Facts on one topic say the same, so only the first is passed on. However many ranks wait in a
/// call, that is one flood.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Exited(ProcessId, std::mem::Discriminant<ExitReason>),
    Failed(ContextId),
    Waiting(ContextId, Fingerprint),
    Paxos(InstanceId, (std::mem::Discriminant<PaxosMessage>, usize, usize)),
    Aborted(ProcessId),
}

impl Event {
    pub(super) fn topic(&self) -> Topic {
        match self {
            Self::Exited(process, how) => Topic::Exited(*process, std::mem::discriminant(how)),
            Self::Failed(context, _) => Topic::Failed(*context),
            Self::Waiting(context, report) => Topic::Waiting(*context, report.fingerprint),
            Self::Paxos(instance, note) => Topic::Paxos(*instance, note.subject()),
            Self::Aborted(process, ..) => Topic::Aborted(*process),
        }
    }

    pub(super) fn is_about(&self, context: ContextId) -> bool {
        matches!(self, Self::Failed(subject, _) | Self::Waiting(subject, _) | Self::Paxos(InstanceId { old: subject, .. }, _) if *subject == context)
    }
}
