//! Consensus: how the ranks that call `shrink` agree on which ranks to leave out.
//!
//! It is single-decree Paxos. Each rank gossips a [`Vote`], its whole state, whenever that changes; a vote
//! is Paxos's promise, proposal and acceptance in one. The *leader* is the lowest rank that is present.
//! Each step waits for every present rank and not just for a majority, since a rank that has not called
//! `shrink` yet may be perfectly well. It also waits until they all find the same ranks present, so that
//! none goes on without a peer before its own timer for that peer has run out.
//!
//! The *electorate* is all ranks but those known to be dead. A *quorum* is a majority of it, or the
//! half that has its lowest rank. An absent rank stays in the electorate, so at most one side of a
//! partition has a quorum.
//!
//! Two present ranks are in *conflict* if gossip passes between them but data cannot. The leader leaves
//! out as few ranks as end all conflicts.
//!
//! Ranks in `grow` vote in the same instance, so a communicator has one successor whichever call each
//! rank is in. The leader proposes to grow only if every rank has voted for that and none is left out.

mod cover;
mod instances;

use std::cmp::Reverse;
use std::mem::{Discriminant, discriminant};

use serde::{Deserialize, Serialize};

pub(super) use instances::Instances;
pub(crate) use instances::ShrinkRequest;

/// Ranks are those of the communicator that shrinks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PaxosMessage {
    /// A rank's votes are numbered, and a later one replaces an earlier.
    Vote {
        from: usize,
        number: u32,
        vote: Box<Vote>,
    },
    Decide(Outcome),
    /// `rank` takes no further part in this instance, although its process runs.
    Out {
        rank: usize,
        status: PeerStatus,
    },
    /// A caller's deadline has passed. Unless `rank` votes after all, it is not waited for.
    Late {
        rank: usize,
    },
}

/// The value that the ranks agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Shrink {
        left_out: Vec<usize>,
    },
    /// All go on, with the newcomers that are on trial.
    Grow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// The rank will accept no proposal of a lower ballot.
    ballot: Ballot,
    /// The proposal of the highest ballot that it knows. If that is `ballot`, it has accepted it.
    proposal: Option<Proposal>,
    /// The ranks that it does not find present.
    missing: Vec<usize>,
    /// The present ranks that it cannot exchange data with.
    conflicts: Vec<usize>,
    /// Whether it is in `grow`, and not in `shrink`.
    admits: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Ballot {
    round: u32,
    leader: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Proposal {
    ballot: Ballot,
    outcome: Outcome,
}

/// What one rank believes about another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PeerStatus {
    Present,
    /// It takes no part here, but may be going on elsewhere, or may have.
    Absent,
    Dead,
}

/// How a shrink or a grow ends for one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// This rank goes on. Every rank that does has the same `left_out`.
    Continue {
        left_out: Vec<usize>,
    },
    Grow,
    LeftOut,
    NoQuorum {
        absent: Vec<usize>,
    },
}

/// What the failure detector says of one rank.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    pub status: PeerStatus,
    /// Whether this rank can exchange data with it. `None` while that is being found out.
    pub is_usable: Option<bool>,
}

/// One rank's state in one instance. Every rank is an acceptor and a learner, and the leader is
/// also the proposer.
struct Paxos {
    rank: usize,
    admits: bool,
    peers: Vec<Voter>,
    /// The proposal of the highest ballot in any vote.
    proposal: Option<Proposal>,
    chosen: Option<Outcome>,
}

#[derive(Clone)]
struct Voter {
    observed: Observation,
    /// What its `Out` message said. One that is absent so stays in the electorate when it exits.
    out: Option<PeerStatus>,
    is_late: bool,
    vote: Option<(u32, Box<Vote>)>,
}

impl PaxosMessage {
    /// Messages of one instance with equal keys are duplicates, and gossip forwards only the first.
    pub(super) fn key(&self) -> (Discriminant<Self>, usize, u32) {
        let (rank, number) = match *self {
            Self::Vote { from, number, .. } => (from, number),
            Self::Out { rank, .. } | Self::Late { rank } => (rank, 0),
            Self::Decide(_) => (0, 0),
        };
        (discriminant(self), rank, number)
    }
}

impl Voter {
    fn status(&self) -> PeerStatus {
        match (self.out, self.observed.status) {
            (Some(status), _) => status,
            (None, PeerStatus::Present) if self.is_late && self.vote.is_none() => {
                PeerStatus::Absent
            }
            (None, status) => status,
        }
    }

    fn vote(&self) -> Option<&Vote> {
        self.vote.as_ref().map(|(_, vote)| &**vote)
    }
}

impl Paxos {
    fn new(rank: usize, size: usize, admits: bool) -> Self {
        let observed = Observation { status: PeerStatus::Present, is_usable: Some(true) };
        let peers = vec![Voter { observed, out: None, is_late: false, vote: None }; size];
        Self { rank, admits, peers, proposal: None, chosen: None }
    }

    /// Messages may arrive in any order, and more than once.
    fn on_message(&mut self, message: PaxosMessage) {
        match message {
            PaxosMessage::Vote { from, number, vote } => {
                let Some(peer) = self.peers.get_mut(from) else { return };
                let ballot = |proposal: &Option<Proposal>| proposal.as_ref().map(|it| it.ballot);
                if ballot(&vote.proposal) > ballot(&self.proposal) {
                    self.proposal.clone_from(&vote.proposal);
                }
                if peer.vote.as_ref().is_none_or(|(known, _)| *known < number) {
                    peer.vote = Some((number, vote));
                }
            }
            PaxosMessage::Decide(outcome) => drop(self.chosen.get_or_insert(outcome)),
            PaxosMessage::Out { rank, status } => {
                self.peers.get_mut(rank).map(|peer| peer.out.get_or_insert(status));
            }
            PaxosMessage::Late { rank } if rank != self.rank => {
                self.peers.get_mut(rank).into_iter().for_each(|peer| peer.is_late = true);
            }
            PaxosMessage::Late { .. } => {}
        }
    }

    /// The next message that this rank must gossip, if any.
    fn poll_transmit(&mut self) -> Option<PaxosMessage> {
        let message = self.next_message()?;
        self.on_message(message.clone());
        Some(message)
    }

    fn next_message(&self) -> Option<PaxosMessage> {
        let (from, own) = (self.rank, &self.peers[self.rank]);
        if self.chosen.is_some() || own.out.is_some() {
            return None;
        }
        if !self.has_quorum() {
            // This rank withdraws. Others may know of more deaths and so have a quorum, and they
            // would otherwise wait for this rank.
            return Some(PaxosMessage::Out { rank: from, status: PeerStatus::Absent });
        }
        let mut vote = self.next_vote()?;
        if own.vote() == Some(&vote) {
            let all_agree = |is_alike: &dyn Fn(&Vote) -> bool| {
                let mut votes = self.ranks(PeerStatus::Present).map(|rank| self.peers[rank].vote());
                let view = (vote.ballot, &vote.missing);
                votes
                    .all(|it| it.is_some_and(|it| (it.ballot, &it.missing) == view && is_alike(it)))
            };
            match &vote.proposal {
                Some(Proposal { ballot, outcome }) if *ballot == vote.ballot => {
                    let is_chosen = all_agree(&|other| other.proposal == vote.proposal);
                    return is_chosen.then(|| PaxosMessage::Decide(outcome.clone()));
                }
                _ if vote.ballot.leader != from || !all_agree(&|_| true) => return None,
                // An earlier proposal may already be chosen, so the leader must make it again.
                earlier => {
                    let earlier = earlier.as_ref().map(|proposal| proposal.outcome.clone());
                    let outcome = earlier.unwrap_or_else(|| self.choose(&vote.missing));
                    vote.proposal = Some(Proposal { ballot: vote.ballot, outcome });
                }
            }
        }
        let number = own.vote.as_ref().map_or(Some(0), |(last, _)| last.checked_add(1))?;
        Some(PaxosMessage::Vote { from, number, vote: Box::new(vote) })
    }

    /// `None` while this rank cannot tell whom it is in conflict with.
    fn next_vote(&self) -> Option<Vote> {
        let mut conflicts = Vec::new();
        for rank in self.ranks(PeerStatus::Present) {
            conflicts.extend((!self.peers[rank].observed.is_usable?).then_some(rank));
        }
        // The ballot is the lowest that names the leader and breaks no promise, or the highest that others
        // have named it in. Their ballots for other leaders are ignored, or two would outbid each other.
        let leader = self.ranks(PeerStatus::Present).next()?;
        let promised = self.peers[self.rank].vote().map(|vote| vote.ballot);
        let floor = promised.max(self.proposal.as_ref().map(|it| it.ballot)).unwrap_or_default();
        let round = floor.round.checked_add((floor.leader > leader).into())?;
        let others = self.peers.iter().filter_map(Voter::vote).map(|vote| vote.ballot);
        let ballot =
            others.filter(|it| it.leader == leader).fold(Ballot { round, leader }, Ord::max);
        let is_missing = |rank: &usize| self.peers[*rank].status() != PeerStatus::Present;
        let missing = (0..self.peers.len()).filter(is_missing).collect();
        Some(Vote {
            ballot,
            proposal: self.proposal.clone(),
            missing,
            conflicts,
            admits: self.admits,
        })
    }

    fn choose(&self, missing: &[usize]) -> Outcome {
        let is_present =
            |rank: usize| self.peers.get(rank).is_some_and(|it| it.status() == PeerStatus::Present);
        let conflicts = self.ranks(PeerStatus::Present).flat_map(|rank| {
            let others = self.peers[rank].vote().into_iter().flat_map(|vote| &vote.conflicts);
            others.filter(move |&&it| it != rank && is_present(it)).map(move |&it| (rank, it))
        });
        let mut left_out = [missing, &cover::smallest(conflicts)].concat();
        left_out.sort_unstable();
        let all_admit = self.peers.iter().all(|it| it.vote().is_some_and(|vote| vote.admits));
        if all_admit && left_out.is_empty() { Outcome::Grow } else { Outcome::Shrink { left_out } }
    }

    /// To be called once [`poll_transmit`](Self::poll_transmit) returns `None`. The result may
    /// change later, and only the first one goes to the caller of `shrink`.
    fn decision(&self) -> Option<Decision> {
        match &self.chosen {
            Some(Outcome::Grow) => Some(Decision::Grow),
            Some(Outcome::Shrink { left_out }) if left_out.contains(&self.rank) => {
                Some(Decision::LeftOut)
            }
            Some(Outcome::Shrink { left_out }) => {
                Some(Decision::Continue { left_out: left_out.clone() })
            }
            None => self.peers[self.rank].out.map(|_| {
                let others = self.ranks(PeerStatus::Absent).filter(|&rank| rank != self.rank);
                Decision::NoQuorum { absent: others.collect() }
            }),
        }
    }

    /// Ranks that are present, but have not called `shrink`.
    fn stragglers(&self) -> impl Iterator<Item = usize> {
        let has_not_called = |&rank: &usize| rank != self.rank && self.peers[rank].vote.is_none();
        self.ranks(PeerStatus::Present).filter(has_not_called)
    }

    fn has_quorum(&self) -> bool {
        let weight = |status| (self.ranks(status).count(), Reverse(self.ranks(status).next()));
        weight(PeerStatus::Present) > weight(PeerStatus::Absent)
    }

    fn ranks(&self, status: PeerStatus) -> impl Iterator<Item = usize> {
        (0..self.peers.len()).filter(move |&rank| self.peers[rank].status() == status)
    }
}
