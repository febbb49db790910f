//! A running world starts another: MPI's `Comm_spawn`.
//!
//! The ranks that call `spawn` are the *parents*, and one of them, the *root*, is the children's
//! launcher. It serves a store on loopback, through which the children find each other and the
//! parents. dist-comm then connects the two groups.

mod children;
mod join;
mod pending;

pub use children::Children;
pub(crate) use join::join;
pub(crate) use pending::PendingChildren;

/// Set by the root before it starts the children: the job's secret, and where the parents listen.
const SPAWN_INFO_KEY: &str = "spawn/invitation";
/// Set by child 0 once the children have formed their world: where they listen.
const REPLY_KEY: &str = "spawn/reply";
/// Set by the root once every parent is ready to accept the children's connections.
const RELEASE_KEY: &str = "spawn/release";

/// The key that a child sets as soon as it begins to join, so that a timeout's error can name the
/// children that never did.
fn arrival_key(rank: usize) -> String {
    format!("spawn/arrival/{rank}")
}
