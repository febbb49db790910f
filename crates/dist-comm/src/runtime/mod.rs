//! The state of a process and of its communicators, and their life: joining, failing, shrinking, leaving.
//!
//! This is the layer that puts the ones below together. A process has one [`ProcessState`] for each
//! world that it has joined, and one [`CommState`] for each communicator.

pub(crate) mod availability;
mod comm;
mod events;
mod forked;
mod history;
mod inspect;
pub(crate) mod join;
mod membership;
mod process;
mod upkeep;
mod waits;

pub(crate) use comm::{BareMessage, CommState, Lineage, Terms, Turn};
pub(crate) use membership::Membership;
pub use membership::leave_all;
pub(crate) use process::ProcessState;
pub(crate) use waits::Awaited;
