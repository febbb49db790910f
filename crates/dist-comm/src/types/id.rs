//! The names of processes and communicators, which stay the same whatever the ranks are.

use serde::{Deserialize, Serialize};

use crate::util::digest;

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
    pub(crate) fn derive(self, kind: Derived, time: u64) -> Self {
        let [kind, detail] = match kind {
            Derived::Part { colour } => [0, colour],
            Derived::Survivors => [1, 0],
            Derived::Buffer => [2, 0],
            Derived::WithParents => [3, 0],
        };
        Self(digest(bytemuck::bytes_of(&[self.0, kind, detail, time])))
    }
}

pub(crate) enum Derived {
    Part {
        colour: u64,
    },
    Survivors,
    Buffer,
    /// Of a spawned world.
    WithParents,
}
