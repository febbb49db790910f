//! The handle on two groups of ranks: parents, and the children that they spawned.

use std::ops::Deref;

use dist_comm::{InterCommunicator, Result};
use dist_spawn::Children;

use crate::Comm;

/// Parents and children, from [`Comm::spawn`] or [`Comm::parent`]. Its messages and collectives are
/// the methods of [`InterCommunicator`]. Clones are cheap and mean the same groups.
#[derive(Clone, Debug)]
pub struct InterComm {
    sides: InterCommunicator,
    children: Option<Children>,
    world: Comm,
}

impl InterComm {
    pub(crate) fn new(sides: InterCommunicator, children: Option<Children>, world: Comm) -> Self {
        Self { sides, children, world }
    }

    /// See [`InterCommunicator::merge`].
    #[track_caller]
    pub fn merge(&self, is_last: bool) -> Result<Comm> {
        Ok(self.world.subgroup(self.sides.merge(is_last)?))
    }

    /// The children's processes, on the root that started them: to wait for, kill or detach.
    pub fn children(&self) -> Option<&Children> {
        self.children.as_ref()
    }
}

impl Deref for InterComm {
    type Target = InterCommunicator;

    fn deref(&self) -> &InterCommunicator {
        &self.sides
    }
}
