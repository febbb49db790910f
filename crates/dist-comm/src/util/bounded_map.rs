//! A map that forgets its oldest entries, so that peers cannot make this process remember without limit.

use std::collections::VecDeque;
use std::hash::Hash;

use super::IdMap;

pub(crate) struct BoundedMap<K, V> {
    capacity: usize,
    order: VecDeque<K>,
    entries: IdMap<K, V>,
}

impl<K: Copy + Eq + Hash, V> Default for BoundedMap<K, V> {
    fn default() -> Self {
        Self::new(4096)
    }
}

impl<K: Copy + Eq + Hash, V> BoundedMap<K, V> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, order: VecDeque::new(), entries: IdMap::default() }
    }

    /// Returns false, and keeps the old value, if `key` is known.
    pub(crate) fn insert(&mut self, key: K, value: V) -> bool {
        if self.contains(&key) {
            return false;
        }
        if self.order.len() == self.capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.entries.remove(&oldest);
        }
        self.order.push_back(key);
        self.entries.insert(key, value);
        true
    }

    /// It takes longer the older the entry is.
    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        let value = self.entries.remove(key)?;
        self.order.iter().rposition(|other| other == key).map(|index| self.order.remove(index));
        Some(value)
    }

    pub(crate) fn grow_to(&mut self, capacity: usize) {
        self.capacity = self.capacity.max(capacity);
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_entries_that_stay_push_out_the_oldest() {
        let mut map = super::BoundedMap::new(4);
        map.insert(0, "first");
        for key in 1..100 {
            assert!(map.insert(key, "brief") && map.remove(&key).is_some());
        }
        (1..4).for_each(|key| assert!(map.insert(key, "lasting")));
        assert_eq!(map.get(&0), Some(&"first"));
        map.insert(4, "lasting");
        assert_eq!((map.get(&0), map.entries.len()), (None, 4));
    }
}
