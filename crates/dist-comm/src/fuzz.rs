//! The entry points of the fuzz targets. Not part of a normal build.

pub use crate::control::fuzz::{greetings, signals};
pub use crate::link::fuzz::{link_frames, pipe_records};
pub use crate::runtime::fuzz::join_records;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_promise_in_this_ranks_own_name_starts_no_endless_vote() {
        super::signals(&[1, 3, 0, 0, 0, 1, 48, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn decoders_survive_noise(bytes in prop::collection::vec(prop_oneof![0..4_u8, any::<u8>()], 0..300)) {
            super::greetings(&bytes);
            super::signals(&bytes);
            super::join_records(&bytes);
            super::link_frames(&bytes);
            #[cfg(target_os = "linux")]
            super::pipe_records(&bytes);
        }
    }
}
