//! `distworld::testing` under nextest, which gives each test a process of its own.

use std::time::Duration;

use dist_tests::{Process, command, run, skip};

#[test]
#[ignore = "--full"]
fn the_testing_modules_own_tests_pass() {
    let nextest = || {
        let mut cargo = command(env!("CARGO"));
        cargo.current_dir(env!("CARGO_MANIFEST_DIR")).arg("nextest");
        cargo
    };
    if !run(nextest().arg("--version")).status.success() {
        return skip("cargo-nextest is absent; `cargo xtask interop --full` installs it");
    }
    let selection = ["run", "--workspace", "--test=multiproc", "--test-threads=8", "testing::"];
    // It may have to build them first.
    let job = Process::spawn(nextest().args(selection)).deadline(Duration::from_secs(600));
    job.finish().assert_success().assert_stderr("testing::processes_are_real");
}
