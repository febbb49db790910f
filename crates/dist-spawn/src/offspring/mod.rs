//! A running world starts another: MPI's `Comm_spawn`.
//!
//! The root is the children's launcher. It serves them a store on loopback, through which they meet
//! each other and learn of their parents, and then leaves the rest to the communicator.

mod child;
mod children;
mod nursery;

use std::process::Command;

use dist_comm::{Communicator, InterCommunicator, spawning};

pub(crate) use child::join;
pub use children::Children;

use crate::Member;
use crate::attach::{join_deadline, own_options};
use nursery::Nursery;

const INVITATION: &str = "spawn/invitation";
const REPLY: &str = "spawn/reply";
const RELEASE: &str = "spawn/release";

/// Set by a child as soon as it begins to join, so that an error can say which did not.
fn arrival(rank: usize) -> String {
    format!("spawn/arrival/{rank}")
}

impl Member {
    /// Starts each command its number of times on `root`'s host, all as one new world. Collective
    /// over `parents`, a communicator of this process; only the root's `commands` are used.
    ///
    /// Returns the way to the children and, on the root, their processes.
    ///
    /// # Errors
    /// The same on every parent, if a child cannot be started, or exits or stalls before it has
    /// joined. No child is left then, and `parents` stays usable.
    #[track_caller]
    pub fn spawn(
        &self,
        parents: &Communicator,
        root: usize,
        commands: impl IntoIterator<Item = (Command, usize)>,
    ) -> dist_comm::Result<(InterCommunicator, Option<Children>)> {
        let deadline = join_deadline(&self.settings);
        let mut nursery = Nursery::new(commands.into_iter().collect(), &self.settings, deadline);
        let options = own_options(&self.settings, deadline);
        let children = spawning::accept(parents, root, &mut nursery, options)?;
        Ok((children, nursery.into_children()))
    }
}
