//! This process as a member of a job: how it joins, whom it knows, and how it leaves.

mod addresses;
mod comm;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod join;
mod membership;
mod mlx_ring;
mod process;
mod record;
mod spawn;

use crate::types::{ExitReason, Group, Member};
pub use comm::Status;
pub(crate) use comm::{CommState, Wanted, describe_recent_calls};
pub(crate) use join::{alone, join};
pub(crate) use membership::MembershipGuard;
pub use membership::leave_all;
pub(crate) use mlx_ring::join_mlx_ring;
pub(crate) use process::ProcessState;
pub(crate) use spawn::{Reply, SpawnInfo};
