//! The wait-for graph of one round of replies, and the processes in it that can never go on.
//!
//! An operation is *blocked* by a set of processes if it cannot finish until the program of one of them
//! makes another call. That follows from counts, and never from how long something has taken:
//!
//! - No collective finishes before all its ranks have entered it, so any one that has not blocks it.
//! - A receive that has no message is blocked by its sender, and a wildcard by all its senders together,
//!   unless a message is in flight. Likewise a send that waits for its receive.
//!
//! A process that has not replied blocks nothing, so a lost reply can only hide a deadlock.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{CommStatus, Need, Operation, Status, Statuses};
use crate::link::MatchCounts;
use crate::types::{ContextId, ProcessId};

pub(super) type Processes = BTreeSet<ProcessId>;

/// How much is to be shown of a deadlock.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Certainty {
    Certain,
    /// What threads that are not waiting may do is left aside, and so are timeouts.
    Likely,
}

pub(super) struct WaitGraph<'a> {
    statuses: &'a Statuses,
    /// The processes that have each communicator open.
    comms: BTreeMap<ContextId, BTreeMap<ProcessId, &'a CommStatus>>,
    /// Communicators whose waits will end by an error: they have failed, or a rank is shrinking them.
    failing: BTreeSet<ContextId>,
    /// Communicators that a send or a collective fails if its deadline passes.
    timed: BTreeSet<ContextId>,
    /// Communicators that some rank shrinks with a deadline.
    timed_shrinks: BTreeSet<ContextId>,
    /// Channels on which a frame that could match is in flight: the communicator, to whom, and from whom.
    in_flight: BTreeSet<(ContextId, ProcessId, ProcessId)>,
}

/// The operations that need the same of the same processes.
struct Gate {
    /// They are blocked until so many more of those processes are found able to go on.
    closed_by: usize,
    /// The index of each wait that has any, and how many it has.
    waits: Vec<(usize, usize)>,
}

impl<'a> WaitGraph<'a> {
    pub(super) fn new(statuses: &'a Statuses) -> Self {
        let (mut comms, mut failing) = (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeSet::new());
        let mut timed = BTreeSet::new();
        let mut ends = BTreeMap::<_, [MatchCounts; 2]>::new();
        let has_traffic = |id| statuses.get(&id).is_some_and(|it| it.traffic.is_some());
        for (&id, status) in statuses.iter().filter(|(_, status)| !status.has_left) {
            for comm in status.comms.iter().filter(|comm| comm.is_open) {
                comms.entry(comm.context).or_default().insert(id, comm);
                failing.extend((comm.has_failed || comm.shrinks > 0).then_some(comm.context));
                timed.extend(comm.has_deadline.then_some(comm.context));
            }
            let operations = status.waits.iter().flat_map(|wait| &wait.operations);
            let sends =
                operations.filter(|it| it.has_deadline && matches!(it.need, Need::Receiver(_)));
            timed.extend(sends.map(|send| send.context));
            for traffic in status.traffic.iter().flatten().filter(|it| has_traffic(it.peer)) {
                ends.entry((traffic.context, traffic.peer, id)).or_default()[0] = traffic.sent;
                ends.entry((traffic.context, id, traffic.peer)).or_default()[1] = traffic.received;
            }
        }
        ends.retain(|_, [sent, received]| sent != received);
        let shrinks = statuses.values().flat_map(|it| &it.comms).filter(|it| it.has_timed_shrink);
        let timed_shrinks = shrinks.map(|comm| comm.context).collect();
        Self {
            statuses,
            comms,
            failing,
            timed,
            timed_shrinks,
            in_flight: ends.into_keys().collect(),
        }
    }

    /// The processes whose programs an operation waits for, of those that have replied.
    pub(super) fn awaited(&self, Operation { context, need, .. }: &Operation) -> Vec<ProcessId> {
        let select = |context, is_awaited: &dyn Fn(&CommStatus) -> bool| {
            let members = self.comms.get(context).into_iter().flatten();
            members.filter(|(_, comm)| is_awaited(comm)).map(|(&id, _)| id).collect()
        };
        match need {
            Need::Nothing => Vec::new(),
            Need::Collective(seq) => select(context, &|comm| comm.entered < *seq),
            Need::Shrink(count) => select(context, &|comm| comm.shrinks < *count),
            Need::Meeting(meeting) => select(&meeting.parent, &|comm| {
                let has_entered =
                    |&(key, entered): &_| key == meeting.key && entered > meeting.number;
                meeting.ranks.binary_search(&comm.rank).is_ok()
                    && comm.meetings.as_ref().is_some_and(|all| !all.iter().any(has_entered))
            }),
            Need::AnySender { first, end, gone } => select(context, &|comm| {
                (*first..*end).contains(&comm.rank) && gone.binary_search(&comm.rank).is_err()
            }),
            // A peer that has closed the communicator says so when asked, which ends the operation.
            Need::Sender(peer) | Need::Receiver(peer) => {
                let is_open = self.comms.get(context).is_some_and(|all| all.contains_key(peer));
                Vec::from_iter(is_open.then_some(*peer))
            }
        }
    }

    /// Whether an operation of `owner` may end whatever the programs do.
    fn may_end(&self, owner: ProcessId, operation: &Operation, certainty: Certainty) -> bool {
        let (context, has_timeouts) = (operation.context, certainty == Certainty::Certain);
        let is_in_flight = |to, from| self.in_flight.contains(&(context, to, from));
        let may_fail = |it| self.failing.contains(it) || (has_timeouts && self.timed.contains(it));
        let is_failing = may_fail(&context);
        (has_timeouts && operation.has_deadline)
            || match &operation.need {
                Need::Nothing => true,
                Need::Shrink(_) => has_timeouts && self.timed_shrinks.contains(&context),
                Need::Collective(_) => is_failing,
                Need::Meeting(meeting) => is_failing || may_fail(&meeting.parent),
                Need::Sender(peer) => is_failing || is_in_flight(owner, *peer),
                Need::Receiver(peer) => {
                    is_failing || is_in_flight(*peer, owner) || is_in_flight(owner, *peer)
                }
                Need::AnySender { .. } => {
                    let [lowest, highest] = [0, u64::MAX].map(|id| (context, owner, ProcessId(id)));
                    is_failing || self.in_flight.range(lowest..=highest).next().is_some()
                }
            }
    }

    /// The largest part of `candidates` in which every wait is blocked by that part alone. It takes time
    /// in proportion to the size of the graph, however long its chains are.
    pub(super) fn stuck(&self, candidates: Processes, certainty: Certainty) -> Processes {
        let (mut gates, mut gate_of) = (Vec::<Gate>::new(), BTreeMap::new());
        let mut closes = BTreeMap::<ProcessId, Vec<usize>>::new();
        // Each wait's process, and by how many its blocked operations exceed those that it can spare.
        let (mut waits, mut freed) = (Vec::new(), Vec::new());
        let statuses = || self.statuses.iter().filter(|(id, _)| candidates.contains(id));
        for (&id, wait) in statuses().flat_map(|(id, it)| it.blocking_waits().map(move |w| (id, w)))
        {
            let mut blocked = 0usize;
            for operation in wait.operations.iter().filter(|it| !self.may_end(id, it, certainty)) {
                let index =
                    *gate_of.entry((operation.context, &operation.need)).or_insert_with(|| {
                        let (closed_by, awaited) = self.gate(operation, &candidates, certainty);
                        awaited
                            .iter()
                            .for_each(|&id| closes.entry(id).or_default().push(gates.len()));
                        gates.push(Gate { closed_by, waits: Vec::new() });
                        gates.len() - 1
                    });
                if gates[index].closed_by > 0 {
                    blocked = blocked.saturating_add(operation.count);
                    gates[index].waits.push((waits.len(), operation.count));
                }
            }
            waits.push((id, blocked.saturating_sub(wait.spare)));
            freed.extend((blocked <= wait.spare).then_some(id));
        }

        // A thread that can go on may act for any rank of its address space.
        let space = |status: &Status| {
            status.census.filter(|_| certainty == Certainty::Certain).map(|it| it.address_space)
        };
        let mut spaces = BTreeMap::<u64, Vec<ProcessId>>::new();
        for (&id, status) in statuses() {
            space(status).inspect(|&space| spaces.entry(space).or_default().push(id));
        }
        let mut stuck = candidates;
        while let Some(id) = freed.pop() {
            if !stuck.remove(&id) {
                continue;
            }
            let siblings = space(&self.statuses[&id]).and_then(|space| spaces.remove(&space));
            freed.extend(siblings.into_iter().flatten());
            for &index in closes.get(&id).into_iter().flatten() {
                let gate = &mut gates[index];
                gate.closed_by = gate.closed_by.saturating_sub(1);
                if gate.closed_by > 0 {
                    continue;
                }
                for (wait, count) in gate.waits.drain(..) {
                    let (owner, excess) = &mut waits[wait];
                    *excess = excess.saturating_sub(count);
                    freed.extend((*excess == 0).then_some(*owner));
                }
            }
        }
        stuck
    }

    /// The candidates that an operation waits for, and how many of them must go on for it to finish.
    fn gate(
        &self,
        operation: &Operation,
        candidates: &Processes,
        certainty: Certainty,
    ) -> (usize, Vec<ProcessId>) {
        let mut awaited = self.awaited(operation);
        let replied = awaited.len();
        awaited.retain(|id| candidates.contains(id));
        let Need::AnySender { first, end, gone } = &operation.need else {
            return (awaited.len(), awaited);
        };
        // A rank that is not accounted for may have sent a message and then closed the communicator.
        let is_complete =
            certainty == Certainty::Likely || replied + gone.len() == (*first..*end).len();
        (usize::from(is_complete && replied > 0 && awaited.len() == replied), awaited)
    }

    /// The processes in which every thread of the program waits, and nothing else can end a wait. With the
    /// `earlier` round, only those that have been so since, and that have said what is in flight.
    pub(super) fn wholly_waiting(&self, earlier: Option<&Statuses>) -> Processes {
        let mut spaces = BTreeMap::<u64, Vec<_>>::new();
        for (id, status) in self.statuses {
            let is_confirmed = |earlier: &Statuses| {
                status.traffic.is_some()
                    && earlier.get(id).is_some_and(|it| it.census == status.census)
            };
            if let Some(census) = status.census.filter(|it| it.waiting > 0 && !status.has_left)
                && earlier.is_none_or(is_confirmed)
            {
                spaces.entry(census.address_space).or_default().push((*id, census));
            }
        }
        spaces.retain(|_, ranks| {
            let waiting = ranks.iter().fold(0usize, |sum, (_, it)| sum.saturating_add(it.waiting));
            ranks.iter().all(|(_, census)| census.threads == waiting)
        });
        spaces.into_values().flatten().map(|(id, _)| id).collect()
    }
}
