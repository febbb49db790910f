//! One world, as `distworld where` and a post-mortem show it. The manual documents its JSON form, in which
//! fields may be added but none changes. Ranks are those of the world.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Members;
use super::graph::WaitGraph;
use super::record::{Need, Operation, PastCall, Status, Statuses, Waiter};
use crate::types::{ContextId, ExitReason, Member, ProcessId};

/// Of the ranks that one call waits for, so many are listed.
const MOST_AWAITED: usize = 16;

#[derive(Serialize)]
pub(super) struct World {
    pub size: usize,
    /// The rank that gathered the replies.
    pub asked: usize,
    pub most_awaited: Option<MostAwaited>,
    /// The largest first.
    pub communicators: Vec<Communicator>,
    pub ranks: Vec<Rank>,
    /// Set if some recent calls or ranks are left out, for lack of room.
    pub is_truncated: bool,
}

#[derive(Serialize)]
pub(super) struct MostAwaited {
    pub rank: usize,
    /// How many ranks wait for it, directly or through others.
    pub by: usize,
}

#[derive(Serialize)]
pub(super) struct Communicator {
    pub id: String,
    pub size: usize,
    pub first_difference: Option<Difference>,
    /// For each rank that has it open, the last collective that it finished.
    #[serde(skip)]
    pub last_finished: BTreeMap<usize, Option<String>>,
}

/// The first collective of a communicator that its ranks have not all made alike.
#[derive(Serialize)]
pub(super) struct Difference {
    pub collective: u64,
    pub sides: Vec<Side>,
}

#[derive(Serialize)]
pub(super) struct Side {
    pub ranks: Vec<usize>,
    pub has_called: bool,
    /// `None` also if it was too long ago.
    pub call: Option<String>,
    pub location: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Rank {
    pub rank: usize,
    pub host: String,
    pub pid: u32,
    pub state: State,
    pub calls: Vec<Call>,
    pub unmatched_count: usize,
    pub unmatched: Vec<Message>,
    pub recent: Vec<Recent>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Waiting,
    Running,
    Silent,
    Exited,
    Failed,
}

/// A call that is not over.
#[derive(Serialize)]
pub(super) struct Call {
    pub call: String,
    pub location: String,
    pub communicator: String,
    pub waiter: Waiter,
    pub waits_for: Vec<usize>,
}

#[derive(Serialize)]
pub(super) struct Message {
    /// `None` for a rank of another world.
    pub from: Option<usize>,
    pub tag: u32,
    pub contents: String,
    pub location: Option<String>,
    pub communicator: String,
}

#[derive(Serialize)]
pub(super) struct Recent {
    pub call: String,
    pub location: String,
    /// These two are set for a collective.
    pub communicator: Option<String>,
    pub collective: Option<u64>,
}

fn name(context: ContextId) -> String {
    format!("{:016x}", context.0)
}

impl World {
    /// The world of `me`.
    pub(super) fn new(me: &Member, members: &Members, statuses: &Statuses) -> Self {
        let mut world = Vec::from_iter(members.values().filter(|member| member.world == me.world));
        world.sort_unstable_by_key(|member| member.world_rank);
        let rank_of = |id: &ProcessId| {
            members.get(id).filter(|it| it.world == me.world).map(|it| it.world_rank)
        };
        let silent = world.iter().filter(|it| !it.has_exited() && !statuses.contains_key(&it.id));
        let silent = Vec::from_iter(silent.map(|member| member.world_rank));

        let (graph, mut known) = (WaitGraph::new(statuses), BTreeMap::new());
        let mut awaited = |status: &Status, operation: &Operation| -> Vec<usize> {
            let find = || {
                let mut ranks = Vec::from_iter(graph.awaited(operation).iter().filter_map(rank_of));
                let is_of_all =
                    status.comm(operation.context).is_some_and(|it| it.size == world.len());
                // The graph has only those that have replied.
                match &operation.need {
                    Need::Sender(peer) | Need::Receiver(peer) => {
                        ranks = Vec::from_iter(rank_of(peer))
                    }
                    Need::Collective(_) if is_of_all => ranks.extend(&silent),
                    _ => {}
                }
                ranks.sort_unstable();
                ranks.truncate(MOST_AWAITED);
                ranks
            };
            known.entry((operation.context, operation.need.clone())).or_insert_with(find).clone()
        };
        let no_status = Status::default();
        let ranks = Vec::from_iter(world.iter().map(|member| {
            let status = statuses.get(&member.id).unwrap_or(&no_status);
            let waits = status.waits.iter().filter(|_| !status.has_left);
            let calls = waits.flat_map(|wait| wait.operations.iter().map(|it| (wait.waiter, it)));
            let calls = calls.map(|(waiter, operation)| Call {
                call: operation.call.clone(),
                location: operation.location.clone(),
                communicator: name(operation.context),
                waiter,
                waits_for: awaited(status, operation),
            });
            let unmatched = status.unmatched.iter().map(|message| Message {
                from: rank_of(&message.from),
                tag: message.tag,
                contents: message.contents.clone(),
                location: message.location.clone(),
                communicator: name(message.context),
            });
            Rank {
                rank: member.world_rank,
                host: member.host_name.to_string(),
                pid: member.pid,
                state: State::of(member, statuses.get(&member.id)),
                calls: calls.collect(),
                unmatched_count: status.unmatched_count,
                unmatched: unmatched.collect(),
                recent: status.recent.iter().map(Recent::new).collect(),
            }
        }));
        let replies = world.iter().filter_map(|it| Some((it.world_rank, statuses.get(&it.id)?)));
        Self {
            size: world.len(),
            asked: me.world_rank,
            most_awaited: most_awaited(&ranks),
            communicators: communicators(replies),
            ranks,
            is_truncated: false,
        }
    }
}

impl State {
    fn of(member: &Member, status: Option<&Status>) -> Self {
        match (member.exit_reason.get(), status) {
            (Some(reason), _) if reason.is_fatal() && !matches!(reason, ExitReason::Silent(_)) => {
                Self::Failed
            }
            (Some(reason), _) if !reason.is_fatal() => Self::Exited,
            (_, None) => Self::Silent,
            (_, Some(status)) if status.has_left => Self::Exited,
            (_, Some(status)) if status.blocking_waits().next().is_some() => Self::Waiting,
            _ => Self::Running,
        }
    }
}

impl Recent {
    fn new(PastCall { call, location, collective }: &PastCall) -> Self {
        Self {
            call: call.clone(),
            location: location.clone(),
            communicator: collective.map(|(context, _)| name(context)),
            collective: collective.map(|(_, seq)| seq),
        }
    }
}

/// Of the ranks that others wait for, prefers those that do not wait themselves, since they hold up the
/// whole chain behind them.
fn most_awaited(ranks: &[Rank]) -> Option<MostAwaited> {
    let mut waiters = BTreeMap::<usize, BTreeSet<usize>>::new();
    for rank in ranks {
        let is_waiting = rank.state == State::Waiting;
        let calls = rank.calls.iter().filter(|call| (call.waiter != Waiter::Nobody) == is_waiting);
        for &awaited in calls.flat_map(|call| &call.waits_for).filter(|&&it| it != rank.rank) {
            waiters.entry(awaited).or_default().insert(rank.rank);
        }
    }
    let is_free = |rank: usize| ranks.get(rank).is_some_and(|it| it.state != State::Waiting);
    let mut candidates = Vec::from_iter(waiters.keys().copied());
    candidates.sort_by_key(|rank| (!is_free(*rank), std::cmp::Reverse(waiters[rank].len())));
    let count = |rank: usize| {
        let (mut found, mut next) = (BTreeSet::from([rank]), vec![rank]);
        while let Some(awaited) = next.pop() {
            next.extend(
                waiters.get(&awaited).into_iter().flatten().filter(|&&it| found.insert(it)),
            );
        }
        MostAwaited { rank, by: found.len() - 1 }
    };
    let counted = candidates.into_iter().take(MOST_AWAITED).map(count);
    counted.min_by_key(|it| (!is_free(it.rank), std::cmp::Reverse(it.by)))
}

/// One rank's part in a communicator.
struct Part<'a> {
    rank: usize,
    entered: u64,
    calls: BTreeMap<u64, &'a PastCall>,
}

fn communicators<'a>(replies: impl Iterator<Item = (usize, &'a Status)>) -> Vec<Communicator> {
    let mut all = BTreeMap::<_, (Vec<Part<'_>>, BTreeMap<_, _>)>::new();
    for (rank, status) in replies {
        for comm in &status.comms {
            let (parts, open) =
                all.entry((std::cmp::Reverse(comm.size), comm.context)).or_default();
            let calls = status.recent.iter().filter_map(|call| {
                call.collective
                    .filter(|(context, _)| *context == comm.context)
                    .map(|(_, seq)| (seq, call))
            });
            parts.push(Part { rank, entered: comm.entered, calls: calls.collect() });
            open.extend(
                (comm.is_open && !status.has_left).then(|| (rank, comm.last_finished.clone())),
            );
        }
    }
    let describe =
        |((size, context), (parts, last_finished)): ((std::cmp::Reverse<_>, _), (Vec<_>, _))| {
            Communicator {
                id: name(context),
                size: size.0,
                first_difference: first_difference(&parts),
                last_finished,
            }
        };
    all.into_iter().map(describe).collect()
}

/// The same call may come from different lines, so lines are not compared.
fn first_difference(parts: &[Part<'_>]) -> Option<Difference> {
    let least = parts.iter().map(|part| part.entered).min()?;
    let remembered =
        parts.iter().flat_map(|part| part.calls.keys().copied()).filter(|&seq| seq <= least);
    let mut numbers = BTreeSet::from_iter(remembered).into_iter().chain(least.checked_add(1));
    numbers.find_map(|collective| {
        let mut sides = BTreeMap::<_, Side>::new();
        for Part { rank, entered, calls } in parts {
            let (has_called, past) = (*entered >= collective, calls.get(&collective));
            if past.is_none() && collective <= least {
                continue;
            }
            let side = sides.entry((!has_called, past.map(|it| &it.call))).or_insert_with(|| {
                let (call, location) =
                    past.map(|it| (it.call.clone(), it.location.clone())).unzip();
                Side { ranks: Vec::new(), has_called, call, location }
            });
            side.ranks.push(*rank);
        }
        (sides.len() > 1).then(|| Difference { collective, sides: sides.into_values().collect() })
    })
}
