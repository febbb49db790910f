//! A running world starts another: MPI's `Comm_spawn`.
//!
//! The root is the children's launcher. It serves them a store on loopback, through which they meet
//! each other and learn of their parents, and then leaves the rest to the communicator.

mod children;
mod join;
mod nursery;

pub use children::Children;
pub(crate) use join::join;
pub(crate) use nursery::Nursery;

const INVITATION: &str = "spawn/invitation";
const REPLY: &str = "spawn/reply";
const RELEASE: &str = "spawn/release";

/// Set by a child as soon as it begins to join, so that an error can say which did not.
fn arrival(rank: usize) -> String {
    format!("spawn/arrival/{rank}")
}
