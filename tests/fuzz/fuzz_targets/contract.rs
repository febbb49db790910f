//! Lines of `NAME=value`, to launcher detection.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_env::fuzz::contract(data));
