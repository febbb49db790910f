//! How the survivors of a failure agree on who they are. Opens no socket and reads no clock.
//!
//! It is Paxos for one value, over notes that the control plane floods. The leader is the lowest rank
//! still present, and its rank is the instance. It waits for every present rank rather than for just a
//! majority, since a rank that has not called `shrink` yet may be perfectly well.
//!
//! A rank that is known to be gone leaves the electorate. A silent one stays in it, so of the two
//! sides of a partition at most one has a quorum.

mod instances;
#[cfg(test)]
mod simulator;

use serde::{Deserialize, Serialize};

pub(super) use instances::Elections;
pub(crate) use instances::ShrinkRequest;

/// Ranks are those of the communicator that shrinks. A leader's proposal lists those left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PaxosMessage {
    /// `from` follows `leader` now, and no lower one again.
    Promise {
        from: usize,
        leader: usize,
        accepted: Option<Proposal>,
    },
    Propose(Proposal),
    Accept {
        from: usize,
        leader: usize,
    },
    Decide {
        left_out: Vec<usize>,
    },
    /// `rank` takes no part, although its process has not been lost.
    Out {
        rank: usize,
        standing: PeerStatus,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    leader: usize,
    left_out: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PeerStatus {
    Alive,
    /// Not heard from, but maybe going on elsewhere.
    Suspect,
    Dead,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// The same on every rank that gets one. This rank is not among these.
    Continue {
        left_out: Vec<usize>,
    },
    LeftOut,
    NoQuorum {
        absent: Vec<usize>,
    },
}

/// One rank's part in one election.
struct Election {
    rank: usize,
    /// The first word on a rank stands. A silent one that is later seen to exit may have gone on
    /// with the other side in between.
    standings: Vec<PeerStatus>,
    /// The highest leader that each rank has promised to follow, and whose proposal it has accepted.
    promised: Vec<Option<usize>>,
    has_accepted: Vec<Option<usize>>,
    /// The latest proposal that was heard of, that anybody has accepted, and that this rank has.
    proposed: Option<Proposal>,
    inherited: Option<Proposal>,
    accepted: Option<Proposal>,
    decision: Option<Vec<usize>>,
}

impl PaxosMessage {
    /// Notes with equal subjects say the same, so only the first is passed on.
    pub(super) fn subject(&self) -> (std::mem::Discriminant<Self>, usize, usize) {
        let (from, leader) = match *self {
            Self::Promise { from, leader, .. } | Self::Accept { from, leader } => (from, leader),
            Self::Propose(Proposal { leader, .. }) => (leader, leader),
            Self::Out { rank, .. } => (rank, 0),
            Self::Decide { .. } => (0, 0),
        };
        (std::mem::discriminant(self), from, leader)
    }
}

impl Election {
    fn new(rank: usize, size: usize) -> Self {
        Self {
            rank,
            standings: vec![PeerStatus::Alive; size],
            promised: vec![None; size],
            has_accepted: vec![None; size],
            proposed: None,
            inherited: None,
            accepted: None,
            decision: None,
        }
    }

    fn lose(&mut self, rank: usize, standing: PeerStatus) {
        if let Some(known @ PeerStatus::Alive) = self.standings.get_mut(rank) {
            *known = standing;
        }
    }

    /// Notes may come in any order, and more than once.
    fn hear(&mut self, note: PaxosMessage) {
        let raise = |leaders: &mut [Option<usize>], from: usize, leader: usize| {
            if let Some(known) = leaders.get_mut(from) {
                *known = (*known).max(Some(leader));
            }
        };
        match note {
            PaxosMessage::Promise { from, leader, accepted } => {
                raise(&mut self.promised, from, leader);
                keep_later(&mut self.inherited, accepted);
            }
            PaxosMessage::Propose(proposal) => keep_later(&mut self.proposed, Some(proposal)),
            PaxosMessage::Accept { from, leader } => raise(&mut self.has_accepted, from, leader),
            PaxosMessage::Decide { left_out } => drop(self.decision.get_or_insert(left_out)),
            PaxosMessage::Out { rank, standing } => self.lose(rank, standing),
        }
    }

    /// The next note that this rank must publish, if any.
    fn speak(&mut self) -> Option<PaxosMessage> {
        let note = self.next_note()?;
        self.hear(note.clone());
        Some(note)
    }

    fn next_note(&mut self) -> Option<PaxosMessage> {
        let from = self.rank;
        if self.decision.is_some() || self.standings[from] != PeerStatus::Alive {
            return None;
        }
        if !self.has_quorum() {
            // Or the others, who may know of more deaths and so have one, would wait for this rank.
            return Some(PaxosMessage::Out { rank: from, standing: PeerStatus::Suspect });
        }
        let leader = self.with(PeerStatus::Alive).next()?;
        // A note in this rank's name may be ahead of it, and repeating a lower one would never end.
        if self.promised[from].max(self.has_accepted[from]) > Some(leader) {
            return None;
        }
        if self.promised[from] != Some(leader) {
            return Some(PaxosMessage::Promise { from, leader, accepted: self.accepted.clone() });
        }
        let all = |leaders: &[Option<usize>]| {
            leader == from && self.with(PeerStatus::Alive).all(|rank| leaders[rank] == Some(leader))
        };
        match self.proposed.clone().filter(|proposal| proposal.leader >= leader) {
            // Word of why there is a later leader is on its way.
            Some(proposal) if proposal.leader > leader => None,
            None => all(&self.promised).then(|| {
                // An earlier leader may have decided, so its proposal must stand.
                let earlier = self.inherited.as_ref().map(|proposal| proposal.left_out.clone());
                let left_out = earlier.unwrap_or_else(|| self.not_present().collect());
                PaxosMessage::Propose(Proposal { leader, left_out })
            }),
            Some(proposal) if self.has_accepted[from] != Some(leader) => {
                self.accepted = Some(proposal);
                Some(PaxosMessage::Accept { from, leader })
            }
            Some(Proposal { left_out, .. }) => {
                all(&self.has_accepted).then_some(PaxosMessage::Decide { left_out })
            }
        }
    }

    /// The first one counts. Ask once [`speak`](Self::speak) has nothing more.
    fn verdict(&self) -> Option<Decision> {
        match &self.decision {
            Some(left_out) if left_out.contains(&self.rank) => Some(Decision::LeftOut),
            Some(left_out) => Some(Decision::Continue { left_out: left_out.clone() }),
            None if self.standings[self.rank] == PeerStatus::Alive => None,
            None if self.has_quorum() => Some(Decision::LeftOut),
            None => {
                let others = self.with(PeerStatus::Suspect).filter(|&rank| rank != self.rank);
                Some(Decision::NoQuorum { absent: others.collect() })
            }
        }
    }

    /// Ranks that seem well, but have not called `shrink`.
    fn latecomers(&self) -> impl Iterator<Item = usize> {
        self.with(PeerStatus::Alive).filter(|&rank| self.promised[rank].is_none())
    }

    /// A majority of the electorate, or the half that has its lowest rank.
    fn has_quorum(&self) -> bool {
        let weight =
            |standing| (self.with(standing).count(), std::cmp::Reverse(self.with(standing).next()));
        weight(PeerStatus::Alive) > weight(PeerStatus::Suspect)
    }

    fn with(&self, standing: PeerStatus) -> impl Iterator<Item = usize> {
        (0..self.standings.len()).filter(move |&rank| self.standings[rank] == standing)
    }

    fn not_present(&self) -> impl Iterator<Item = usize> {
        (0..self.standings.len()).filter(|&rank| self.standings[rank] != PeerStatus::Alive)
    }
}

fn keep_later(known: &mut Option<Proposal>, other: Option<Proposal>) {
    let leader = |proposal: &Option<Proposal>| proposal.as_ref().map(|proposal| proposal.leader);
    if leader(&other) > leader(known) {
        *known = other;
    }
}
