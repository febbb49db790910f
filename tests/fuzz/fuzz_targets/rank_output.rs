//! What ranks print, to the cutting and labelling of lines.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_spawn::fuzz::rank_output(data));
