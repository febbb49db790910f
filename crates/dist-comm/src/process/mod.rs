//! This process as a member of a job: how it joins, whom it knows, and how it leaves.

mod addresses;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod invitation;
mod join;
mod lease;
mod member;
mod mlx_ring;
mod node;
mod record;
mod roster;

pub(crate) use invitation::{Invitation, Reply};
pub(crate) use join::{alone, join};
pub(crate) use lease::Lease;
pub use lease::leave_all;
pub(crate) use member::{Departure, Member, SOCKET_PREFIX};
pub(crate) use mlx_ring::join_mlx_ring;
pub(crate) use node::Node;
pub(crate) use roster::Roster;
