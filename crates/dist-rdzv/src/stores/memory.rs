//! A store for the threads of one process.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::deadline::time_left;
use crate::error::Result;
use crate::stores::{Store, check_limits, counter_sum, not_a_counter, wait_timed_out};

type Map = HashMap<String, Vec<u8>>;

/// A store in this process's memory. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Shared>);

#[derive(Default)]
struct Shared {
    map: Mutex<Map>,
    changed: Condvar,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn lock(&self) -> MutexGuard<'_, Map> {
        // Every update is one insertion or removal, so a panic cannot leave half of one.
        self.0.map.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, mut map: MutexGuard<'_, Map>, key: &str, value: &[u8]) {
        map.insert(key.to_owned(), value.to_vec());
        self.0.changed.notify_all();
    }
}

impl Store for MemoryStore {
    fn set(&mut self, key: &str, value: &[u8], _: Instant) -> Result<()> {
        check_limits(key, value)?;
        self.insert(self.lock(), key, value);
        Ok(())
    }

    fn get(&mut self, key: &str, _: Instant) -> Result<Option<Vec<u8>>> {
        Ok(self.lock().get(key).cloned())
    }

    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        let mut map = self.lock();
        for key in keys {
            while !map.contains_key(key) {
                let left = time_left(deadline);
                if left.is_zero() {
                    return Err(wait_timed_out(keys));
                }
                let woken = self.0.changed.wait_timeout(map, left);
                map = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        Ok(())
    }

    fn add(&mut self, key: &str, amount: i64, _: Instant) -> Result<i64> {
        check_limits(key, &[])?;
        let map = self.lock();
        let sum = counter_sum(map.get(key).map(Vec::as_slice), amount);
        let sum = sum.ok_or_else(|| not_a_counter(key))?;
        self.insert(map, key, sum.to_string().as_bytes());
        Ok(sum)
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        _: Instant,
    ) -> Result<Vec<u8>> {
        check_limits(key, desired)?;
        let map = self.lock();
        let current = map.get(key).map_or(&[][..], Vec::as_slice);
        if current != expected {
            return Ok(current.to_vec());
        }
        self.insert(map, key, desired);
        Ok(desired.to_vec())
    }

    fn delete(&mut self, key: &str, _: Instant) -> Result<bool> {
        Ok(self.lock().remove(key).is_some())
    }
}

/// Leaves the values out, since ranks pass secrets through a store.
impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("keys", &self.lock().len()).finish()
    }
}
