//! The events that gossip spreads to every process, and the keys by which duplicates are dropped.

use serde::{Deserialize, Serialize};

use super::PaxosMessage;
use crate::types::{CallReport, Cause, ContextId, ExitReason, Fingerprint, ProcessId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Exited(ProcessId, ExitReason),
    Failed(ContextId, Cause),
    /// A rank has stalled in this collective. Ranks that made different calls may exchange no data
    /// at all, so this can be the only way for them to find the mismatch.
    Waiting(ContextId, CallReport),
    Paxos(InstanceId, PaxosMessage),
    /// A process aborts the job with this exit status. The processes of the listed worlds exit too.
    Aborted(ProcessId, i32, Vec<ProcessId>),
}

/// Names one instance of consensus: the shrink of communicator `old` into `new`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InstanceId {
    pub old: ContextId,
    pub new: ContextId,
}

/// Events with equal keys are duplicates, and only the first is forwarded. So however many ranks
/// stall in one call, each process forwards only one `Waiting` event.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum EventKey {
    Exited(ProcessId, std::mem::Discriminant<ExitReason>),
    Failed(ContextId),
    Waiting(ContextId, Fingerprint),
    Paxos(InstanceId, (std::mem::Discriminant<PaxosMessage>, usize, usize)),
    Aborted(ProcessId),
}

impl Event {
    pub(super) fn key(&self) -> EventKey {
        match self {
            Self::Exited(id, reason) => EventKey::Exited(*id, std::mem::discriminant(reason)),
            Self::Failed(context, _) => EventKey::Failed(*context),
            Self::Waiting(context, report) => EventKey::Waiting(*context, report.fingerprint),
            Self::Paxos(instance, message) => EventKey::Paxos(*instance, message.key()),
            Self::Aborted(process, ..) => EventKey::Aborted(*process),
        }
    }

    pub(super) fn is_about(&self, context: ContextId) -> bool {
        matches!(self, Self::Failed(id, _) | Self::Waiting(id, _) | Self::Paxos(InstanceId { old: id, .. }, _) if *id == context)
    }
}
