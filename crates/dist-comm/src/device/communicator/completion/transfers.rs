//! Finds which receives got valid data. The caller carries the messages.
//!
//! A sender may forward data that it received earlier, so its own acknowledgement is not enough. A
//! send is *confirmed to depth 0* once it has run without an abort. It is confirmed to depth `d +
//! 1` once, in addition, everything that its rank received before it is confirmed to depth `d`. If
//! stale data reaches a rank by a path that visits some rank twice, it also does so by a shorter
//! path, so depth `size - 1` confirms a receive fully. A long exchange is therefore confirmed in at
//! most `size` steps on the host, rather than in one step for each call.
//!
//! NCCL reports completion only for a whole group of transfers, and the rest of a sender's group
//! may depend on work that the receiver issues after its `wait()`. Waiting for the sender's group
//! to finish could therefore deadlock. Instead the receiver reports which receives have arrived. If
//! the sender has not aborted by the time that it gets the report, then it had not aborted when it
//! sent the data, so those sends count as having run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::call_ids::CallIds;

/// What one end of a [`Flow`] tells the other.
#[derive(Serialize, Deserialize)]
pub(super) enum AckMessage {
    /// From the receiver: this many of its receives have run.
    Arrived(u64),
    /// From the sender: how many of its sends are confirmed.
    Confirmed(Counts),
}

/// Element `d` is how many of a flow's sends are confirmed to depth `d`. The last element also
/// holds for all greater depths.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counts(Vec<u64>);

impl Counts {
    /// Drops the trailing counts that `at` implies, so that equal contents compare equal.
    fn new(mut counts: Vec<u64>) -> Self {
        while counts.last() == Some(counts.iter().nth_back(1).unwrap_or(&0)) {
            counts.pop();
        }
        Self(counts)
    }

    fn at(&self, depth: usize) -> u64 {
        self.0.get(depth).or(self.0.last()).map_or(0, |&count| count)
    }

    fn fully_confirmed(&self) -> u64 {
        self.at(usize::MAX)
    }
}

/// The transfers with one peer in one direction.
#[derive(Default)]
struct Flow {
    calls: CallIds,
    /// The last [`AckMessage::Arrived`], sent or received.
    arrived: u64,
    /// The last [`AckMessage::Confirmed`], sent or received.
    acked: Counts,
}

impl Flow {
    fn is_open(&self) -> bool {
        self.calls.oldest().is_some()
    }
}

pub(super) struct AckTracker {
    size: usize,
    sends: BTreeMap<usize, Flow>,
    receives: BTreeMap<usize, Flow>,
}

impl AckTracker {
    pub(super) fn new(size: usize) -> Self {
        Self { size, sends: BTreeMap::new(), receives: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, id: u64, peer: usize, is_send: bool) {
        let flows = if is_send { &mut self.sends } else { &mut self.receives };
        flows.entry(peer).or_default().calls.add(id);
    }

    pub(super) fn on_ack(&mut self, peer: usize, ack: AckMessage) {
        match ack {
            AckMessage::Arrived(count) => self.sends.entry(peer).or_default().arrived = count,
            AckMessage::Confirmed(counts) => {
                let flow = self.receives.entry(peer).or_default();
                flow.calls.remove_first(counts.fully_confirmed());
                flow.acked = counts;
            }
        }
    }

    /// The ranks that have yet to confirm a send to this rank.
    pub(super) fn unacked_peers(&self) -> impl Iterator<Item = usize> {
        self.receives.iter().filter(|(_, flow)| flow.is_open()).map(|(&peer, _)| peer)
    }

    /// Sends what has changed, given that this rank has run its calls up to the id `ran`. Returns
    /// the id of the oldest receive that is not confirmed.
    pub(super) fn advance(
        &mut self,
        ran: u64,
        mut send: impl FnMut(usize, AckMessage),
    ) -> Option<u64> {
        for (&peer, flow) in &mut self.receives {
            // Report arrivals only once the last report has been answered. A sender that is idle
            // reads no reports, and they would pile up there.
            let arrived = flow.calls.count_through(ran);
            if (flow.arrived..arrived).contains(&flow.acked.at(0)) {
                flow.arrived = arrived;
                send(peer, AckMessage::Arrived(arrived));
            }
        }
        let open = || self.receives.values().filter(|flow| flow.is_open());
        let depths = open().map(|flow| flow.acked.0.len().max(1)).max().unwrap_or(0);
        // For each depth, a send is confirmed one level deeper if it comes no later than the first
        // receive that is unconfirmed at that depth. A send in the same call as that receive
        // counts, since it reads another buffer and so cannot forward the receive's data.
        let limits = (0..depths.min(self.size - 1)).map(|depth| {
            let unconfirmed = open().filter_map(|flow| flow.calls.after(flow.acked.at(depth)));
            unconfirmed.min().unwrap_or(u64::MAX)
        });
        let confirmed_through: Vec<_> = std::iter::once(u64::MAX).chain(limits).collect();
        for (&peer, flow) in self.sends.iter_mut().filter(|(_, flow)| flow.is_open()) {
            let sent = flow.calls.count_through(ran).max(flow.arrived);
            let count = |&id: &u64| flow.calls.count_through(id).min(sent);
            let counts = Counts::new(confirmed_through.iter().map(count).collect());
            if counts != flow.acked {
                flow.calls.remove_first(counts.fully_confirmed());
                flow.acked = counts.clone();
                send(peer, AckMessage::Confirmed(counts));
            }
        }
        open().filter_map(|flow| flow.calls.oldest()).min()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A sender and its receiver. A transfer's id at both ends is its position in the list, from 1.
    type Transfer = (usize, usize);

    /// Each rank's oldest unconfirmed id once no more messages flow, and how many steps that took.
    /// A rank that `is_aborted` has stopped at `ran`, before any of its later sends arrived.
    fn converge(
        transfers: &[Transfer],
        ran: &[u64],
        is_aborted: impl Fn(usize) -> bool,
    ) -> (Vec<Option<u64>>, usize) {
        let mut ranks: Vec<_> = ran.iter().map(|_| AckTracker::new(ran.len())).collect();
        for (id, &(from, to)) in (1..).zip(transfers) {
            ranks[from].add(id, to, true);
            ranks[to].add(id, from, false);
        }
        let mut steps = 0;
        loop {
            let mut messages = Vec::new();
            let open = ranks.iter_mut().enumerate().map(|(from, tracker)| {
                tracker.advance(ran[from], |to, ack| messages.push((from, to, ack)))
            });
            let open = open.collect();
            if messages.is_empty() {
                return (open, steps);
            }
            messages
                .retain(|(_, to, ack)| !(is_aborted(*to) && matches!(ack, AckMessage::Arrived(_))));
            messages.into_iter().for_each(|(from, to, ack)| ranks[to].on_ack(from, ack));
            steps += 1;
        }
    }

    /// Each rank's first receive that stale bytes could have reached, found by following them.
    fn first_stale(transfers: &[Transfer], ran: &[u64]) -> Vec<Option<u64>> {
        let mut first = vec![None; ran.len()];
        for (id, &(from, to)) in (1..).zip(transfers) {
            if id > ran[from] || first[from].is_some() {
                first[to].get_or_insert(id);
            }
        }
        first
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn exactly_the_receives_out_of_reach_of_an_abort_are_confirmed(
            ran in prop::collection::vec(prop_oneof![3 => Just(u64::MAX), 1 => 0..40u64], 2..7),
            picks in prop::collection::vec((0..60usize, 0..60usize), 0..40),
        ) {
            let size = ran.len();
            let pair = |&(from, ahead): &Transfer| (from % size, (from + 1 + ahead % (size - 1)) % size);
            let transfers: Vec<_> = picks.iter().map(pair).collect();
            let (is_aborted, stale) = (|rank| ran[rank] < u64::MAX, first_stale(&transfers, &ran));
            let (open, steps) = converge(&transfers, &ran, is_aborted);
            prop_assert_eq!(&open, &stale);
            prop_assert!(steps <= size, "{} steps", steps);

            // The same, if the sends after a living rank's last receive are in a group that never ends.
            let last_receive = |rank| transfers.iter().rposition(|&(_, to)| to == rank);
            let stop = |rank| last_receive(rank).map_or(0, |index| index as u64 + 1);
            let held: Vec<_> =
                (0..size).map(|rank| if is_aborted(rank) { ran[rank] } else { stop(rank) }).collect();
            let (open, steps) = converge(&transfers, &held, is_aborted);
            for rank in 0..size {
                let has_run = |id: &u64| *id <= held[rank];
                prop_assert_eq!(open[rank].filter(has_run), stale[rank].filter(has_run));
            }
            prop_assert!(steps <= size + 1, "{} steps", steps);
        }
    }
}
