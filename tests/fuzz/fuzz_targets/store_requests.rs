//! Clients' bytes, to the TCP store's server.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_rdzv::fuzz::store_requests(data));
