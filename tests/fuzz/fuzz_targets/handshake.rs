//! A stranger's bytes, to either side of the handshake.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_comm::fuzz::handshake(data));
