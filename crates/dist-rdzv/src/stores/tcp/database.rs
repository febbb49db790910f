//! The server's values and queues, within a limit on their total size.

use std::collections::{HashMap, VecDeque};

use crate::stores::{MAX_VALUE_LEN, counter_sum};

/// The most that a server holds.
const MAX_BYTES: usize = 1 << 30;
/// The bytes that each entry counts for beyond its key and value, so that the limit also bounds the
/// number of tiny entries.
const OVERHEAD: usize = 64;

/// A request that the server refuses, and why. The protocol has no error reply, so a refusal ends
/// the connection.
#[derive(Debug)]
pub(super) struct Refused(pub &'static str);

#[derive(Default)]
pub(super) struct Database {
    values: HashMap<Vec<u8>, Vec<u8>>,
    /// Never holds an empty queue.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    bytes: usize,
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + OVERHEAD
}

impl Database {
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    /// Whether `key` has a value or a queued item. PyTorch's client uses the same wait for both.
    pub fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Vec<u8>> {
        self.values.keys()
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), Refused> {
        self.charge(cost(key, value), self.get(key).map_or(0, |old| cost(key, old)))?;
        self.values.insert(key.to_vec(), value.to_vec());
        Ok(())
    }

    pub fn append(&mut self, key: &[u8], tail: &[u8]) -> Result<(), Refused> {
        let Some(old) = self.get(key) else { return self.set(key, tail) };
        if old.len() + tail.len() > MAX_VALUE_LEN {
            return Err(Refused("the value would be too long"));
        }
        self.charge(tail.len(), 0)?;
        self.values.entry(key.to_vec()).or_default().extend_from_slice(tail);
        Ok(())
    }

    pub fn add(&mut self, key: &[u8], amount: i64) -> Result<i64, Refused> {
        let sum = counter_sum(self.get(key), amount).ok_or(Refused("the value is no counter"))?;
        self.set(key, sum.to_string().as_bytes())?;
        Ok(sum)
    }

    pub fn delete(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|old| self.bytes -= cost(key, old)).is_some()
    }

    pub fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    pub fn push(&mut self, key: &[u8], item: &[u8]) -> Result<(), Refused> {
        self.charge(cost(key, item), 0)?;
        self.queues.entry(key.to_vec()).or_default().push_back(item.to_vec());
        Ok(())
    }

    pub fn pop(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        self.bytes -= cost(key, &item);
        Some(item)
    }

    fn charge(&mut self, added: usize, freed: usize) -> Result<(), Refused> {
        let bytes = self.bytes - freed + added;
        if bytes > MAX_BYTES {
            return Err(Refused("the store is full"));
        }
        self.bytes = bytes;
        Ok(())
    }
}
