//! Tests that start real processes and need nothing but Rust: one module per topic.

mod backends;
mod calls;
mod cli;
mod comm_spawn;
mod deadlocks;
mod duplicates;
mod encryption;
mod examples;
mod faults;
#[cfg(target_os = "linux")]
mod gpu;
mod growing;
#[cfg(target_os = "linux")]
mod guest;
mod harness;
mod init;
mod joining;
mod mlx_ring;
#[cfg(target_os = "linux")]
mod nested;
mod nodes;
mod post_mortem;
mod rsmpi;
mod shrink;
mod supervisor;
mod testing;
