//! Spawning children from a [`Comm`], and [`InterComm`], the handle on the two groups that result:
//! the parents, and the children that they spawned.

use std::ops::Deref;
use std::process::Command;
use std::sync::Arc;

use dist_comm::{InterCommunicator, Result};
use dist_spawn::Children;

use crate::comm::Comm;

/// Parents and children, from [`Comm::spawn`] or [`Comm::parent`]. Its messages and collectives are
/// the methods of [`InterCommunicator`]. Clones are cheap and mean the same groups.
#[derive(Clone, Debug)]
pub struct InterComm {
    inner: InterCommunicator,
    children: Option<Children>,
    world: Comm,
}

impl Comm {
    /// Starts `command` `count` times on `root`'s host, as a world of its own, and returns the
    /// intercommunicator to it. The children get theirs from [`parent`](Self::parent). Collective;
    /// only the root's `command` and `count` are used.
    ///
    /// # Errors
    /// The same on every rank, if a child cannot be started, or exits or stalls before it has joined.
    /// No child is left then, and this communicator stays usable.
    #[track_caller]
    pub fn spawn(&self, root: usize, command: Command, count: usize) -> Result<InterComm> {
        self.spawn_multiple(root, [(command, count)])
    }

    /// [`spawn`](Self::spawn) for several commands, each with its count. They form one world, ranked
    /// in this order.
    #[track_caller]
    pub fn spawn_multiple(
        &self,
        root: usize,
        commands: impl IntoIterator<Item = (Command, usize)>,
    ) -> Result<InterComm> {
        let (inner, children) = self.member().spawn(self, root, commands)?;
        Ok(InterComm::new(inner, children, Self::world(Arc::clone(self.member()))))
    }

    /// The intercommunicator to the ranks that spawned this process, if any did and it has not been
    /// disconnected.
    pub fn parent(&self) -> Option<InterComm> {
        let inner = self.member().parents.clone().filter(|inner| !inner.is_disconnected())?;
        Some(InterComm::new(inner, None, Self::world(Arc::clone(self.member()))))
    }
}

impl InterComm {
    fn new(inner: InterCommunicator, children: Option<Children>, world: Comm) -> Self {
        Self { inner, children, world }
    }

    /// See [`InterCommunicator::merge`].
    #[track_caller]
    pub fn merge(&self, is_last: bool) -> Result<Comm> {
        Ok(self.world.wrap(self.inner.merge(is_last)?))
    }

    /// The children's processes, on the root that started them: to wait for, kill or detach.
    pub fn children(&self) -> Option<&Children> {
        self.children.as_ref()
    }
}

impl Deref for InterComm {
    type Target = InterCommunicator;

    fn deref(&self) -> &InterCommunicator {
        &self.inner
    }
}
