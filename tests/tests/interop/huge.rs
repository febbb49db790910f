//! More than 2^31 elements in one call. The two ranks need 4 GiB between them.

use std::time::Duration;

use dist_tests::layout::assert_checked;
use dist_tests::{Process, distworld_run};

#[test]
#[ignore = "--full"]
fn the_last_of_more_than_2_to_the_31_elements_is_right() {
    for backend in ["shm", "tcp"] {
        let job = Process::spawn(distworld_run(2).arg("calls-huge").env("DIST_BACKEND", backend));
        // A debug build folds bytes one at a time.
        assert_checked(&job.deadline(Duration::from_secs(900)).finish(), 2, backend);
    }
}
