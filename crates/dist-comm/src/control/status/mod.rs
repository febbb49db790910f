//! Status queries: one process asks all the others which calls they are in. The query is gossiped,
//! each process remembers which neighbour it came from, and the replies follow those routes back.
//!
//! Opens no socket and reads no clock: the driver passes a [`Context`], and carries out each [`Output`].

mod job_status;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
pub use job_status::job_status;
use mio::Token;
use serde::{Deserialize, Serialize};

use crate::types::{ContextId, Member, ProcessId};
use crate::util::{BoundedMap, IdMap};

/// A process that has not replied after this long is taken to be stopped or cut off.
const TIMEOUT: Duration = Duration::from_millis(700);

/// What the process can say of itself. No method may wait.
pub(crate) trait Inspect {
    fn statuses(&self) -> Vec<CommStatus>;
    /// This process's last collectives, as text for a person.
    fn recent_calls(&self) -> String;
}

/// Where a process is in one communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CommStatus {
    pub context: ContextId,
    pub size: usize,
    /// How many collectives it has entered.
    pub entered: u64,
    /// The calls that it is in.
    pub waiting: Vec<String>,
    /// Such as `#811, all_reduce at train.rs:40`.
    pub last_finished: Option<String>,
}

pub(crate) type Statuses = IdMap<ProcessId, Vec<CommStatus>>;

/// Who gets the result of a query.
pub(crate) enum Requester {
    /// A stalled call of this process.
    Call(Sender<Statuses>),
    /// A tool such as `distworld where`, on this connection.
    Tool(Token),
}

/// What neighbours send to each other.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum StatusMessage {
    Query { query: u64 },
    Reply { query: u64, from: ProcessId, statuses: Vec<CommStatus> },
}

/// What the driver knows, and where it takes its orders from.
pub(super) struct Context<'a> {
    pub now: Duration,
    pub me: &'a Member,
    /// Every process that this one knows, itself and those that have exited included.
    pub members: &'a IdMap<ProcessId, Arc<Member>>,
    pub process: &'a dyn Inspect,
    pub outputs: Vec<Output>,
}

/// What the driver is to do.
pub(super) enum Output {
    /// Send this to every neighbour but one.
    Broadcast(StatusMessage, Option<Token>),
    Send(StatusMessage, Token),
    /// Send this to a tool, and close its connection.
    Answer(String, Token),
    /// Wake the threads that are asleep in calls.
    Wake,
}

/// A query that this process began.
struct Query {
    requester: Requester,
    statuses: Statuses,
    since: Duration,
}

pub(super) struct StatusService {
    pending: BTreeMap<u64, Query>,
    /// The neighbour that each query came from, or `None` if this process began it.
    routes: BoundedMap<u64, Option<Token>>,
    next_id: u64,
}

impl StatusService {
    /// Query ids count up from this process's random id, so those of two processes do not collide.
    pub(super) fn new(own: ProcessId) -> Self {
        Self { pending: BTreeMap::new(), routes: BoundedMap::new(1 << 14), next_id: own.0 }
    }

    pub(super) fn on_request(&mut self, requester: Requester, context: &mut Context<'_>) {
        self.next_id = self.next_id.wrapping_add(1);
        let query = Query { requester, statuses: Statuses::default(), since: context.now };
        self.pending.insert(self.next_id, query);
        self.on_query(self.next_id, None, context);
    }

    pub(super) fn on_message(
        &mut self,
        message: StatusMessage,
        neighbour: Token,
        context: &mut Context<'_>,
    ) {
        match message {
            StatusMessage::Query { query } => self.on_query(query, Some(neighbour), context),
            StatusMessage::Reply { query, from, statuses } => {
                self.route_reply(query, from, statuses, context)
            }
        }
    }

    /// Answers the queries that have timed out, or have a reply of every live process. The driver calls
    /// it at the end of each of its turns, so at least once a tick.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) {
        let Context { now, me, members, process, outputs } = context;
        let live = || members.values().filter(|member| !member.has_exited()).count();
        let is_finished = |it: &Query| it.statuses.len() >= live() || *now - it.since >= TIMEOUT;
        for (_, query) in self.pending.extract_if(.., |_, query| is_finished(query)) {
            match query.requester {
                Requester::Call(result) => {
                    let _ = result.send(query.statuses);
                    outputs.push(Output::Wake);
                }
                Requester::Tool(tool) => {
                    let mut members: Vec<_> = members.values().map(|member| &**member).collect();
                    members.retain(|member| member.world == me.world);
                    members.sort_unstable_by_key(|member| member.world_rank);
                    let recent = process.recent_calls();
                    let report = job_status::describe(&members, &query.statuses, &recent);
                    outputs.push(Output::Answer(report, tool));
                }
            }
        }
    }

    fn on_query(&mut self, query: u64, from: Option<Token>, context: &mut Context<'_>) {
        if self.routes.insert(query, from) {
            context.outputs.push(Output::Broadcast(StatusMessage::Query { query }, from));
            self.route_reply(query, context.me.id, context.process.statuses(), context);
        }
    }

    /// Sends a reply one hop towards the process that asked, or records it if that is this process.
    fn route_reply(
        &mut self,
        query: u64,
        from: ProcessId,
        statuses: Vec<CommStatus>,
        context: &mut Context<'_>,
    ) {
        if let Some(&Some(next)) = self.routes.get(&query) {
            context
                .outputs
                .push(Output::Send(StatusMessage::Reply { query, from, statuses }, next));
        } else if context.members.contains_key(&from) {
            self.pending.entry(query).and_modify(|it| drop(it.statuses.insert(from, statuses)));
        }
    }
}

/// Takes a neighbour's message as if it answered a tool's query, and words the report.
#[cfg(any(test, fuzzing))]
pub(super) fn fuzz(message: StatusMessage, me: &Arc<Member>) {
    let (now, members) = (Duration::ZERO, IdMap::from_iter([(me.id, Arc::clone(me))]));
    let mut context = Context { now, me, members: &members, process: &Idle, outputs: Vec::new() };
    let mut service = StatusService::new(me.id);
    service.on_request(Requester::Tool(Token(0)), &mut context);
    service.on_message(message, Token(1), &mut context);
    service.poll(&mut context);
}

/// A process that is in no communicator, for tests of the control plane alone.
#[cfg(any(test, fuzzing))]
pub(super) struct Idle;

#[cfg(any(test, fuzzing))]
impl Inspect for Idle {
    fn statuses(&self) -> Vec<CommStatus> {
        Vec::new()
    }

    fn recent_calls(&self) -> String {
        String::new()
    }
}
