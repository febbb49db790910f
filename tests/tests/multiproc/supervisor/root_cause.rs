//! The report and the exit code follow the rank at fault, not those that it brought down.

use dist_tests::errors::blame;
use dist_tests::{Finished, Process, Signal, eventually, is_alive, run, send_signal};

use super::{ready, report, scenario, script};

#[track_caller]
fn check(fault: &str, code: i32, fate: &str) -> Finished {
    let mut command = scenario("-n 4", &format!("supervised-fault {fault}"));
    if fault == "stop" {
        command.env("DIST_PEER_TIMEOUT", "5");
    }
    // Past the harness's deadline, so that only the supervisor's word can fail a join.
    let job = run(command.env("DIST_INIT_TIMEOUT", "600").env("RUST_BACKTRACE", "0"));
    let first_line = report(job.assert_code(code)).lines().next().unwrap();
    assert!(first_line.starts_with("rank 2 (pid ") && first_line.contains(fate), "{job}");
    job
}

#[test]
fn a_panic_is_the_cause_although_its_rank_exits_last() {
    let job = check("panic", 101, "exited with code 101");
    assert!(report(&job).contains("| the loss is NaN"), "{job}");
}

#[test]
fn an_error_is_the_cause_although_its_rank_exits_last() {
    let job = check("error", 1, "exited with code 1");
    assert!(report(&job).contains("| error: the disk is full"), "{job}");
}

#[test]
fn a_killed_rank_is_the_cause() {
    check("kill", 137, "was killed by SIGKILL");
}

#[test]
fn a_rank_that_left_early_is_the_cause_and_the_job_fails() {
    check("leave", 1, "exited with code 0 while its peers still needed it");
}

#[test]
fn a_stopped_rank_is_the_cause() {
    check("stop", 1, "was stopped");
}

#[test]
fn a_rank_that_exits_before_joining_fails_the_join_at_once() {
    check("absent", 1, "exited with code 0").assert_error(&blame("Rendezvous::Exited", 2));
}

#[test]
fn any_program_gets_its_rank_pid_signal_and_last_lines_reported() {
    let body = r#"[ $DIST_RANK = 1 ] || exec sleep 1000
        i=0; while [ $i -lt 50 ]; do i=$((i + 1)); echo line $i >&2; done; exec "$0" idle"#;
    let job = Process::spawn(&mut script("-n 3", body));
    let pid = ready(&job, 1)[0];
    send_signal(pid, Signal::USR2);
    let job = job.finish();
    let report = report(job.assert_code(128 + Signal::USR2.as_raw()));
    assert!(report.starts_with(&format!("rank 1 (pid {pid}) was killed by SIGUSR2")), "{job}");
    assert!(report.contains("| line 50\n") && report.lines().count() <= 12, "{job}");
}

#[test]
fn a_backtrace_does_not_hide_the_error() {
    for (how, style) in [("anyhow", "1"), ("panic", "1"), ("panic", "full")] {
        let mut command = scenario("-n 1", &format!("supervised-backtrace {how}"));
        let job = run(command.env("RUST_BACKTRACE", style).env_remove("RUST_LIB_BACKTRACE"));
        // The rank's own output keeps the frames.
        let report = report(job.assert_failure().assert_stderr("  50: "));
        assert!(report.contains("the loss is NaN") && !report.contains("descend"), "{job}");
        assert!(how == "panic" || report.contains("| Error: step 7 failed"), "{job}");
    }
}

#[test]
fn a_loss_that_the_job_outlived_is_not_the_cause() {
    for flags in ["-n 3 --min-ranks 2", "-n 2 --min-ranks 1", "-n 4 --min-ranks 2"] {
        for (how, code) in [("kill", 137), ("error", 1)] {
            let job = run(&mut scenario(flags, &format!("supervised-second-loss {how}")));
            let report = report(job.assert_code(code));
            assert!(report.starts_with("rank 1 (pid "), "{job}");
            assert!(report.contains("had gone on without rank 0 (pid "), "{job}");
        }
    }
}

#[test]
fn nor_is_it_if_the_supervisor_sees_all_exits_at_once() {
    // The ranks wait for this file, since a stopped supervisor would not pass on their ids.
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let mut command = script(
        "-n 2 --min-ranks 1",
        r#"echo ready $$; until [ -e "$GO" ]; do sleep 0.01; done
           exec "$0" supervised-second-loss kill unseen"#,
    );
    let job = Process::spawn(command.env("GO", &go));
    let ranks = ready(&job, 2);
    std::fs::write(&go, "").unwrap();
    eventually("both ranks are dead", || !ranks.iter().copied().any(is_alive));
    job.signal(Signal::CONT);
    let job = job.finish();
    let report = report(job.assert_code(137));
    assert!(report.starts_with("rank 1 (pid "), "{job}");
    assert!(report.contains("had gone on without rank 0 (pid "), "{job}");
}

#[test]
fn a_loss_that_no_rank_outlived_is_the_cause() {
    for flags in ["-n 4 --min-ranks 3", "-n 4 --min-ranks 1"] {
        let job = run(&mut scenario(flags, "supervised-fault kill"));
        let report = report(job.assert_code(137));
        assert!(report.starts_with("rank 2 (pid ") && !report.contains("gone on"), "{job}");
    }
}

#[test]
fn for_any_program_the_exit_that_leaves_too_few_is_the_cause() {
    let job = Process::spawn(&mut script(
        "-n 3 --min-ranks 2",
        r#"echo rank $DIST_RANK is $$; exec "$0" idle"#,
    ));
    let pid = |rank| job.wait_for_pids(&format!("rank {rank} is "), 1)[0];
    send_signal(pid(0), Signal::KILL);
    job.wait_for_line("the job goes on");
    send_signal(pid(1), Signal::TERM);
    let job = job.finish();
    assert!(report(job.assert_code(143)).starts_with("rank 1 (pid "), "{job}");
}
