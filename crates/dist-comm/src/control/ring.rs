//! Which peers a process wants as its neighbours.
//!
//! The processes of a world form a ring in rank order. Each dials the next present one at distances 1,
//! 4, 16, ..., so an event reaches N processes in O(log N) hops, and the gap that an exit leaves is
//! closed by dialling the next. Each spawn adds a ring of the parents and their children. The other
//! side of that ring, children or parents, are this process's *spawned peers*.
//!
//! A grow adds a ring in the same way. That one *supersedes* the earlier rings whose live processes it all
//! has, so the neighbours that a process dials do not multiply as a job grows.

use std::ops::Range;
use std::sync::Arc;

use super::detector::Detector;
use crate::types::Member;

/// How many of its successors a process dials when the network is in trouble, at first and at most.
const WINDOW: Range<usize> = 16..128;

pub(super) struct Ring {
    pub members: Vec<Arc<Member>>,
    pub own_index: usize,
    /// The members that this ring adds: all those of the world's ring, and otherwise the spawned
    /// peers.
    pub new: Range<usize>,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// It is dropped once the peers that it added are gone.
    Plain,
    /// The peers that it added are members of a job that has not admitted this process yet.
    OnTrial,
    /// It stays even then, since it connects the processes of earlier rings.
    Superseding,
    /// It gives no neighbours, and is kept only to free the peers that it added.
    Superseded,
}

impl Ring {
    pub(super) fn new(members: Vec<Arc<Member>>, own_index: usize, new: Range<usize>) -> Self {
        Self { members, own_index, new, standing: Standing::Plain }
    }

    pub(super) fn added(&self) -> &[Arc<Member>] {
        &self.members[self.new.clone()]
    }

    pub(super) fn supersede(&mut self) {
        let added = self.added().to_vec();
        *self = Self {
            new: 0..added.len(),
            members: added,
            own_index: 0,
            standing: Standing::Superseded,
        };
    }

    /// The neighbours that it always wants.
    pub(super) fn fingers(&self, detector: &Detector) -> impl Iterator<Item = &Arc<Member>> {
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 4));
        distances.take_while(|&distance| distance < self.members.len()).filter_map(|distance| {
            self.from(distance).find(|peer| detector.is_present(peer.id) && !peer.has_exited())
        })
    }

    /// The further neighbours that it wants if it `is_troubled`, or if a peer near it is in doubt. They
    /// give gossip a way round cut connections, and show soon which other peers are cut off. Finding that
    /// takes a whole timeout, so the more are absent already, the more it dials at once.
    pub(super) fn window(
        &self,
        detector: &Detector,
        is_troubled: bool,
    ) -> impl Iterator<Item = &Arc<Member>> {
        let is_in_doubt = |peer: &&Arc<Member>| detector.is_in_doubt(peer.id);
        let skipped = self.from(1).take_while(|peer| !detector.is_present(peer.id));
        let size = (WINDOW.start + 3 * skipped.filter(is_in_doubt).count()).min(WINDOW.end);
        let mut near = self.from(1).filter(|it| detector.is_present(it.id) || is_in_doubt(it));
        let is_wide = is_troubled || near.by_ref().take(WINDOW.start).any(|it| is_in_doubt(&it));
        self.from(1).filter(|peer| detector.is_present(peer.id)).take(if is_wide {
            size
        } else {
            0
        })
    }

    fn from(&self, distance: usize) -> impl Iterator<Item = &Arc<Member>> {
        let size = if self.standing == Standing::Superseded { 0 } else { self.members.len() };
        (distance..size).map(move |step| &self.members[(self.own_index + step) % size])
    }
}
