//! A neighbour's control messages, to the errors and reports that are worded from them.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_comm::fuzz::control_messages(data));
