//! Ordered sets of processes. Their calls involve no other process.

use std::collections::{HashMap, HashSet};

use super::Rank;
use super::processes::{self, ProcessId};

/// Gives a group's processes. Other crates cannot name this trait, and so cannot make groups.
pub trait AsProcesses {
    #[doc(hidden)]
    fn processes(&self) -> &[ProcessId];
}

/// A group that MPI defines.
#[derive(Clone, Copy, Debug)]
pub struct SystemGroup(());

/// A group that a program has made.
#[derive(Debug)]
pub struct UserGroup(pub(super) Vec<ProcessId>);

/// How two groups compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupRelation {
    /// They have the same processes in the same order.
    Identical,
    /// They have the same processes in another order.
    Similar,
    /// They have different processes.
    Unequal,
}

impl SystemGroup {
    /// The group of no process.
    pub fn empty() -> Self {
        Self(())
    }
}

impl AsProcesses for SystemGroup {
    fn processes(&self) -> &[ProcessId] {
        &[]
    }
}

impl AsProcesses for UserGroup {
    fn processes(&self) -> &[ProcessId] {
        &self.0
    }
}

impl Group for SystemGroup {}
impl Group for UserGroup {}

/// An ordered set of processes. A process's place in it is its rank.
pub trait Group: AsProcesses {
    /// Its processes, and then those that only `other` has.
    fn union<G: Group>(&self, other: &G) -> UserGroup
    where
        Self: Sized,
    {
        UserGroup([self.processes(), &other.difference(self).0].concat())
    }

    /// Those of its processes that `other` has too.
    fn intersection<G: Group>(&self, other: &G) -> UserGroup
    where
        Self: Sized,
    {
        select(self.processes(), other.processes(), true)
    }

    /// Those of its processes that `other` lacks.
    fn difference<G: Group>(&self, other: &G) -> UserGroup
    where
        Self: Sized,
    {
        select(self.processes(), other.processes(), false)
    }

    /// Its processes of these `ranks`, in that order.
    #[track_caller]
    fn include(&self, ranks: &[Rank]) -> UserGroup {
        let included = at(self.processes(), ranks);
        assert!(
            HashSet::<&Rank>::from_iter(ranks).len() == ranks.len(),
            "a rank is listed twice in {ranks:?}"
        );
        UserGroup(included)
    }

    /// Its processes of all other ranks.
    #[track_caller]
    fn exclude(&self, ranks: &[Rank]) -> UserGroup {
        select(self.processes(), &at(self.processes(), ranks), false)
    }

    /// How many processes it has.
    fn size(&self) -> Rank {
        self.processes().len() as Rank
    }

    /// This process's rank, if it is a member.
    #[track_caller]
    fn rank(&self) -> Option<Rank> {
        let own = processes::own();
        self.processes().iter().position(|&process| process == own).map(|rank| rank as Rank)
    }

    /// The rank in `other` of the process that has `rank` here.
    #[track_caller]
    fn translate_rank<G: Group>(&self, rank: Rank, other: &G) -> Option<Rank>
    where
        Self: Sized,
    {
        let process = at(self.processes(), &[rank])[0];
        other.processes().iter().position(|&it| it == process).map(|rank| rank as Rank)
    }

    /// The same for several ranks.
    #[track_caller]
    fn translate_ranks<G: Group>(&self, ranks: &[Rank], other: &G) -> Vec<Option<Rank>>
    where
        Self: Sized,
    {
        ranks_in(&at(self.processes(), ranks), other.processes())
    }

    /// Compares its processes with those of `other`.
    fn compare<G: Group>(&self, other: &G) -> GroupRelation
    where
        Self: Sized,
    {
        if self.processes() == other.processes() {
            GroupRelation::Identical
        } else if self.size() == other.size() && self.difference(other).0.is_empty() {
            GroupRelation::Similar
        } else {
            GroupRelation::Unequal
        }
    }
}

pub(super) fn ranks_in(processes: &[ProcessId], group: &[ProcessId]) -> Vec<Option<Rank>> {
    let ranks = HashMap::<_, _>::from_iter(group.iter().zip(0..));
    processes.iter().map(|process| ranks.get(process).copied()).collect()
}

/// Those of `processes` that are in `other`, or those that are not.
fn select(processes: &[ProcessId], other: &[ProcessId], are_in: bool) -> UserGroup {
    let other = HashSet::<&ProcessId>::from_iter(other);
    UserGroup(processes.iter().filter(|it| other.contains(it) == are_in).copied().collect())
}

#[track_caller]
fn at(processes: &[ProcessId], ranks: &[Rank]) -> Vec<ProcessId> {
    if let Some(rank) = ranks.iter().find(|&&rank| !(0..processes.len() as Rank).contains(&rank)) {
        panic!("there is no rank {rank} in a group of {}", processes.len());
    }
    ranks.iter().map(|&rank| processes[rank as usize]).collect()
}
