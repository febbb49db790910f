//! Turns counts of one sort of call, which ranks share, into tickets, which are each rank's own.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Tickets {
    forgotten: u64,
    open: VecDeque<u64>,
}

impl Tickets {
    pub(super) fn add(&mut self, ticket: u64) {
        self.open.push_back(ticket);
    }

    /// How many have this ticket or an earlier one.
    pub(super) fn count_through(&self, ticket: u64) -> u64 {
        self.forgotten + self.open.partition_point(|&open| open <= ticket) as u64
    }

    /// The ticket of the one that follows the first `count`.
    pub(super) fn after(&self, count: u64) -> Option<u64> {
        self.open.get(count.saturating_sub(self.forgotten) as usize).copied()
    }

    /// Forgets the first `count`, and returns the ticket of the next.
    pub(super) fn forget(&mut self, count: u64) -> Option<u64> {
        while self.forgotten < count && self.open.pop_front().is_some() {
            self.forgotten += 1;
        }
        self.oldest()
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.open.front().copied()
    }
}
