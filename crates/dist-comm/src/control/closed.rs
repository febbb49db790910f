//! Remembers the communicators that this process has closed, for the peers that still use them.
//!
//! Closing tells nobody. A peer that later waits in a collective, or shrinks, is answered from this
//! record. The record is bounded, so entries that no peer can ask about are removed early: a program
//! that makes and drops communicators in a loop then does not push out the entries that matter.

use std::collections::VecDeque;

use crate::types::ContextId;
use crate::util::IdMap;

/// With more entries than this, the oldest is forgotten.
const CAPACITY: usize = 4096;

#[derive(Default)]
pub(crate) struct ClosedComms {
    /// This process's rank in each, and how many collectives it made there.
    entries: IdMap<ContextId, (usize, u64)>,
    /// Oldest first.
    order: VecDeque<ContextId>,
}

impl ClosedComms {
    /// Keeps the old entry, if there is one.
    pub(crate) fn insert(&mut self, context: ContextId, rank: usize, collectives: u64) {
        if self.entries.contains_key(&context) {
            return;
        }
        if self.order.len() == CAPACITY
            && let Some(oldest) = self.order.pop_front()
        {
            self.entries.remove(&oldest);
        }
        self.order.push_back(context);
        self.entries.insert(context, (rank, collectives));
    }

    /// For a communicator that all its ranks are known to have closed.
    pub(crate) fn remove(&mut self, context: ContextId) {
        if self.entries.remove(&context).is_some()
            && let Some(index) = self.order.iter().rposition(|it| *it == context)
        {
            self.order.remove(index);
        }
    }

    /// This process's rank there, and how many collectives it made.
    pub(super) fn get(&self, context: ContextId) -> Option<(usize, u64)> {
        self.entries.get(&context).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_entries_that_stay_push_out_the_oldest() {
        let (mut closed, capacity) = (ClosedComms::default(), CAPACITY as u64);
        closed.insert(ContextId(0), 1, 7);
        for number in 1..3 * capacity {
            closed.insert(ContextId(number), 0, 0);
            closed.remove(ContextId(number));
        }
        (1..capacity).for_each(|number| closed.insert(ContextId(number), 0, 0));
        assert_eq!(closed.get(ContextId(0)), Some((1, 7)));
        closed.insert(ContextId(capacity), 0, 0);
        assert_eq!((closed.get(ContextId(0)), closed.entries.len()), (None, CAPACITY));
    }
}
