//! Ranks that fork, take signals or change their floating-point mode, as programs do.
//!
//! A scenario that ends by itself prints `checked on TRANSPORT`, as those of `calls` do.

mod float_modes;
mod forks;
mod signals;

use distworld::Communicator;

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("guest-worker", forks::worker),
    ("guest-scope", forks::inside_scope),
    ("guest-operator", forks::inside_operator),
    ("guest-storm", forks::storm),
    ("guest-idle-worker", forks::idle_worker),
    ("guest-spawner", forks::spawner),
    ("guest-fork-ranks", forks::fork_ranks),
    ("guest-fork-in-init", forks::during_init),
    ("guest-store", forks::with_store),
    ("guest-float-modes", float_modes::same_bits),
    ("guest-sigwait", signals::sigwait),
];

fn conclude(world: &Communicator) -> Outcome {
    world.barrier()?;
    println!("checked on {}", world.transport());
    Ok(())
}
