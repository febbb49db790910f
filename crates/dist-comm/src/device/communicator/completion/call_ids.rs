//! Converts between counts of calls and call ids.
//!
//! Ids are local, since each rank numbers all of its own calls, sends and receives included. Ranks
//! therefore tell each other counts: "my first 5 collectives", or "my first 2 sends to you".

use std::collections::VecDeque;

/// The ids of one sequence of calls, in order. Those at the front are removed once confirmed.
#[derive(Default)]
pub(super) struct CallIds {
    removed: u64,
    open: VecDeque<u64>,
}

impl CallIds {
    pub(super) fn add(&mut self, id: u64) {
        self.open.push_back(id);
    }

    /// How many calls of the sequence, removed ones included, have an id of at most `id`.
    pub(super) fn count_through(&self, id: u64) -> u64 {
        self.removed + self.open.partition_point(|&open| open <= id) as u64
    }

    /// The id of the call that follows the first `count`.
    pub(super) fn after(&self, count: u64) -> Option<u64> {
        self.open.get(count.saturating_sub(self.removed) as usize).copied()
    }

    /// Removes the first `count` calls of the whole sequence, and returns the id of the next.
    pub(super) fn remove_first(&mut self, count: u64) -> Option<u64> {
        while self.removed < count && self.open.pop_front().is_some() {
            self.removed += 1;
        }
        self.oldest()
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.open.front().copied()
    }
}
