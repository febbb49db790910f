//! Finds which receives had sound data. It sends nothing itself.
//!
//! A sender may pass on what it has received, so its own word is not enough. A send is *sound to
//! depth 0* once it has run, and to depth `d + 1` once all that its rank received before it is sound
//! to depth `d` too. Stale bytes that come by way of one rank twice also come by a shorter way, so
//! depth `size - 1` confirms a receive. A long exchange is thus confirmed in at most `size` steps on
//! the host, and not in one for each call.
//!
//! A sender sees only whole groups end, and the rest of a group may wait for what the receiver does
//! after its own wait. So a receiver says what has arrived. That has run, if the sender then finds
//! that nothing has failed: no abort of its own can have come before the bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tickets::Tickets;

/// What one end of a lane tells the other.
#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    /// This many of the receives have run.
    Arrived(u64),
    Sound(Counts),
}

/// How many of the sends from one rank to another are sound to each depth. The last count holds for
/// all greater depths.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counts(Vec<u64>);

impl Counts {
    fn new(mut counts: Vec<u64>) -> Self {
        while counts.last().is_some_and(|&last| last == counts.iter().nth_back(1).map_or(0, |&c| c))
        {
            counts.pop();
        }
        Self(counts)
    }

    fn at(&self, depth: usize) -> u64 {
        self.0.get(depth).or(self.0.last()).map_or(0, |&count| count)
    }

    fn confirmed(&self) -> u64 {
        self.at(usize::MAX)
    }
}

/// The transfers with one peer in one direction.
#[derive(Default)]
struct Lane {
    calls: Tickets,
    arrived: u64,
    vouched: Counts,
}

pub(super) struct Ledger {
    size: usize,
    sends: BTreeMap<usize, Lane>,
    receives: BTreeMap<usize, Lane>,
}

impl Ledger {
    pub(super) fn new(size: usize) -> Self {
        Self { size, sends: BTreeMap::new(), receives: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, ticket: u64, peer: usize, is_send: bool) {
        let lanes = if is_send { &mut self.sends } else { &mut self.receives };
        lanes.entry(peer).or_default().calls.add(ticket);
    }

    pub(super) fn hear(&mut self, peer: usize, word: Word) {
        match word {
            Word::Arrived(count) => self.sends.entry(peer).or_default().arrived = count,
            Word::Sound(counts) => {
                let lane = self.receives.entry(peer).or_default();
                lane.calls.forget(counts.confirmed());
                lane.vouched = counts;
            }
        }
    }

    /// The ranks that have yet to vouch for a send.
    pub(super) fn debtors(&self) -> impl Iterator<Item = usize> {
        self.receives.iter().filter_map(|(&peer, lane)| lane.calls.oldest().map(|_| peer))
    }

    /// This rank has run its calls up to the ticket `ran`. Returns the oldest that is not confirmed.
    pub(super) fn advance(&mut self, ran: u64, mut tell: impl FnMut(usize, Word)) -> Option<u64> {
        for (&peer, lane) in &mut self.receives {
            // Only once the last has been answered, so that few lie unread with an idle sender.
            let arrived = lane.calls.count_through(ran);
            if (lane.arrived..arrived).contains(&lane.vouched.at(0)) {
                lane.arrived = arrived;
                tell(peer, Word::Arrived(arrived));
            }
        }
        let open = || self.receives.values().filter(|lane| lane.calls.oldest().is_some());
        let depths = open().map(|lane| lane.vouched.0.len().max(1)).max().unwrap_or(0);
        // A send in the same call as a receive has another buffer, so that ticket is included.
        let behind = (0..depths.min(self.size - 1)).map(|depth| {
            let unsound = open().filter_map(|lane| lane.calls.after(lane.vouched.at(depth)));
            unsound.min().unwrap_or(u64::MAX)
        });
        let sound_through: Vec<_> = std::iter::once(u64::MAX).chain(behind).collect();
        for (&peer, lane) in self.sends.iter_mut().filter(|(_, lane)| lane.calls.oldest().is_some())
        {
            let sent = lane.calls.count_through(ran).max(lane.arrived);
            let counts =
                sound_through.iter().map(|&ticket| lane.calls.count_through(ticket).min(sent));
            let counts = Counts::new(counts.collect());
            if counts != lane.vouched {
                lane.calls.forget(counts.confirmed());
                lane.vouched = counts.clone();
                tell(peer, Word::Sound(counts));
            }
        }
        open().filter_map(|lane| lane.calls.oldest()).min()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A sender and its receiver. The transfer's ticket at both ends is its place in the list, from 1.
    type Transfer = (usize, usize);

    /// Each rank's oldest open ticket once nobody has more to say, and how many steps that took.
    /// A rank that `is_aborted` has stopped at `ran`, before any of its later sends arrived.
    fn settle(
        transfers: &[Transfer],
        ran: &[u64],
        is_aborted: impl Fn(usize) -> bool,
    ) -> (Vec<Option<u64>>, usize) {
        let mut ranks: Vec<_> = ran.iter().map(|_| Ledger::new(ran.len())).collect();
        for (ticket, &(from, to)) in (1..).zip(transfers) {
            ranks[from].add(ticket, to, true);
            ranks[to].add(ticket, from, false);
        }
        let mut steps = 0;
        loop {
            let mut mail = Vec::new();
            let open = ranks.iter_mut().enumerate().map(|(from, ledger)| {
                ledger.advance(ran[from], |to, word| mail.push((from, to, word)))
            });
            let open = open.collect();
            if mail.is_empty() {
                return (open, steps);
            }
            mail.retain(|(_, to, word)| !(is_aborted(*to) && matches!(word, Word::Arrived(_))));
            mail.into_iter().for_each(|(from, to, word)| ranks[to].hear(from, word));
            steps += 1;
        }
    }

    /// Each rank's first receive that stale bytes could have reached, found by following them.
    fn first_stale(transfers: &[Transfer], ran: &[u64]) -> Vec<Option<u64>> {
        let mut first = vec![None; ran.len()];
        for (ticket, &(from, to)) in (1..).zip(transfers) {
            if ticket > ran[from] || first[from].is_some() {
                first[to].get_or_insert(ticket);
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
            let (open, steps) = settle(&transfers, &ran, is_aborted);
            prop_assert_eq!(&open, &stale);
            prop_assert!(steps <= size, "{} steps", steps);

            // The same, if the sends after a living rank's last receive are in a group that never ends.
            let last_receive = |rank| transfers.iter().rposition(|&(_, to)| to == rank);
            let stop = |rank| last_receive(rank).map_or(0, |index| index as u64 + 1);
            let held: Vec<_> =
                (0..size).map(|rank| if is_aborted(rank) { ran[rank] } else { stop(rank) }).collect();
            let (open, steps) = settle(&transfers, &held, is_aborted);
            for rank in 0..size {
                let has_run = |ticket: &u64| *ticket <= held[rank];
                prop_assert_eq!(open[rank].filter(has_run), stale[rank].filter(has_run));
            }
            prop_assert!(steps <= size + 1, "{} steps", steps);
        }
    }
}
