//! What a process says of itself in reply to a query, and the trait through which it does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::link::MatchCounts;
use crate::types::{ContextId, Meeting, ProcessId};

/// The process, as the status service needs it. No method may wait.
pub(crate) trait Inspect {
    fn status(&self, detail: Detail) -> Status;
    /// `None` unless the program waits for something. It is called several times a second.
    fn stall(&self) -> Option<Stall>;
    /// Ends the waits on the communicators that are named.
    fn on_deadlock(&self, deadlock: &Deadlock);
    /// The waits of this process and of others block each other, and `waits` says how.
    fn on_likely_deadlock(&self, waits: &Arc<str>);
    fn warn(&self, warning: &str);
    fn on_post_mortem(&self, report: String);
}

/// How much a query asks for. Each includes the first, and the last two include the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Detail {
    Communicators,
    Waits,
    Traffic,
    /// Recent calls too, and the communicators that were closed last.
    History,
}

/// Two of these are equal if the program has done nothing between them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stall {
    /// Grows with every call, and whenever a thread begins or ends a wait.
    pub version: u64,
    /// False if the process is known to be able to go on, such as by another thread. It is here so that
    /// the end of that thread begins a new stall, and with it a new probe.
    pub may_be_certain: bool,
}

pub(crate) type Statuses = BTreeMap<ProcessId, Status>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub comms: Vec<CommStatus>,
    pub waits: Vec<Wait>,
    /// `None` if anything but a peer or a thread of the program could end a wait, such as a deadline.
    pub census: Option<Census>,
    /// For how long the program has waited and made no call. The service fills it in.
    pub stalled_for: Duration,
    /// How many messages no receive has matched. `unmatched` has a few of them.
    pub unmatched_count: usize,
    pub unmatched: Vec<Unmatched>,
    /// `None` if it was not asked for, or is too much to send.
    pub traffic: Option<Vec<Traffic>>,
    /// Oldest first.
    pub recent: Vec<PastCall>,
    /// Set if the process left this with its neighbours as it exited.
    pub has_left: bool,
}

/// Where a process is in one communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CommStatus {
    pub context: ContextId,
    pub rank: usize,
    pub size: usize,
    pub is_open: bool,
    pub has_failed: bool,
    /// Whether it has a collective whose deadline may fail it.
    pub has_deadline: bool,
    /// How many collectives it has entered.
    pub entered: u64,
    /// How many times it has called `shrink`.
    pub shrinks: u64,
    /// Whether it has called one with a deadline, which ends that shrink on every rank.
    pub has_timed_shrink: bool,
    /// For each key, how many meetings it has entered. `None` if there are too many keys to send.
    pub meetings: Option<Vec<(u64, u64)>>,
    /// Such as `#811 (all_reduce at train.rs:40)`.
    pub last_finished: Option<String>,
}

/// The threads of a process, read after its waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Census {
    /// Equal for ranks that are threads of one process.
    pub address_space: u64,
    /// All threads but the library's own.
    pub threads: usize,
    /// How many of them have a [`Wait`] in this status.
    pub waiting: usize,
    /// Grows whenever one of them begins or ends a wait.
    pub version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub waiter: Waiter,
    pub operations: Vec<Operation>,
    /// The wait can end with so many of its operations unfinished: 0 in a wait for all.
    pub spare: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Waiter {
    /// It is blocked in the library.
    Thread,
    /// It awaits requests, and may run anything meanwhile.
    Executor,
    /// The operations have been pending for a while, and the program may be testing them.
    Nobody,
}

/// One or more unfinished calls that need the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Operation {
    pub context: ContextId,
    pub need: Need,
    pub count: usize,
    pub has_deadline: bool,
    /// Of the first. Such as `all_reduce #812`, or `recv(rank 2, tag 7)` with the peer's rank in its world.
    pub call: String,
    pub location: String,
}

/// What some program must do before an operation can finish.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Need {
    /// The library will end it, with a result or an error.
    Nothing,
    /// Every rank must enter the collective of this number.
    Collective(u64),
    /// Every live rank must have called `shrink` so many times.
    Shrink(u64),
    Meeting(Meeting),
    /// This process must send.
    Sender(ProcessId),
    /// One of the ranks from `first` to before `end` must send. From the `gone` ones nothing can come.
    AnySender {
        first: usize,
        end: usize,
        gone: Vec<usize>,
    },
    /// This process must receive.
    Receiver(ProcessId),
}

/// A message that no receive has matched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Unmatched {
    pub context: ContextId,
    pub from: ProcessId,
    pub tag: u32,
    /// Such as `12 x f32`.
    pub contents: String,
    pub location: Option<String>,
}

/// The messages between a process and one peer, on one communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub context: ContextId,
    pub peer: ProcessId,
    pub sent: MatchCounts,
    pub received: MatchCounts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PastCall {
    /// Such as `all_reduce(1000 x f32, sum)` or `send(rank 2, tag 7)`.
    pub call: String,
    pub location: String,
    /// A collective's communicator and number.
    pub collective: Option<(ContextId, u64)>,
}

/// A deadlock that has been proved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Deadlock {
    pub stuck: Vec<ProcessId>,
    /// For each of them, the [`Census::version`] at which it was.
    pub versions: Vec<u64>,
    /// The communicators that they wait on.
    pub contexts: Vec<ContextId>,
    pub report: Arc<str>,
}

impl Status {
    /// The communicator, if it is open there.
    pub(crate) fn comm(&self, context: ContextId) -> Option<&CommStatus> {
        self.comms.iter().find(|comm| comm.context == context && comm.is_open)
    }

    /// The waits that hold the program up.
    pub(super) fn blocking_waits(&self) -> impl Iterator<Item = &Wait> {
        self.waits.iter().filter(|wait| wait.waiter != Waiter::Nobody)
    }

    pub(super) fn blocking_operations(&self) -> impl Iterator<Item = &Operation> {
        self.blocking_waits().flat_map(|wait| &wait.operations)
    }
}
