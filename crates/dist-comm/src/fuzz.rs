//! The entry points of the fuzz targets. Not part of a normal build.

pub use crate::control::fuzz::handshake;
pub use crate::link::fuzz::link_frames;
pub use crate::runtime::join::fuzz::join_records;
use crate::runtime::{CommState, Terms, join};
pub use crate::transport::fuzz::shm_ring_records;
use crate::types::{Call, Fingerprint, Kind, Options, Site};

/// What a neighbour's control thread says, as far as the errors and reports that are worded from it.
pub fn control_messages(bytes: &[u8]) {
    let ((group, membership), site) = (join::alone(Options::default()), Site::caller());
    let process = &membership.0;
    let comm = CommState::form(process, group, Call::unnumbered(Kind::Join, site), None).0;
    let terms = Terms { site, timeout: None, turn: None };
    let call = || comm.refuse(Fingerprint::new(Kind::Barrier), terms, String::new()).to_string();
    call();
    crate::control::fuzz::control_messages(bytes, &**process);
    call();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_promise_in_this_ranks_own_name_starts_no_endless_vote() {
        super::control_messages(&[1, 3, 0, 0, 0, 1, 48, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn decoders_survive_noise(bytes in prop::collection::vec(prop_oneof![0..4_u8, any::<u8>()], 0..300)) {
            super::handshake(&bytes);
            super::control_messages(&bytes);
            super::join_records(&bytes);
            super::link_frames(&bytes);
            #[cfg(target_os = "linux")]
            super::shm_ring_records(&bytes);
        }
    }
}
