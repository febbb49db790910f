//! Asks every process where it is. The question floods out, and answers retrace its path.

use std::collections::HashMap;
use std::time::Duration;

use crossbeam_channel::Sender;
use mio::Token;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use crate::types::{ContextId, ProcessId};
use crate::util::BoundedMap;

/// A process that has not answered by now is stopped or cut off.
const PATIENCE: Duration = Duration::from_millis(700);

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

/// Who gets the result.
pub(super) enum Asker {
    Call(Sender<Statuses>),
    Tool(Connection),
}

pub(super) struct Open {
    pub asker: Asker,
    pub answers: Statuses,
    since: Duration,
}

pub(super) struct Surveys {
    open: HashMap<u64, Open>,
    /// The neighbour that each question came from; none for our own.
    routes: BoundedMap<u64, Option<Token>>,
    next_id: u64,
}

impl Surveys {
    /// Ids count up from this process's random id, so those of two processes do not meet.
    pub(super) fn new(own: ProcessId) -> Self {
        Self { open: HashMap::new(), routes: BoundedMap::new(1 << 14), next_id: own.0 }
    }

    pub(super) fn begin(&mut self, asker: Asker, now: Duration) -> u64 {
        self.next_id = self.next_id.wrapping_add(1);
        self.open.insert(self.next_id, Open { asker, answers: Statuses::new(), since: now });
        self.next_id
    }

    /// Returns whether the question is new.
    pub(super) fn on_question(&mut self, survey: u64, from: Option<Token>) -> bool {
        self.routes.insert(survey, from)
    }

    /// Where answers to another process's survey go.
    pub(super) fn route(&self, survey: u64) -> Option<Token> {
        *self.routes.get(&survey)?
    }

    pub(super) fn on_answer(&mut self, survey: u64, from: ProcessId, positions: Vec<CommStatus>) {
        self.open.entry(survey).and_modify(|open| drop(open.answers.insert(from, positions)));
    }

    pub(super) fn take_finished(&mut self, now: Duration, live: impl Fn() -> usize) -> Vec<Open> {
        let finished = self
            .open
            .extract_if(|_, open| open.answers.len() >= live() || now - open.since >= PATIENCE);
        finished.map(|(_, open)| open).collect()
    }
}
