//! A group, in MPI's sense: an ordered list of processes, in which a process's index is its rank.
//!
//! An intercommunicator has one group for both of its sides, parents first. "Local" then means this
//! process's side, and "remote" the other.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ContextId, Derived, Member, Peer, ProcessId};
use crate::util::IdMap;

/// The members of one communicator, as one of them sees them.
pub(crate) struct Group {
    pub context: ContextId,
    /// This process's rank.
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// Set in an intercommunicator.
    pub first_side_size: Option<usize>,
    pub meeting: Option<Meeting>,
    ranks: IdMap<ProcessId, usize>,
}

/// A communicator that users never see, on which a subgroup's members make the one collective that forms
/// the subgroup.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Meeting {
    pub parent: ContextId,
    /// A digest of the members and their tag.
    pub key: u64,
    /// How many meetings had that key before.
    pub number: u64,
    /// Each member's rank in the parent, by which errors name it. They ascend.
    pub ranks: Vec<usize>,
}

impl Group {
    pub(crate) fn new(context: ContextId, rank: usize, members: Vec<Arc<Member>>) -> Self {
        let ranks = members.iter().enumerate().map(|(rank, member)| (member.id, rank)).collect();
        Self { context, rank, members, first_side_size: None, meeting: None, ranks }
    }

    /// The group of a newly joined world.
    pub(crate) fn world(rank: usize, members: Vec<Arc<Member>>) -> Self {
        Self::new(members[0].id.world_context(), rank, members)
    }

    /// The group of `ranks`, in that order. They include this process's.
    pub(crate) fn select(&self, context: ContextId, ranks: &[usize]) -> Self {
        let rank = ranks.iter().position(|&rank| rank == self.rank).unwrap_or(0);
        Self::new(context, rank, ranks.iter().map(|&rank| self.members[rank].clone()).collect())
    }

    /// Like [`select`](Self::select), for the [`Meeting`] of these `ranks`.
    pub(crate) fn select_meeting(&self, key: u64, number: u64, ranks: Vec<usize>) -> Self {
        let selected = self.select(self.context.derive(Derived::Meeting(key), number), &ranks);
        Self { meeting: Some(Meeting { parent: self.context, key, number, ranks }), ..selected }
    }

    pub(crate) fn is_meeting(&self) -> bool {
        self.meeting.is_some()
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn rank_of(&self, process: ProcessId) -> Option<usize> {
        self.ranks.get(&process).copied()
    }

    /// The ranks of each side. In an ordinary communicator, both sides are all the ranks.
    pub(crate) fn sides(&self) -> [Range<usize>; 2] {
        let (first, size) = (self.first_side_size, self.size());
        [0..first.unwrap_or(size), first.unwrap_or(0)..size]
    }

    pub(crate) fn local(&self) -> Range<usize> {
        let [first, second] = self.sides();
        if first.contains(&self.rank) { first } else { second }
    }

    /// The ranks that messages go to and come from.
    pub(crate) fn remote(&self) -> Range<usize> {
        let [first, second] = self.sides();
        if first.contains(&self.rank) { second } else { first }
    }

    /// How errors name `rank`. The rank may have come over the network, and so be out of range.
    pub(crate) fn peer(&self, rank: usize) -> Peer {
        let host = self.members.get(rank).map_or("an unknown host", |member| &member.host_name);
        let is_remote = !self.local().contains(&rank) && rank < self.size();
        let side = if is_remote { self.remote() } else { self.local() };
        let first = if side.contains(&rank) { side.start } else { 0 };
        let in_parent = self.meeting.as_ref().and_then(|it| it.ranks.get(rank).copied());
        let own_world = self.members[self.rank].world;
        let member = self.members.get(rank).filter(|member| member.world == own_world);
        let rank = in_parent.unwrap_or(rank - first);
        let world_rank = member.map(|it| it.world_rank).filter(|&it| it != rank);
        Peer { rank, host: host.into(), is_remote, world_rank }
    }

    /// The reverse of [`peer`](Self::peer).
    pub(crate) fn member(&self, peer: &Peer) -> Option<&Member> {
        if let Some(Meeting { ranks, .. }) = &self.meeting {
            return ranks.iter().position(|&it| it == peer.rank).map(|rank| &*self.members[rank]);
        }
        let mut side = if peer.is_remote { self.remote() } else { self.local() };
        side.nth(peer.rank).map(|rank| &*self.members[rank])
    }
}
