//! A stranger's bytes, to an encrypted stream.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_rdzv::fuzz::encrypted_records(data));
