//! A job in a real terminal.

use std::fs::File;
use std::io::Write;

use dist_tests::{Process, command, distworld_path, eventually, is_stopped, rank_path};
use rustix::pty::{self, OpenptFlags};

use super::ready;

/// Runs two ranks by a shell's `line`, in which `"$@"` is the job. The terminal is the shell's
/// controlling one, its input and its stderr. Returns the keyboard too.
fn in_terminal(line: &str, scenario: &[&str]) -> (Process, File) {
    let keyboard =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&keyboard).unwrap();
    let name = pty::ptsname(&keyboard, Vec::new()).unwrap();
    let mut shell = command("sh");
    shell.args(["-c", &format!(r#"exec <>"$0" 2>&0; {line}"#), name.to_str().unwrap()]);
    shell.arg(distworld_path()).args(["run", "-n", "2", "--"]).arg(rank_path()).args(scenario);
    (Process::spawn(&mut shell), keyboard.into())
}

#[test]
fn only_rank_zero_reads_the_terminal() {
    let (job, mut keyboard) = in_terminal(r#"exec "$@""#, &["supervised-terminal"]);
    job.wait_for_line("rank 0: terminal input true, errors true");
    job.wait_for_line("rank 1 read None");
    keyboard.write_all(b"hello\n").unwrap();
    job.finish().assert_success().assert_stdout(r#"rank 0 read Some("hello")"#);
}

#[test]
fn a_job_in_the_background_leaves_the_keyboard_alone() {
    let (job, _keyboard) = in_terminal(r#"set -m; "$@" & wait $!"#, &["supervised-terminal"]);
    job.finish().assert_success().assert_stdout("rank 0 read None");
}

#[test]
fn ctrl_z_and_ctrl_c_reach_every_rank_once() {
    let (job, mut keyboard) = in_terminal(r#"exec "$@""#, &["supervised-signals", "SIGUSR1"]);
    let pids = [ready(&job, 2), vec![job.pid()]].concat();
    keyboard.write_all(b"\x1a").unwrap();
    eventually("all are stopped", || pids.iter().all(|&pid| is_stopped(pid)));
    job.signal(dist_tests::Signal::CONT);
    keyboard.write_all(b"\x03").unwrap();
    job.wait_for_lines("got SIGINT", 2);
    job.signal(dist_tests::Signal::USR1);
    assert_eq!(job.finish().assert_success().stdout.matches("got SIGINT").count(), 2);
}
