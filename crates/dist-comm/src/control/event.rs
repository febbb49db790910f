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
    /// A shrink must know of every process that withdrew, not only of the first.
    Withdrew(ContextId, ProcessId),
    Waiting(ContextId, Fingerprint),
    Paxos(InstanceId, (std::mem::Discriminant<PaxosMessage>, usize, usize)),
    Aborted(ProcessId),
}

impl Event {
    pub(super) fn key(&self) -> EventKey {
        match self {
            Self::Exited(id, reason) => EventKey::Exited(*id, std::mem::discriminant(reason)),
            Self::Failed(context, Cause::Withdrew(id, _)) => EventKey::Withdrew(*context, *id),
            Self::Failed(context, _) => EventKey::Failed(*context),
            Self::Waiting(context, report) => EventKey::Waiting(*context, report.fingerprint),
            Self::Paxos(instance, message) => EventKey::Paxos(*instance, message.key()),
            Self::Aborted(process, ..) => EventKey::Aborted(*process),
        }
    }

    /// The communicator that it is about, if it is about one.
    pub(super) fn subject(&self) -> Option<ContextId> {
        match self {
            Self::Failed(context, _) | Self::Waiting(context, _) => Some(*context),
            Self::Paxos(instance, _) => Some(instance.old),
            Self::Exited(..) | Self::Aborted(..) => None,
        }
    }
}
