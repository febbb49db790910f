//! A stable digest, and a fast map for keys that are random already.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// Eight bytes of a hash that is the same in every process and release.
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&blake3::hash(bytes).as_bytes()[..8])
}

/// A map keyed by our own random ids and counters, which need no defence against collisions.
pub(crate) type IdMap<K, V> = HashMap<K, V, BuildHasherDefault<IdHasher>>;

#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = (self.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
