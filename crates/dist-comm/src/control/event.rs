//! The events that gossip spreads to every process, and the keys by which duplicates are dropped.
//!
//! A process forwards an event before it acts on it, and replays its recent events to each new
//! connection. So every process sees an event after the recent events that led to it.

use std::mem::{Discriminant, discriminant};

use serde::{Deserialize, Serialize};

use super::PaxosMessage;
use crate::types::{CallReport, Cause, ContextId, ExitReason, Fingerprint, ProcessId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// A process says that it exits, or its host has refused a connection soon after it was last heard.
    Exited(ProcessId, ExitReason),
    /// Its host refuses connections, but it may have gone on without the dialler before it ended.
    FoundGone(ProcessId, ExitReason),
    /// A process in this incarnation has been silent to a watcher.
    Suspect(ProcessId, u32),
    /// Its refutation, with its new incarnation.
    Alive(ProcessId, u32),
    /// The first process has seen the link to the second end, and asks whether that one still runs.
    LinkClosed(LinkId),
    /// The answer: it does, so the link broke.
    LinkBroken(LinkId),
    Failed(ContextId, Cause),
    /// A rank has stalled in this collective. Ranks that made different calls may exchange no data
    /// at all, so this can be the only way for them to find the mismatch.
    Waiting(ContextId, CallReport),
    Paxos(InstanceId, PaxosMessage),
    /// A process aborts the job with this exit status. The processes of the listed worlds exit too.
    Aborted(ProcessId, i32, Vec<ProcessId>),
}

/// Names one link: its two ends, and how many links between them have broken before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LinkId {
    pub ends: [ProcessId; 2],
    pub generation: u32,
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
    Exit(Discriminant<Event>, ProcessId, Discriminant<ExitReason>),
    Incarnation(Discriminant<Event>, ProcessId, u32),
    Link(Discriminant<Event>, LinkId),
    Failed(ContextId),
    /// A shrink must know of every process that withdrew, not only of the first.
    Withdrew(ContextId, ProcessId),
    Waiting(ContextId, Fingerprint),
    Paxos(InstanceId, (Discriminant<PaxosMessage>, usize, u32)),
    Aborted(ProcessId),
}

impl Event {
    pub(super) fn key(&self) -> EventKey {
        let kind = discriminant(self);
        match self {
            Self::Exited(id, reason) | Self::FoundGone(id, reason) => {
                EventKey::Exit(kind, *id, discriminant(reason))
            }
            Self::Suspect(id, number) | Self::Alive(id, number) => {
                EventKey::Incarnation(kind, *id, *number)
            }
            Self::LinkClosed(link) | Self::LinkBroken(link) => EventKey::Link(kind, *link),
            Self::Failed(context, Cause::Withdrew(id, ..)) => EventKey::Withdrew(*context, *id),
            Self::Failed(context, _) => EventKey::Failed(*context),
            Self::Waiting(context, report) => EventKey::Waiting(*context, report.fingerprint),
            Self::Paxos(instance, message) => EventKey::Paxos(*instance, message.key()),
            Self::Aborted(process, ..) => EventKey::Aborted(*process),
        }
    }

    /// If a shrink cannot do without this event: the key that it shares with those that it replaces.
    pub(super) fn shrink_key(&self) -> Option<EventKey> {
        match self.key() {
            EventKey::Paxos(instance, (kind, rank, _)) => {
                Some(EventKey::Paxos(instance, (kind, rank, 0)))
            }
            key => matches!(key, EventKey::Withdrew(..)).then_some(key),
        }
    }

    /// The communicator that it is about, if it is about one.
    pub(super) fn subject(&self) -> Option<ContextId> {
        match self {
            Self::Failed(context, _) | Self::Waiting(context, _) => Some(*context),
            Self::Paxos(instance, _) => Some(instance.old),
            _ => None,
        }
    }
}
