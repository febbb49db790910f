//! What must hold at the end of every run.

use super::Run;
use super::faults::{Fault, Kind};
use super::program::Milestone;
use crate::types::ContextId;

impl Run {
    /// Returns how the run ended, for a tally, or else which promise it broke.
    pub(super) fn check(&self) -> Result<String, String> {
        let hung = Vec::from_iter(
            (0..self.plan.size).filter(|&it| !self.net.borrow().hosts[it].has_exited),
        );
        if !hung.is_empty() {
            return Err(format!("ranks {hung:?} never ended"));
        }
        let (mut context, mut members) = (self.world, Vec::from_iter(0..self.roster.first_members));
        let (mut has_grown, has_reset_a_link) = (false, self.net.borrow().has_reset_a_link());
        loop {
            let went_on = self.milestones(context).filter_map(|(_, it)| match it {
                Milestone::WentOn(next, ranks) => Some((*next, ranks)),
                _ => None,
            });
            let went_on = Vec::from_iter(went_on);
            if let Some(other) = went_on.iter().find(|ranks| **ranks != went_on[0]) {
                return Err(format!("two worlds went on: {:?} and {other:?}", went_on[0]));
            }
            // A rank that has finished takes no part in a shrink, and a deadline leaves live ranks out.
            let has_finished =
                self.milestones(context).any(|(_, it)| matches!(it, Milestone::Finished));
            let (due, size) =
                (self.due(context, &members), went_on.first().map_or(0, |it| it.1.len()));
            if !has_finished && self.plan.shrink_timeout.is_none() && size < due {
                return Err(format!("{due} of {members:?} could have gone on, but {size} did"));
            }
            // What strikes a newcomer is nothing to the first world, which never has it.
            let is_own = |fault: &&Fault| match fault.kind {
                Kind::Pause(rank) | Kind::Kill(rank) | Kind::Exit(rank) => members.contains(&rank),
                _ => true,
            };
            let is_failure =
                |it: &Milestone| matches!(it, Milestone::Failed(_) | Milestone::GaveUp(_));
            let has_failed = self.milestones(context).any(|(_, it)| is_failure(it));
            let mut faults =
                self.plan.faults.iter().filter(|it| context != self.world || is_own(it));
            if has_failed && !has_reset_a_link && faults.all(Fault::is_harmless) {
                return Err("a fault that was harmless, or struck only newcomers, caused an error"
                    .to_owned());
            }
            let outcome = match went_on.first() {
                Some(&(next, ranks)) => {
                    has_grown |= ranks.len() > members.len();
                    (context, members) = (next, ranks.clone());
                    continue;
                }
                None if !has_finished => "no majority was left",
                None if context == self.world => "the first world finished",
                None if members.len() == self.plan.size => "all ranks went on",
                None => "a smaller world went on",
            };
            let was_tried = self.roster.ticket.borrow().is_some();
            let is_quiet = !has_reset_a_link && self.plan.faults.iter().all(Fault::is_harmless);
            if was_tried && !has_grown && is_quiet {
                return Err("newcomers were passed over for no reason".to_owned());
            }
            let newcomers = match (has_grown, was_tried) {
                (true, _) => ", after a grow",
                (false, true) => ", without the newcomers",
                (false, false) => "",
            };
            return Ok(format!("{outcome}{newcomers}"));
        }
    }

    fn milestones(&self, context: ContextId) -> impl Iterator<Item = (usize, &Milestone)> {
        self.ranks.iter().enumerate().flat_map(move |(rank, it)| {
            it.history.iter().filter(move |it| it.1 == context).map(move |it| (rank, &it.2))
        })
    }

    /// How many of `members` must go on from a shrink of theirs: the most that no fault has struck or come
    /// between, if they are a majority. Where there are only deaths, they need not be. Those that were cut
    /// off before they learnt of this communicator do not count.
    fn due(&self, context: ContextId, members: &[usize]) -> usize {
        let faults = || self.plan.faults.iter().filter(|it| !it.is_harmless()).map(|it| &it.kind);
        let is_in = |rank: usize| {
            let is_entry =
                |(.., it): &(_, _, _)| matches!(it, Milestone::WentOn(next, _) if *next == context);
            context == self.world || self.ranks[rank].history.iter().any(is_entry)
        };
        let is_struck = |rank| {
            faults().any(
                |it| matches!(it, Kind::Pause(r) | Kind::Kill(r) | Kind::Exit(r) if *r == rank),
            )
        };
        let most = self.largest_clique(&Vec::from_iter(
            members.iter().copied().filter(|&it| is_in(it) && !is_struck(it)),
        ));
        let is_network_sound =
            faults().all(|it| matches!(it, Kind::Kill(_) | Kind::Exit(_) | Kind::Reset { .. }));
        if is_network_sound || 2 * most > members.len() { most } else { 0 }
    }

    fn largest_clique(&self, ranks: &[usize]) -> usize {
        let Some((&first, rest)) = ranks.split_first() else { return 0 };
        let is_whole = |other: &usize| {
            !self.struck.contains(&(first, *other)) && !self.struck.contains(&(*other, first))
        };
        let friends = Vec::from_iter(rest.iter().copied().filter(is_whole));
        let without = if friends.len() < rest.len() { self.largest_clique(rest) } else { 0 };
        without.max(1 + self.largest_clique(&friends))
    }
}
