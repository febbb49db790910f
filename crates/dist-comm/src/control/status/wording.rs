//! Puts ranks and their waits into words, at a bounded length however large the job is.

use std::collections::BTreeMap;

use super::Members;
use super::graph::{Processes, WaitGraph};
use super::record::{Need, Operation, Statuses, Unmatched};
use crate::types::ProcessId;

/// How many different waits a report shows, and half as many unmatched messages.
const MOST_SHOWN: usize = 16;
/// How many operations it shows of one rank.
pub(super) const MOST_OPERATIONS: usize = 4;
/// How many ranks, or runs of ranks, a list names.
const MOST_NAMED: usize = 16;

/// Names processes by their ranks in their worlds.
pub(super) struct Wording<'a> {
    members: &'a Members,
    /// Set if the processes are of several worlds, so that a rank alone would be ambiguous.
    needs_pids: bool,
}

impl<'a> Wording<'a> {
    pub(super) fn new(members: &'a Members, processes: &Processes) -> Self {
        let mut worlds = processes.iter().filter_map(|id| Some(members.get(id)?.world));
        let first = worlds.next();
        Self { members, needs_pids: worlds.any(|world| Some(world) != first) }
    }

    /// What each of the `stuck` processes waits in, and the messages that it has not received.
    pub(super) fn waits(
        &self,
        graph: &WaitGraph<'_>,
        statuses: &Statuses,
        stuck: &Processes,
    ) -> String {
        let mut stuck = Vec::from_iter(stuck.iter().copied());
        stuck
            .sort_by_key(|id| self.members.get(id).map(|member| (member.world, member.world_rank)));
        // Ranks that make the same calls at the same lines share a clause.
        let (mut groups, mut places) = (Vec::<(Vec<_>, Vec<_>)>::new(), BTreeMap::new());
        for &id in &stuck {
            let operations =
                Vec::from_iter(statuses[&id].blocking_operations().take(MOST_OPERATIONS));
            let key =
                Vec::from_iter(operations.iter().map(|it| (it.context, &it.call, &it.location)));
            let place = *places.entry(key).or_insert(groups.len());
            groups.extend((place == groups.len()).then(|| (Vec::new(), operations)));
            groups[place].0.push(id);
        }
        let mut clauses =
            Vec::from_iter(groups.iter().take(MOST_SHOWN).map(|(ids, operations)| {
                let calls = Vec::from_iter(operations.iter().map(|it| self.operation(graph, it)));
                let verb = if ids.len() == 1 { "waits" } else { "wait" };
                format!("{} {verb} in {}", self.names(ids), calls.join(" and "))
            }));
        let others: usize = groups.iter().skip(MOST_SHOWN).map(|(ids, _)| ids.len()).sum();
        clauses.extend((others > 0).then(|| format!("{others} more ranks wait in other calls")));

        let messages =
            stuck.iter().flat_map(|id| statuses[id].unmatched.iter().map(|it| (*id, it)));
        let shown = Vec::from_iter(messages.take(MOST_SHOWN / 2));
        let count =
            stuck.iter().fold(0usize, |sum, id| sum.saturating_add(statuses[id].unmatched_count));
        clauses.extend(shown.iter().map(|&(to, message)| self.unmatched(to, message)));
        let others = count.saturating_sub(shown.len());
        clauses.extend((others > 0).then(|| format!("{others} more messages are waiting")));
        clauses.join("; ")
    }

    /// A message's call names its peer already, and a collective's does not.
    fn operation(&self, graph: &WaitGraph<'_>, operation: &Operation) -> String {
        let Operation { call, location, need, .. } = operation;
        let is_collective =
            matches!(need, Need::Collective(_) | Need::Shrink(_) | Need::Meeting(_));
        match graph.awaited(operation) {
            missing if is_collective && !missing.is_empty() => {
                format!("{call} at {location} (for {})", self.names(&missing))
            }
            _ => format!("{call} at {location}"),
        }
    }

    fn unmatched(&self, to: ProcessId, message: &Unmatched) -> String {
        let Unmatched { from, tag, contents, location, .. } = message;
        let location = location.as_ref().map_or(String::new(), |it| format!(", sent at {it}"));
        let [from, to] = [*from, to].map(|id| self.names(&[id]));
        format!("tag {tag} from {from} is waiting to be received by {to} ({contents}{location})")
    }

    fn names(&self, ids: &[ProcessId]) -> String {
        let mut members = Vec::from_iter(ids.iter().filter_map(|id| self.members.get(id)));
        members.sort_by_key(|member| member.world_rank);
        let names = name_ranks(&Vec::from_iter(members.iter().map(|member| member.world_rank)));
        match &members[..] {
            [] => "a rank of another world".to_owned(),
            [member] if self.needs_pids => format!("{names} with pid {}", member.pid),
            [member, ..] if self.needs_pids => {
                format!("{names} (the first with pid {})", member.pid)
            }
            _ => names,
        }
    }
}

/// Such as `rank 2`, or `ranks 0, 1, 3, 8-63`. `ranks` ascend.
pub(super) fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|left, right| left + 1 == *right).flat_map(|run| match run {
        [first, _, _, .., last] => vec![(format!("{first}-{last}"), run.len())],
        short => short.iter().map(|rank| (rank.to_string(), 1)).collect(),
    });
    let (names, counts): (Vec<_>, Vec<_>) = runs.take(MOST_NAMED).unzip();
    match ranks.len() - counts.iter().sum::<usize>() {
        _ if ranks.len() == 1 => format!("rank {}", ranks[0]),
        0 => format!("ranks {}", names.join(", ")),
        others => format!("ranks {} and {others} more", names.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn long_runs_of_ranks_become_ranges_and_long_lists_are_cut() {
        assert_eq!(name_ranks(&[0, 1, 3, 8, 9, 10, 11, 20]), "ranks 0, 1, 3, 8-11, 20");
        assert_eq!(name_ranks(&[7]), "rank 7");
        assert!(name_ranks(&Vec::from_iter((0..200).step_by(2))).ends_with(", 30 and 84 more"));
    }
}
