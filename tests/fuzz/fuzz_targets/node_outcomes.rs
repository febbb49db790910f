//! What other nodes say of their ranks, to the report.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_spawn::fuzz::node_outcomes(data));
