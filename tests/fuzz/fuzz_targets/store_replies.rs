//! A server's bytes, to the TCP store's client.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_rdzv::fuzz::store_replies(data));
