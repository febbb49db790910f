//! Finds how many collectives every rank has run, by dissemination. It sends nothing itself.
//!
//! At stage `s` a rank tells the one `2^s` after it how many have been run by itself and the
//! `2^s - 1` ranks before it. Counts only rise, so there are no rounds, and one message covers any
//! number of calls.

use super::tickets::Tickets;

pub(super) struct Ledger {
    calls: Tickets,
    stages: Vec<Stage>,
}

struct Stage {
    to: usize,
    told: u64,
    from: usize,
    heard: u64,
}

impl Ledger {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let distances = (0..).map(|stage| 1 << stage).take_while(|&distance| distance < size);
        let stages = distances.map(|distance| {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            Stage { to, told: 0, from, heard: 0 }
        });
        Self { calls: Tickets::default(), stages: stages.collect() }
    }

    pub(super) fn add(&mut self, ticket: u64) {
        self.calls.add(ticket);
    }

    pub(super) fn hear(&mut self, peer: usize, count: u64) {
        if let Some(stage) = self.stages.iter_mut().find(|stage| stage.from == peer) {
            stage.heard = count;
        }
    }

    /// The ranks that have yet to vouch for a call.
    pub(super) fn debtors(&self) -> impl Iterator<Item = usize> {
        let owing = self.stages.iter().filter(|stage| self.calls.after(stage.heard).is_some());
        owing.map(|stage| stage.from)
    }

    /// This rank has run its calls up to the ticket `ran`. Returns the oldest that is not confirmed.
    pub(super) fn advance(&mut self, ran: u64, mut tell: impl FnMut(usize, u64)) -> Option<u64> {
        let mut least = self.calls.count_through(ran);
        for stage in &mut self.stages {
            if least > stage.told {
                stage.told = least;
                tell(stage.to, least);
            }
            least = least.min(stage.heard);
        }
        self.calls.forget(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's oldest open ticket, once nobody has more to say. All have made the calls 1 to 9.
    fn settle(ran: &[u64]) -> Vec<Option<u64>> {
        let mut ranks: Vec<_> = (0..ran.len()).map(|rank| Ledger::new(rank, ran.len())).collect();
        ranks.iter_mut().for_each(|ledger| (1..=9).for_each(|ticket| ledger.add(ticket)));
        loop {
            let mut mail = Vec::new();
            let open = ranks.iter_mut().enumerate().map(|(from, ledger)| {
                ledger.advance(ran[from], |to, count| mail.push((from, to, count)))
            });
            let open = open.collect();
            if mail.is_empty() {
                return open;
            }
            mail.into_iter().for_each(|(from, to, count)| ranks[to].hear(from, count));
        }
    }

    #[test]
    fn every_rank_confirms_what_the_slowest_has_run() {
        for size in 1..=17 {
            assert_eq!(settle(&vec![9; size]), vec![None; size]);
            for slowest in 0..size {
                let mut ran = vec![9; size];
                ran[slowest] = 4;
                assert_eq!(settle(&ran), vec![Some(5); size], "rank {slowest} of {size}");
            }
        }
    }
}
