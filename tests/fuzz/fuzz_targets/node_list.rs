//! Slurm's node lists and task counts.
#![no_main]

libfuzzer_sys::fuzz_target!(|list: &str| dist_env::fuzz::node_list(list));
