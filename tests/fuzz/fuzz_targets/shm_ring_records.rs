//! The words that a peer stores in shared memory, to a pipe.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dist_comm::fuzz::shm_ring_records(data));
