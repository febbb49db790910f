//! A peer's frames, to a data link with transfers under way.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_comm::fuzz::link_frames(data));
