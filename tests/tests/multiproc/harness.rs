//! The harness itself: other tests trust its deadline and its clean-up.

use std::time::Duration;

use dist_tests::{Process, command, is_alive, rank, rank_path, run};

#[test]
fn reports_the_exit_code() {
    run(rank("exit").arg("7")).assert_code(7);
    run(&mut rank("nonsense")).assert_code(1).assert_stderr("no scenario");
}

#[test]
#[should_panic(expected = "waited 50ms for the exit")]
fn a_hang_fails_at_the_deadline() {
    Process::spawn(&mut rank("idle")).deadline(Duration::from_millis(50)).finish();
}

#[test]
fn a_drop_kills_grandchildren() {
    let shell = Process::spawn(command("sh").args(["-c", r#""$0" idle & wait"#]).arg(rank_path()));
    let pid = shell.wait_for_pids("ready", 1)[0];
    assert!(is_alive(pid) && shell.alive().contains(&pid));
    drop(shell);
    assert!(!is_alive(pid));
}
