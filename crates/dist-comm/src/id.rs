//! The names of processes and communicators, which stay the same whatever the ranks are.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use serde::{Deserialize, Serialize};

/// A process, drawn at random when it joins. It has another rank in each of its communicators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ProcessId(pub u64);

/// A communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ContextId(pub u64);

impl ProcessId {
    /// The world that this process joined as rank 0. Every other communicator is an offshoot.
    pub(crate) fn world_context(self) -> ContextId {
        ContextId(digest(bytemuck::bytes_of(&self.0)))
    }
}

impl ContextId {
    /// The name of what this communicator has made for the `time`-th time. Every rank can work it out,
    /// even one that saw the making fail.
    pub(crate) fn offshoot(self, kind: Offshoot, time: u64) -> Self {
        let [kind, detail] = match kind {
            Offshoot::Part { colour } => [0, colour],
            Offshoot::Survivors => [1, 0],
            Offshoot::Buffer => [2, 0],
            Offshoot::WithParents => [3, 0],
        };
        Self(digest(bytemuck::bytes_of(&[self.0, kind, detail, time])))
    }
}

pub(crate) enum Offshoot {
    Part {
        colour: u64,
    },
    Survivors,
    Buffer,
    /// Of a spawned world.
    WithParents,
}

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
