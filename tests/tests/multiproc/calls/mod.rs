//! Collectives, messages and groups on real processes.

mod disagreements;
#[cfg(target_os = "linux")]
mod limits;
mod results;
