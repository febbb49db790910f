//! Collectives, messages and groups on real processes.

#[cfg(target_os = "linux")]
mod limits;
mod results;
mod unfinished;
