//! The `distworld` program. `supervisor` has its `run` and `where`.

mod bench;
mod doctor;
mod env;
mod general;
