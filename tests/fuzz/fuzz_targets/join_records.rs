//! What other processes publish as they join, to the members that are enrolled from it.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_comm::fuzz::join_records(data));
