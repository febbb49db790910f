//! Finds how many collectives every rank has run, in the pattern of a dissemination barrier. The
//! caller carries the messages.
//!
//! At stage `s`, a rank sends a count to the rank `2^s` after it: the fewest collectives that it or
//! any of the `2^s - 1` ranks before it has run. Counts only rise, so the stages need not run in
//! step, and one message acknowledges any number of calls.

use super::call_ids::CallIds;

pub(super) struct AckTracker {
    calls: CallIds,
    stages: Vec<Stage>,
}

/// One stage's two peers, and the last count that went to the one and came from the other.
struct Stage {
    to: usize,
    sent: u64,
    from: usize,
    received: u64,
}

impl AckTracker {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let distances = (0..).map(|stage| 1 << stage).take_while(|&distance| distance < size);
        let stages = distances.map(|distance| {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            Stage { to, sent: 0, from, received: 0 }
        });
        Self { calls: CallIds::default(), stages: stages.collect() }
    }

    pub(super) fn add(&mut self, id: u64) {
        self.calls.add(id);
    }

    pub(super) fn on_ack(&mut self, peer: usize, count: u64) {
        if let Some(stage) = self.stages.iter_mut().find(|stage| stage.from == peer) {
            stage.received = count;
        }
    }

    /// The ranks whose acknowledgement of some call is still missing.
    pub(super) fn unacked_peers(&self) -> impl Iterator<Item = usize> {
        let unacked = self.stages.iter().filter(|stage| self.calls.after(stage.received).is_some());
        unacked.map(|stage| stage.from)
    }

    /// Sends the counts that have risen, given that this rank has run its calls up to the id `ran`.
    /// Returns the id of the oldest collective that is not confirmed.
    pub(super) fn advance(&mut self, ran: u64, mut send: impl FnMut(usize, u64)) -> Option<u64> {
        let mut least = self.calls.count_through(ran);
        for stage in &mut self.stages {
            if least > stage.sent {
                stage.sent = least;
                send(stage.to, least);
            }
            least = least.min(stage.received);
        }
        self.calls.remove_first(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's oldest unconfirmed id, once no more messages flow. All have made the calls 1 to
    /// 9.
    fn converge(ran: &[u64]) -> Vec<Option<u64>> {
        let mut ranks: Vec<_> =
            (0..ran.len()).map(|rank| AckTracker::new(rank, ran.len())).collect();
        ranks.iter_mut().for_each(|tracker| (1..=9).for_each(|id| tracker.add(id)));
        loop {
            let mut messages = Vec::new();
            let open = ranks.iter_mut().enumerate().map(|(from, tracker)| {
                tracker.advance(ran[from], |to, count| messages.push((from, to, count)))
            });
            let open = open.collect();
            if messages.is_empty() {
                return open;
            }
            messages.into_iter().for_each(|(from, to, count)| ranks[to].on_ack(from, count));
        }
    }

    #[test]
    fn every_rank_confirms_what_the_slowest_has_run() {
        for size in 1..=17 {
            assert_eq!(converge(&vec![9; size]), vec![None; size]);
            for slowest in 0..size {
                let mut ran = vec![9; size];
                ran[slowest] = 4;
                assert_eq!(converge(&ran), vec![Some(5); size], "rank {slowest} of {size}");
            }
        }
    }
}
