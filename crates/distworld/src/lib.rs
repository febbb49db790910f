//! Turns one Rust program into a world of cooperating processes.
