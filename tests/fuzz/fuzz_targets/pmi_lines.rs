//! A PMI server's lines, to our client.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_rdzv::fuzz::pmi_lines(data));
