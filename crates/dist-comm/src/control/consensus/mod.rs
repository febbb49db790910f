//! Consensus: how the ranks that call `shrink` agree on which ranks to leave out. [`Paxos`] opens
//! no socket and reads no clock.
//!
//! It is single-decree Paxos, whose messages are gossiped to every rank. The *leader* is the lowest
//! rank that is believed alive, and its rank serves as the ballot number. It waits for every such
//! rank and not just for a majority, since a rank that has not called `shrink` yet may be perfectly
//! well.
//!
//! The *electorate* is all ranks but those known to be dead. A *quorum* is a majority of it, or the
//! half that has its lowest rank. A silent rank stays in the electorate, so at most one side of a
//! partition has a quorum.

mod instances;
#[cfg(test)]
mod simulator;

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

pub(super) use instances::Instances;
pub(crate) use instances::ShrinkRequest;

/// Ranks are those of the communicator that shrinks. A leader's proposal lists those left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PaxosMessage {
    /// `from` will accept no proposal from a leader below `leader`. `accepted` is its latest so
    /// far.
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
    /// `rank` takes no part in this instance, although its process has not been declared lost.
    Out {
        rank: usize,
        status: PeerStatus,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    leader: usize,
    left_out: Vec<usize>,
}

/// What one rank believes about another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PeerStatus {
    Alive,
    /// It takes no part here, but may be running on the other side of a partition.
    Suspect,
    Dead,
}

/// How a shrink ends for one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// This rank goes on. Every rank that does has the same `left_out`.
    Continue {
        left_out: Vec<usize>,
    },
    LeftOut,
    NoQuorum {
        absent: Vec<usize>,
    },
}

/// One rank's state in one instance. Every rank is an acceptor and a learner, and the leader is
/// also the proposer.
struct Paxos {
    rank: usize,
    /// A rank's status changes only once. A suspect that is later seen to exit must stay in the
    /// electorate, because it may have gone on with the other side of a partition in between.
    statuses: Vec<PeerStatus>,
    /// For each rank, the highest leader that it has made a promise to.
    promised: Vec<Option<usize>>,
    /// For each rank, the highest leader whose proposal it has accepted.
    has_accepted: Vec<Option<usize>>,
    /// The proposal of the highest leader that has made one.
    proposed: Option<Proposal>,
    /// The latest proposal that any promise reports as accepted.
    prior: Option<Proposal>,
    /// The latest proposal that this rank has accepted.
    accepted: Option<Proposal>,
    /// The agreed value: the ranks that are left out.
    chosen: Option<Vec<usize>>,
}

impl PaxosMessage {
    /// Messages of one instance with equal keys are duplicates, and gossip forwards only the first.
    pub(super) fn key(&self) -> (std::mem::Discriminant<Self>, usize, usize) {
        let (from, leader) = match *self {
            Self::Promise { from, leader, .. } | Self::Accept { from, leader } => (from, leader),
            Self::Propose(Proposal { leader, .. }) => (leader, leader),
            Self::Out { rank, .. } => (rank, 0),
            Self::Decide { .. } => (0, 0),
        };
        (std::mem::discriminant(self), from, leader)
    }
}

impl Paxos {
    fn new(rank: usize, size: usize) -> Self {
        Self {
            rank,
            statuses: vec![PeerStatus::Alive; size],
            promised: vec![None; size],
            has_accepted: vec![None; size],
            proposed: None,
            prior: None,
            accepted: None,
            chosen: None,
        }
    }

    fn mark(&mut self, rank: usize, status: PeerStatus) {
        if let Some(known @ PeerStatus::Alive) = self.statuses.get_mut(rank) {
            *known = status;
        }
    }

    /// Messages may arrive in any order, and more than once.
    fn on_message(&mut self, message: PaxosMessage) {
        let raise = |leaders: &mut [Option<usize>], from: usize, leader: usize| {
            if let Some(known) = leaders.get_mut(from) {
                *known = (*known).max(Some(leader));
            }
        };
        match message {
            PaxosMessage::Promise { from, leader, accepted } => {
                raise(&mut self.promised, from, leader);
                keep_later(&mut self.prior, accepted);
            }
            PaxosMessage::Propose(proposal) => keep_later(&mut self.proposed, Some(proposal)),
            PaxosMessage::Accept { from, leader } => raise(&mut self.has_accepted, from, leader),
            PaxosMessage::Decide { left_out } => drop(self.chosen.get_or_insert(left_out)),
            PaxosMessage::Out { rank, status } => self.mark(rank, status),
        }
    }

    /// The next message that this rank must gossip, if any.
    fn poll_transmit(&mut self) -> Option<PaxosMessage> {
        let message = self.next_message()?;
        self.on_message(message.clone());
        Some(message)
    }

    fn next_message(&mut self) -> Option<PaxosMessage> {
        let from = self.rank;
        if self.chosen.is_some() || self.statuses[from] != PeerStatus::Alive {
            return None;
        }
        if !self.has_quorum() {
            // This rank withdraws. Others may know of more deaths and so have a quorum, and they
            // would otherwise wait for this rank.
            return Some(PaxosMessage::Out { rank: from, status: PeerStatus::Suspect });
        }
        let leader = self.ranks(PeerStatus::Alive).next()?;
        // A received message in this rank's name may name a higher leader. A promise to a lower one
        // would then never be recorded, and would be sent again without end.
        if self.promised[from].max(self.has_accepted[from]) > Some(leader) {
            return None;
        }
        if self.promised[from] != Some(leader) {
            return Some(PaxosMessage::Promise { from, leader, accepted: self.accepted.clone() });
        }
        let all = |leaders: &[Option<usize>]| {
            leader == from
                && self.ranks(PeerStatus::Alive).all(|rank| leaders[rank] == Some(leader))
        };
        match self.proposed.clone().filter(|proposal| proposal.leader >= leader) {
            // A higher leader has proposed, so gossip will soon say why the lower ones are out.
            Some(proposal) if proposal.leader > leader => None,
            None => all(&self.promised).then(|| {
                // A value that a rank has accepted may already be chosen, so the leader must
                // propose the latest such value again.
                let earlier = self.prior.as_ref().map(|proposal| proposal.left_out.clone());
                let left_out = earlier.unwrap_or_else(|| self.not_alive().collect());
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

    /// To be called once [`poll_transmit`](Self::poll_transmit) returns `None`. The result may
    /// change later, and only the first one goes to the caller of `shrink`.
    fn decision(&self) -> Option<Decision> {
        match &self.chosen {
            Some(left_out) if left_out.contains(&self.rank) => Some(Decision::LeftOut),
            Some(left_out) => Some(Decision::Continue { left_out: left_out.clone() }),
            None if self.statuses[self.rank] == PeerStatus::Alive => None,
            None if self.has_quorum() => Some(Decision::LeftOut),
            None => {
                let others = self.ranks(PeerStatus::Suspect).filter(|&rank| rank != self.rank);
                Some(Decision::NoQuorum { absent: others.collect() })
            }
        }
    }

    /// Ranks that are believed alive, but have not called `shrink`.
    fn stragglers(&self) -> impl Iterator<Item = usize> {
        self.ranks(PeerStatus::Alive).filter(|&rank| self.promised[rank].is_none())
    }

    /// Whether the ranks that are believed alive are a quorum.
    fn has_quorum(&self) -> bool {
        let weight = |status| (self.ranks(status).count(), Reverse(self.ranks(status).next()));
        weight(PeerStatus::Alive) > weight(PeerStatus::Suspect)
    }

    fn ranks(&self, status: PeerStatus) -> impl Iterator<Item = usize> {
        (0..self.statuses.len()).filter(move |&rank| self.statuses[rank] == status)
    }

    fn not_alive(&self) -> impl Iterator<Item = usize> {
        (0..self.statuses.len()).filter(|&rank| self.statuses[rank] != PeerStatus::Alive)
    }
}

fn keep_later(known: &mut Option<Proposal>, other: Option<Proposal>) {
    let leader = |proposal: &Option<Proposal>| proposal.as_ref().map(|proposal| proposal.leader);
    if leader(&other) > leader(known) {
        *known = other;
    }
}
