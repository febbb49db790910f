//! Tests that start real processes and need nothing but Rust: one module per topic.

mod harness;
