//! A [`World`] as text for a person: where it is now, and what it did last.

use std::collections::BTreeMap;

use super::view::{Communicator, Message, MostAwaited, Rank, Recent, Side, State, World};
use super::wording::{MOST_OPERATIONS, name_ranks};
use crate::types::RECENT;

/// How many lines of one kind a report has, at most.
const MOST_LINES: usize = 12;
/// How many of each rank's calls a post-mortem shows.
const LAST_CALLS: usize = 3;

/// What some ranks are doing in a communicator.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Doing {
    Waiting(String),
    Past(String),
}

impl World {
    /// What `distworld where` prints.
    pub(super) fn whereabouts(&self) -> String {
        let absent =
            self.ranks.iter().filter_map(|it| Some((Doing::Past(it.absence()?.into()), it.rank)));
        let mut lines = Vec::from_iter(sentence(absent));
        for comm in &self.communicators {
            let doing = |(&rank, last): (&usize, &Option<String>)| {
                let calls =
                    self.ranks.get(rank)?.calls.iter().filter(|it| it.communicator == comm.id);
                let calls =
                    calls.take(MOST_OPERATIONS).map(|it| format!("{} at {}", it.call, it.location));
                let doing = match (Vec::from_iter(calls).join(" and "), last) {
                    (calls, _) if !calls.is_empty() => Doing::Waiting(calls),
                    (_, Some(call)) => Doing::Past(format!("last finished {call}")),
                    (_, None) => Doing::Past("made no collective call".to_owned()),
                };
                Some((doing, rank))
            };
            let sentence = sentence(comm.last_finished.iter().filter_map(doing));
            lines.extend(sentence.map(|it| format!("communicator of {}: {it}", comm.size)));
        }
        lines.extend(self.most_awaited.iter().map(|MostAwaited { rank, by }| {
            let plural = if *by == 1 { "" } else { "s" };
            format!("others wait most for rank {rank}: it holds up {by} rank{plural}")
        }));
        let messages =
            self.ranks.iter().flat_map(|it| it.unmatched.iter().map(|message| (it.rank, message)));
        lines.extend(messages.take(MOST_LINES).map(|(to, Message { from, tag, location, .. })| {
            let from = from.map_or("another world".to_owned(), |rank| format!("rank {rank}"));
            let location = location.as_ref().map_or(String::new(), |it| format!(", sent at {it}"));
            format!("rank {to} has not received tag {tag} from {from}{location}")
        }));
        lines.push(format!("recent calls of rank {}:", self.asked));
        let recent = self.ranks.get(self.asked).map_or(&[][..], |rank| rank.last(RECENT));
        lines.extend(recent.iter().map(|call| format!("  {call}")));
        lines.join("\n")
    }

    /// Where the ranks first differ, and the last calls of each.
    pub(super) fn post_mortem(&self) -> String {
        let mut lines = vec!["what the ranks did last:".to_owned()];
        lines.extend(self.communicators.iter().filter_map(Communicator::difference).take(2));
        let mut groups = BTreeMap::<String, Vec<usize>>::new();
        for rank in &self.ranks {
            let calls =
                Vec::from_iter(rank.last(LAST_CALLS).iter().map(Recent::to_string)).join(", then ");
            let text = match rank.absence() {
                Some(absence) if calls.is_empty() => format!(" {absence}"),
                Some(absence) => format!(" ({absence}): {calls}"),
                None if calls.is_empty() => " made no call".to_owned(),
                None => format!(": {calls}"),
            };
            groups.entry(text).or_default().push(rank.rank);
        }
        // The ranks that stand out are the ones to look at.
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let others: usize =
            groups.drain(MOST_LINES.min(groups.len())..).map(|(_, it)| it.len()).sum();
        groups.sort_by_key(|(_, ranks)| ranks[0]);
        lines.extend(groups.iter().map(|(text, ranks)| format!("{}{text}", name_ranks(ranks))));
        lines.extend((others > 0).then(|| format!("and {others} more ranks")));
        lines.join("\n  ")
    }
}

impl Rank {
    fn last(&self, count: usize) -> &[Recent] {
        &self.recent[self.recent.len().saturating_sub(count)..]
    }

    fn absence(&self) -> Option<&'static str> {
        match self.state {
            State::Waiting | State::Running => None,
            State::Silent => Some("did not answer"),
            State::Exited => Some("exited"),
            State::Failed => Some("failed"),
        }
    }
}

impl Communicator {
    fn difference(&self) -> Option<String> {
        let difference = self.first_difference.as_ref()?;
        let side = |Side { ranks, has_called, call, location }: &Side| match call
            .as_ref()
            .zip(location.as_ref())
        {
            Some((call, location)) => format!("{} called {call} at {location}", name_ranks(ranks)),
            None if *has_called => format!("{} called it", name_ranks(ranks)),
            None => format!("{} did not call it", name_ranks(ranks)),
        };
        Some(format!(
            "they first differ at collective #{} of a communicator of {}: {}",
            difference.collective,
            self.size,
            Vec::from_iter(difference.sides.iter().take(MOST_OPERATIONS).map(side)).join("; ")
        ))
    }
}

/// Such as `#812 all_reduce(1000 x f32, sum) at train.rs:40`.
impl std::fmt::Display for Recent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.collective.iter().try_for_each(|seq| write!(f, "#{seq} "))?;
        write!(f, "{} at {}", self.call, self.location)
    }
}

/// A clause for the ranks that do each thing. `None` if there are no ranks.
fn sentence(ranks: impl Iterator<Item = (Doing, usize)>) -> Option<String> {
    let mut groups = BTreeMap::<Doing, Vec<usize>>::new();
    ranks.for_each(|(doing, rank)| groups.entry(doing).or_default().push(rank));
    let clause = |(doing, ranks): (Doing, Vec<usize>)| match doing {
        Doing::Waiting(call) if ranks.len() == 1 => {
            format!("{} waits in {call}", name_ranks(&ranks))
        }
        Doing::Waiting(call) => format!("{} wait in {call}", name_ranks(&ranks)),
        Doing::Past(what) => format!("{} {what}", name_ranks(&ranks)),
    };
    (!groups.is_empty()).then(|| Vec::from_iter(groups.into_iter().map(clause)).join("; "))
}
