//! `distworld run`, with real ranks, signals and terminals.

mod ending;
mod environment;
#[cfg(target_os = "linux")]
mod job_status;
mod nodes;
mod output;
mod root_cause;
mod signals;
#[cfg(target_os = "linux")]
mod terminal;

use std::process::Command;

use dist_tests::{Finished, Process, rank_path, supervised};

/// `distworld run FLAGS -- sh -c SCRIPT`, where the script's `$0` is the rank program.
fn script(flags: &str, script: &str) -> Command {
    let mut command = supervised(flags);
    command.args(["sh", "-c", script]).arg(rank_path());
    command
}

/// `distworld run FLAGS -- RANK_PROGRAM SCENARIO`.
fn scenario(flags: &str, scenario: &str) -> Command {
    script(flags, &format!(r#"exec "$0" {scenario}"#))
}

/// Waits for `count` lines of `ready PID`.
#[track_caller]
fn ready(job: &Process, count: usize) -> Vec<u32> {
    job.wait_for_pids("ready ", count)
}

/// The supervisor's last report.
#[track_caller]
fn report(job: &Finished) -> &str {
    job.stderr.rsplit_once("distworld: ").unwrap_or_else(|| panic!("no report: {job}")).1
}
