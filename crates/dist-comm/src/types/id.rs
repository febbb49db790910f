//! The ids of processes and communicators. Unlike a rank, an id means the same in every group.

use serde::{Deserialize, Serialize};

use crate::util::digest;

/// Identifies a process. It is drawn at random when the process joins.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct ProcessId(pub u64);

/// Identifies a communicator, as MPI's context id does. Every frame carries one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ContextId(pub u64);

/// What a communicator can make that needs a context id of its own.
pub(crate) enum Derived {
    /// The part of a split that has this colour.
    Split(u64),
    Shrink,
    /// An allocation of shared buffers.
    Buffer,
    /// The intercommunicator between a spawned world and its parents.
    WithParents,
    /// The communicator of a job's members and a world of newcomers.
    Grow,
    /// The communicator on which a subgroup's members meet. It has a digest of them and their tag.
    Meeting(u64),
}

impl ProcessId {
    /// The context of the world in which this process is rank 0. All others are derived from these.
    pub(crate) fn world_context(self) -> ContextId {
        ContextId(digest(bytemuck::bytes_of(&self.0)))
    }
}

impl ContextId {
    /// The context of the `count`-th thing of this kind that the communicator makes. It takes no
    /// communication, so even a rank on which the making failed knows it.
    pub(crate) fn derive(self, kind: Derived, count: u64) -> Self {
        let [kind, detail] = match kind {
            Derived::Split(colour) => [0, colour],
            Derived::Shrink => [1, 0],
            Derived::Buffer => [2, 0],
            Derived::WithParents => [3, 0],
            Derived::Meeting(members) => [4, members],
            Derived::Grow => [5, 0],
        };
        Self(digest(bytemuck::bytes_of(&[self.0, kind, detail, count])))
    }
}
