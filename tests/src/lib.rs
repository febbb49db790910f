//! The harness for tests that use real processes, launchers and peers.
//!
//! ```no_run
//! use dist_tests::{Process, Signal, distworld_run, run};
//!
//! // Runs the scenario `exit` of `src/bin/rank` on three ranks, under a deadline.
//! run(distworld_run(3).args(["exit", "0"])).assert_success();
//!
//! let job = Process::spawn(distworld_run(2).arg("idle"));
//! job.wait_for_lines("ready", 2);
//! job.signal(Signal::TERM);
//! job.finish().assert_failure();
//! ```
//!
//! Everything here panics on failure. What waits for a process shows its output so far.

pub mod errors;
pub mod gpu;
pub mod hosts;
pub mod joining;
pub mod layout;
mod process;
mod process_table;
mod programs;
pub mod shrink;
#[cfg(target_os = "linux")]
pub mod soak;
pub mod sockets;
pub mod unsupervised;

pub use process::{Finished, Process, eventually, finish_all, run, spawn_all, wait_all};
pub use process_table::{is_alive, is_stopped, send_signal, to_pid};
pub use programs::{
    command, distworld, distworld_path, distworld_run, example_path, program_path, rank, rank_path,
    supervised,
};
pub use rustix::process::Signal;

/// Says that the calling test cannot run here, and why; the test then returns.
///
/// In CI (`CI=true`) nothing may be missing, so this panics.
#[track_caller]
pub fn skip(why: impl std::fmt::Display) {
    use std::io::Write;
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "cannot be skipped in CI: {why}");
    let thread = std::thread::current();
    // Not `eprintln!`, which the test runner hides for a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped {}: {why}", thread.name().unwrap_or("test"));
}
