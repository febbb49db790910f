//! The distworld command: run, env, doctor and bench.

fn main() {}
