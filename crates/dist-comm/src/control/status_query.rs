//! Status queries: one process asks all the others which calls they are in. The query is gossiped,
//! each process remembers which neighbour it came from, and the replies follow those routes back.

use std::collections::HashMap;
use std::time::Duration;

use crossbeam_channel::Sender;
use mio::Token;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use crate::types::{ContextId, ProcessId};
use crate::util::BoundedMap;

/// A process that has not replied after this long is taken to be stopped or cut off.
const TIMEOUT: Duration = Duration::from_millis(700);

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

pub(crate) type Statuses = HashMap<ProcessId, Vec<CommStatus>>;

/// Who gets the result: a stalled call of this process, or a tool such as `distworld where`.
pub(super) enum Requester {
    Call(Sender<Statuses>),
    Tool(Connection),
}

/// A query that this process began.
pub(super) struct Query {
    pub requester: Requester,
    pub statuses: Statuses,
    since: Duration,
}

pub(super) struct StatusQueries {
    pending: HashMap<u64, Query>,
    /// The neighbour that each query came from, or `None` if this process began it.
    routes: BoundedMap<u64, Option<Token>>,
    next_id: u64,
}

impl StatusQueries {
    /// Query ids count up from this process's random id, so those of two processes do not collide.
    pub(super) fn new(own: ProcessId) -> Self {
        Self { pending: HashMap::new(), routes: BoundedMap::new(1 << 14), next_id: own.0 }
    }

    pub(super) fn begin(&mut self, requester: Requester, now: Duration) -> u64 {
        self.next_id = self.next_id.wrapping_add(1);
        let query = Query { requester, statuses: Statuses::new(), since: now };
        self.pending.insert(self.next_id, query);
        self.next_id
    }

    /// Returns whether the query is new.
    pub(super) fn on_query(&mut self, query: u64, from: Option<Token>) -> bool {
        self.routes.insert(query, from)
    }

    /// The neighbour to which replies go, if another process began the query.
    pub(super) fn route(&self, query: u64) -> Option<Token> {
        *self.routes.get(&query)?
    }

    pub(super) fn on_reply(&mut self, query: u64, from: ProcessId, statuses: Vec<CommStatus>) {
        self.pending.entry(query).and_modify(|it| drop(it.statuses.insert(from, statuses)));
    }

    /// Removes the queries that have timed out, or have as many replies as there are `live`
    /// processes.
    pub(super) fn take_finished(&mut self, now: Duration, live: impl Fn() -> usize) -> Vec<Query> {
        let is_finished = |it: &Query| it.statuses.len() >= live() || now - it.since >= TIMEOUT;
        self.pending.extract_if(|_, query| is_finished(query)).map(|(_, query)| query).collect()
    }
}
