//! Tests that start real processes and need nothing but Rust: one module per topic.

mod becoming;
mod bench;
mod doctor;
mod harness;
mod joining;
mod supervisor;
mod testing;
mod train;
