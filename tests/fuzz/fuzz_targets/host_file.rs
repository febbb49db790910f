//! The files that mlx.launch names.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_env::fuzz::host_file(data));
