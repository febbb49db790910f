//! Ordered lists of processes, which give them their ranks.

use std::ops::Range;
use std::sync::Arc;

use super::Member;
use crate::link::Route;
use crate::runtime::ProcessState;
use crate::types::{ContextId, Peer};

/// Processes in rank order, as one of them sees them. Every communicator is formed from one.
pub(crate) struct Group {
    pub process: Arc<ProcessState>,
    pub route: Route,
    pub rank: usize,
    pub members: Vec<Arc<Member>>,
    /// In an intercommunicator, the first rank of the second side.
    pub first_side_size: Option<usize>,
}

impl Group {
    pub(crate) fn new(
        process: Arc<ProcessState>,
        context: ContextId,
        rank: usize,
        members: Vec<Arc<Member>>,
    ) -> Self {
        Self {
            process,
            route: Route::new(context, members.len()),
            rank,
            members,
            first_side_size: None,
        }
    }

    /// The roster of some of these `ranks`, this one among them.
    pub(crate) fn select(
        &self,
        context: ContextId,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Self {
        let members: Vec<_> =
            ranks.into_iter().map(|rank| Arc::clone(&self.members[rank])).collect();
        let rank = members.iter().position(|member| member.id == self.process.me.id).unwrap_or(0);
        Self::new(Arc::clone(&self.process), context, rank, members)
    }

    /// The ranks of each side. With no border, both are all of them.
    pub(crate) fn sides(&self) -> [Range<usize>; 2] {
        [
            0..self.first_side_size.unwrap_or(self.size()),
            self.first_side_size.unwrap_or(0)..self.size(),
        ]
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

    /// The reverse of [`peer`](Self::peer).
    pub(crate) fn member(&self, peer: &Peer) -> Option<&Member> {
        let mut side = if peer.is_remote { self.remote() } else { self.local() };
        side.nth(peer.rank).map(|rank| &*self.members[rank])
    }

    pub(crate) fn context(&self) -> ContextId {
        self.route.context
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// `rank` may come from a peer, and so be out of range.
    pub(crate) fn peer(&self, rank: usize) -> Peer {
        let host = self
            .members
            .get(rank)
            .map_or_else(|| "an unknown host".into(), |member| member.host_name.clone());
        match (self.local(), self.remote()) {
            (local, _) if local.contains(&rank) => Peer::new(rank - local.start, host),
            (_, remote) if remote.contains(&rank) => {
                Peer { rank: rank - remote.start, host, is_remote: true }
            }
            _ => Peer::new(rank, host),
        }
    }
}
