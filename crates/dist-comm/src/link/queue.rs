//! The queues of matching. Each finds the earliest entry that matches a key, in a time that does not
//! grow with its length.
//!
//! Most programs receive in the order in which they send, so a new entry is only appended to a list,
//! and a search begins at the list's front. If the first few entries there don't match, the search
//! moves all that it passes into a hash index, where no later search has to step over them.
//! Invariant: every indexed entry is earlier than every listed one.

use std::collections::hash_map::Entry as Slot;
use std::collections::{BTreeMap, VecDeque};

use super::Key;
use crate::util::IdMap;

/// Stepping over this many listed entries costs about as much as indexing one.
const NEAR: usize = 12;
/// The pattern of a key with no wildcard.
const EXACT: u8 = 3;

/// Receives that no message has matched. Its keys may have wildcards.
pub(super) type PostedQueue = Queue<true>;
/// Messages that no receive has matched. It is searched with keys that may have wildcards.
pub(super) type UnexpectedQueue = Queue<false>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entry {
    pub key: Key,
    /// Decides which of two entries is the earlier.
    pub order: u64,
    /// The request or the message.
    pub id: u32,
}

#[derive(Default)]
pub(super) struct Queue<const IS_POSTED: bool> {
    list: VecDeque<Entry>,
    index: Index,
    /// A bit for each pattern of wildcards among the index's keys. A receive is indexed under its own
    /// key, and a message under each pattern that receives have asked for.
    patterns: u8,
    was_found_in_index: bool,
}

/// The order and id of each key's entries. Most keys have one, which a hash lookup finds.
#[derive(Default)]
struct Index {
    earliest: IdMap<Key, (u64, u32)>,
    later: BTreeMap<(Key, u64), u32>,
}

impl<const IS_POSTED: bool> Queue<IS_POSTED> {
    /// `entry` is later than all others.
    #[inline]
    pub(super) fn push(&mut self, entry: Entry) {
        self.list.push_back(entry);
    }

    /// Adds an entry at the place that its order gives it.
    pub(super) fn insert(&mut self, entry: Entry) {
        self.index_while(|listed| listed.order < entry.order);
        self.add_to_index(entry);
    }

    /// Whether there are entries that the next search is likely to be for: those that none has passed over,
    /// and the indexed ones too if the last search found one of them.
    #[inline]
    pub(super) fn has_fresh(&self) -> bool {
        !self.list.is_empty() || self.was_found_in_index
    }

    /// The id of the earliest entry that matches `key`.
    #[inline(always)]
    pub(super) fn find(&mut self, key: Key) -> Option<u32> {
        match self.list.front() {
            _ if self.patterns != 0 => self.search(key),
            Some(first) if !Self::matches(first, key) => self.search(key),
            first => first.map(|first| first.id),
        }
    }

    #[inline(always)]
    fn matches(entry: &Entry, key: Key) -> bool {
        if IS_POSTED { entry.key.accepts(key) } else { key.accepts(entry.key) }
    }

    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<u32> {
        if !self.index.earliest.is_empty()
            && let found @ Some(_) = self.find_indexed(key)
        {
            self.was_found_in_index = true;
            return found;
        }
        self.was_found_in_index = false;
        let is_match = |entry: &Entry| Self::matches(entry, key);
        match self.list.iter().take(NEAR).find(|entry| is_match(entry)) {
            None if self.list.len() > NEAR => {
                self.index_while(|entry| !is_match(entry));
                self.list.front().map(|entry| entry.id)
            }
            found => found.map(|entry| entry.id),
        }
    }

    /// Removes the entry that has this key and order.
    #[inline(always)]
    pub(super) fn remove(&mut self, key: Key, order: u64) {
        if self.list.pop_front_if(|entry| entry.order == order).is_none() {
            self.remove_inner(key, order);
        }
    }

    /// The ids of all entries, the earliest first.
    pub(super) fn into_ids(self) -> Vec<u32> {
        let mut indexed: Vec<_> =
            self.index.entries().filter(|it| IS_POSTED || it.key.pattern() == EXACT).collect();
        indexed.sort_unstable_by_key(|entry| entry.order);
        indexed.into_iter().chain(self.list).map(|entry| entry.id).collect()
    }

    #[inline(never)]
    fn remove_inner(&mut self, key: Key, order: u64) {
        match self.list.binary_search_by_key(&order, |entry| entry.order) {
            Ok(place) if place.min(self.list.len() - place) <= NEAR => {
                self.list.remove(place);
                return;
            }
            // Closing a gap in the middle of a long list would take linear time, every time.
            Ok(_) => self.index_while(|entry| entry.order <= order),
            Err(_) => {}
        }
        self.index_keys(key).for_each(|key| self.index.remove(key, order));
        if self.index.earliest.is_empty() {
            (self.patterns, self.was_found_in_index) = (0, false);
        }
    }

    fn find_indexed(&mut self, key: Key) -> Option<u32> {
        let pattern = key.pattern();
        if !IS_POSTED && self.patterns >> pattern & 1 == 0 {
            self.patterns |= 1 << pattern;
            let all: Vec<_> = self.index.entries().filter(|it| it.key.pattern() == EXACT).collect();
            all.into_iter()
                .for_each(|it| self.index.add(Entry { key: it.key.under(pattern), ..it }));
        }
        let keys = variants(key, if IS_POSTED { self.patterns } else { 1 << pattern });
        keys.filter_map(|key| self.index.earliest.get(&key)).min().map(|&(_, id)| id)
    }

    #[inline(never)]
    fn index_while(&mut self, is_passed: impl Fn(&Entry) -> bool) {
        while let Some(entry) = self.list.pop_front_if(|entry| is_passed(entry)) {
            self.add_to_index(entry);
        }
        if self.list.capacity() > 4 * self.list.len().max(256) {
            self.list.shrink_to(2 * self.list.len());
        }
    }

    fn add_to_index(&mut self, entry: Entry) {
        self.patterns |= 1 << entry.key.pattern();
        self.index_keys(entry.key).for_each(|key| self.index.add(Entry { key, ..entry }));
    }

    /// The keys under which an entry is indexed.
    fn index_keys(&self, key: Key) -> impl Iterator<Item = Key> + use<IS_POSTED> {
        variants(key, if IS_POSTED { 1 << key.pattern() } else { self.patterns })
    }
}

/// `key` under each of the patterns whose bit is set.
fn variants(key: Key, patterns: u8) -> impl Iterator<Item = Key> {
    (0..4).filter(move |pattern| patterns >> pattern & 1 == 1).map(move |it| key.under(it))
}

impl Index {
    fn add(&mut self, Entry { key, order, id }: Entry) {
        match self.earliest.entry(key) {
            Slot::Vacant(slot) => _ = slot.insert((order, id)),
            Slot::Occupied(mut slot) => {
                let (order, id) =
                    if order < slot.get().0 { slot.insert((order, id)) } else { (order, id) };
                self.later.insert((key, order), id);
            }
        }
    }

    fn remove(&mut self, key: Key, order: u64) {
        let Slot::Occupied(mut slot) = self.earliest.entry(key) else { return };
        if slot.get().0 != order {
            self.later.remove(&(key, order));
        } else if let Some((&(_, next), &id)) = self.later.range((key, 0)..=(key, u64::MAX)).next()
        {
            slot.insert((next, id));
            self.later.remove(&(key, next));
        } else {
            slot.remove();
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        let earliest = self.earliest.iter().map(|(&key, &(order, id))| Entry { key, order, id });
        earliest.chain(self.later.iter().map(|(&(key, order), &id)| Entry { key, order, id }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each step is an action, a rank and a tag (either a wildcard if 0), and a place in the queue.
    fn agrees_with_a_linear_search<const IS_POSTED: bool>(steps: &[(u8, usize, u32, usize)]) {
        let (mut queue, mut model) = (Queue::<IS_POSTED>::default(), Vec::<Entry>::new());
        let mut removed = Vec::new();
        for (order, &(action, rank, tag, place)) in (0..).zip(steps) {
            let exact = Key::new(Some(rank), Some(tag));
            let filter = Key::new((rank > 0).then_some(rank), (tag > 0).then_some(tag));
            let (own, other) = if IS_POSTED { (filter, exact) } else { (exact, filter) };
            let is_match =
                |it: &Entry| if IS_POSTED { it.key.accepts(other) } else { other.accepts(it.key) };
            let taken = match action {
                0..=4 => {
                    let entry = Entry { key: own, order, id: order as u32 };
                    queue.push(entry);
                    model.push(entry);
                    None
                }
                5 => {
                    let found = model.iter().position(is_match);
                    assert_eq!(queue.find(other), found.map(|place| model[place].id));
                    found
                }
                6 => place.checked_rem(model.len()),
                _ => {
                    let Some(entry) = removed.pop() else { continue };
                    queue.insert(entry);
                    model.insert(model.partition_point(|it| it.order < entry.order), entry);
                    None
                }
            };
            if let Some(entry) = taken.map(|place| model.remove(place)) {
                queue.remove(entry.key, entry.order);
                removed.push(entry);
            }
        }
        assert_eq!(queue.into_ids(), Vec::from_iter(model.iter().map(|entry| entry.id)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_queues_agree_with_a_linear_search(
            steps in prop::collection::vec((0..8u8, 0..6usize, 0..12u32, 0..1000usize), 0..400),
        ) {
            agrees_with_a_linear_search::<true>(&steps);
            agrees_with_a_linear_search::<false>(&steps);
        }
    }
}
