//! Lines of `/proc`, which hold names that any process may choose.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_spawn::fuzz::proc_files(data));
