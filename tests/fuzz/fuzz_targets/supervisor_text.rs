//! Flags and variables, to the supervisor's parsers.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_spawn::fuzz::supervisor_text(data));
