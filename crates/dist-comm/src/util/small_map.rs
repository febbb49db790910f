//! A map that is searched for every message, and that usually has few entries.

use std::hash::Hash;

use super::IdMap;

/// Up to this many keys, comparing them in turn is faster than hashing.
const FEW: usize = 8;

pub(crate) struct SmallMap<K, V> {
    keys: Vec<K>,
    values: Vec<V>,
    /// The place of each key after the first [`FEW`].
    places: IdMap<K, usize>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { keys: Vec::new(), values: Vec::new(), places: IdMap::default() }
    }
}

impl<K: Copy + Eq + Hash, V> SmallMap<K, V> {
    #[inline(always)]
    fn place(&self, key: &K) -> Option<usize> {
        match self.keys.len() {
            ..=FEW => self.keys.iter().position(|other| other == key),
            _ => self.place_among_many(key),
        }
    }

    #[inline(never)]
    fn place_among_many(&self, key: &K) -> Option<usize> {
        self.keys[..FEW]
            .iter()
            .position(|other| other == key)
            .or_else(|| self.places.get(key).copied())
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.values.get(self.place(key)?)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        if self.keys.first() == Some(key) {
            return self.values.first_mut();
        }
        let place = self.place(key)?;
        self.values.get_mut(place)
    }

    #[inline(always)]
    pub(crate) fn contains_key(&self, key: &K) -> bool {
        self.place(key).is_some()
    }

    /// If `key` is new, `make` gives its value, or declines.
    #[inline(always)]
    pub(crate) fn get_or_try_insert(
        &mut self,
        key: K,
        make: impl FnOnce() -> Option<V>,
    ) -> Option<&mut V> {
        let place = self.place(&key).or_else(|| self.try_insert(key, make))?;
        self.values.get_mut(place)
    }

    #[inline(always)]
    pub(crate) fn get_or_insert(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.get_or_try_insert(key, || Some(make())).expect("`make` has not declined")
    }

    #[cold]
    fn try_insert(&mut self, key: K, make: impl FnOnce() -> Option<V>) -> Option<usize> {
        let place = self.keys.len();
        self.values.push(make()?);
        self.keys.push(key);
        self.places.extend((place >= FEW).then_some((key, place)));
        Some(place)
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        let place = self.place(key)?;
        self.places.remove(key);
        self.keys.swap_remove(place);
        if let Some(&moved) = self.keys.get(place) {
            self.places.remove(&moved);
            self.places.extend((place >= FEW).then_some((moved, place)));
        }
        Some(self.values.swap_remove(place))
    }

    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.keys.iter().zip(&self.values)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.values.iter()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.values.iter_mut()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_agrees_with_a_plain_map_as_it_grows_and_shrinks() {
        let (mut map, mut model) = (super::SmallMap::default(), std::collections::HashMap::new());
        for step in 0..4000u64 {
            let random = crate::util::digest(&step.to_le_bytes());
            let (key, is_growing) = (random % 24, step / 200 % 2 == 0);
            if (random >> 8).is_multiple_of(8) == is_growing {
                assert_eq!(map.remove(&key), model.remove(&key));
            } else {
                assert_eq!(map.get_or_insert(key, || step), model.entry(key).or_insert(step));
            }
            assert!((0..24).all(|key| map.get(&key) == model.get(&key)));
        }
    }
}
