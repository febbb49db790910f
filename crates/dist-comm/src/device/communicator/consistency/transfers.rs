//! Checks that each send matches its receive. Each end sends the other a description of its call,
//! so both ends find a mismatch.
//!
//! A send and its receive must also come between the same two collectives. A GPU runs a
//! communicator's calls in order, so otherwise each end would wait for the other for ever.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::api::{ANY_SOURCE, Communicator};
use crate::device::communicator::host_messages::{self, CHECK_TAG, Receive};
use crate::types::{Call, Cause, ElementType, Kind, Site};

/// How often to probe for descriptions of transfers that this rank has no call for.
const PROBE_INTERVAL: Duration = Duration::from_millis(50);

/// Describes a send or a receive to the rank at its other end.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TransferInfo {
    pub is_send: bool,
    element: u64,
    count: usize,
    collectives_before: u64,
    location: String,
}

#[derive(Default)]
pub(super) struct TransferCheck {
    /// How many collectives this rank has called.
    collectives: u64,
    /// Only the peers with which a transfer is unmatched.
    peers: BTreeMap<usize, PeerQueues>,
    probed_at: Option<Instant>,
}

/// The unmatched transfers with one peer. Index 1 of `ours` and `theirs` holds those that go from
/// this rank to the peer, and index 0 those that come from it.
#[derive(Default)]
struct PeerQueues {
    ours: [VecDeque<(u64, Call, TransferInfo)>; 2],
    theirs: [VecDeque<TransferInfo>; 2],
    unsent: Vec<TransferInfo>,
    receive: Option<Receive>,
}

impl TransferInfo {
    pub(crate) fn new(is_send: bool, element: ElementType, count: usize) -> Self {
        let element = element.encode();
        Self { is_send, element, count, collectives_before: 0, location: String::new() }
    }

    /// Whether `other` has the same element type and count, and follows as many collectives.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        (self.element, self.count, self.collectives_before)
            == (other.element, other.count, other.collectives_before)
    }

    fn describe(&self, rank: usize, peer: usize) -> (usize, String, Option<String>) {
        let data = ElementType::decode(self.element).describe(self.count);
        let (verb, way) = if self.is_send { ("send", "to") } else { ("recv", "from") };
        let before = self.collectives_before;
        let action = format!("called {verb}({data}, {way} rank {peer}) after {before} collectives");
        (rank, action, Some(self.location.clone()))
    }
}

impl TransferCheck {
    pub(super) fn count_collective(&mut self) {
        self.collectives += 1;
    }

    pub(super) fn add(&mut self, id: u64, call: Call, infos: Vec<(usize, TransferInfo)>) {
        for (peer, mut info) in infos {
            (info.collectives_before, info.location) = (self.collectives, call.location());
            let queues = self.peers.entry(peer).or_default();
            queues.unsent.push(info.clone());
            queues.ours[usize::from(info.is_send)].push_back((id, call, info));
        }
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.peers.values().filter_map(|queues| Some(queues.oldest()?.0)).min()
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        if let Some(peer) = self.probe(host) {
            let call = Call::unnumbered(Kind::Recv, Site::caller());
            let start = || host.start_recv(call, peer, CHECK_TAG);
            self.peers.entry(peer).or_default().receive.get_or_insert_with(start);
        }
        for (&peer, queues) in &mut self.peers {
            if !queues.unsent.is_empty() {
                host_messages::send(host, peer, CHECK_TAG, &std::mem::take(&mut queues.unsent));
            }
            if let Err(cause) = queues.advance(host, peer, self.collectives) {
                host.comm().fail(cause);
            }
        }
        self.peers.retain(|_, queues| !queues.is_idle());
    }

    /// Finds a peer whose description has arrived with no receive posted for it. If this rank has
    /// skipped the matching call, nothing else would read it and report the mismatch.
    fn probe(&mut self, host: &Communicator) -> Option<usize> {
        if host.size() == 1 || self.probed_at.is_some_and(|at| at.elapsed() < PROBE_INTERVAL) {
            return None;
        }
        self.probed_at = Some(Instant::now());
        Some(host.try_probe(ANY_SOURCE, CHECK_TAG).ok()??.source)
    }
}

impl PeerQueues {
    fn oldest(&self) -> Option<(u64, Call)> {
        let fronts = self.ours.iter().filter_map(VecDeque::front);
        fronts.map(|(id, call, _)| (*id, *call)).min_by_key(|(id, _)| *id)
    }

    fn is_idle(&self) -> bool {
        self.oldest().is_none()
            && self.receive.is_none()
            && self.theirs.iter().all(VecDeque::is_empty)
    }

    fn advance(&mut self, host: &Communicator, peer: usize, collectives: u64) -> Result<(), Cause> {
        loop {
            self.compare(host.rank(), peer, collectives)?;
            if let (None, Some((_, call))) = (&self.receive, self.oldest()) {
                self.receive = Some(host.start_recv(call, peer, CHECK_TAG));
            }
            let Some(receive) = self.receive.take_if(|request| request.test()) else {
                return Ok(());
            };
            for info in host_messages::read::<Vec<TransferInfo>>(receive, peer)? {
                self.theirs[usize::from(!info.is_send)].push_back(info);
            }
        }
    }

    /// Removes the transfers that match, in order. `collectives` is how many this rank has called.
    fn compare(&mut self, rank: usize, peer: usize, collectives: u64) -> Result<(), Cause> {
        let mismatch =
            |ours, theirs: &TransferInfo| Err(Cause::pairwise([ours, theirs.describe(peer, rank)]));
        for (ours, theirs) in self.ours.iter_mut().zip(&mut self.theirs) {
            while let Some(their) = theirs.front() {
                match ours.front() {
                    Some((.., our)) if our.matches(their) => (ours.pop_front(), theirs.pop_front()),
                    Some((.., our)) => return mismatch(our.describe(rank, peer), their),
                    None if their.collectives_before < collectives => {
                        let action = "went on to the next collective without matching it".into();
                        return mismatch((rank, action, None), their);
                    }
                    None => break,
                };
            }
        }
        Ok(())
    }
}
