//! Gives several users of one store a namespace each.

use std::net::IpAddr;
use std::time::Instant;

use crate::error::Result;
use crate::stores::Store;

/// A view of a store in which every key has `prefix/` before it.
#[derive(Debug, Clone)]
pub struct PrefixStore<S> {
    prefix: String,
    inner: S,
}

impl<S: Store> PrefixStore<S> {
    /// Wraps `inner`. The prefix counts towards the limit on a key's length.
    pub fn new(prefix: impl Into<String>, inner: S) -> Self {
        Self { prefix: prefix.into(), inner }
    }

    /// The store without the prefix.
    pub fn into_inner(self) -> S {
        self.inner
    }

    fn key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }

    fn keys(&self, keys: &[String]) -> Vec<String> {
        keys.iter().map(|key| self.key(key)).collect()
    }
}

impl<S: Store> Store for PrefixStore<S> {
    fn set(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
        self.inner.set(&self.key(key), value, deadline)
    }

    fn get(&mut self, key: &str, deadline: Instant) -> Result<Option<Vec<u8>>> {
        self.inner.get(&self.key(key), deadline)
    }

    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        self.inner.wait(&self.keys(keys), deadline)
    }

    fn add(&mut self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
        self.inner.add(&self.key(key), amount, deadline)
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        self.inner.compare_set(&self.key(key), expected, desired, deadline)
    }

    fn delete(&mut self, key: &str, deadline: Instant) -> Result<bool> {
        self.inner.delete(&self.key(key), deadline)
    }

    fn get_many(&mut self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        self.inner.get_many(&self.keys(keys), deadline)
    }

    fn local_ip(&self) -> Option<IpAddr> {
        self.inner.local_ip()
    }
}
