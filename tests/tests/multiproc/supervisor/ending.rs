//! However a job ends, nothing of it is left.

use dist_tests::{Process, Signal, eventually, is_alive, run, send_signal, supervised, to_pid};

use super::{ready, report, scenario, script};

/// Each rank has a plain child and, on Linux, one in a process group of its own.
const WITH_CHILDREN: &str = if cfg!(target_os = "linux") {
    r#""$0" idle & setsid "$0" idle & exec "$0" idle"#
} else {
    r#""$0" idle & "$0" idle & exec "$0" idle"#
};

/// Waits for the supervisor, and checks before the harness cleans up.
#[track_caller]
fn assert_gone_at_exit(job: &Process, pids: &[u32]) {
    eventually("the supervisor exits", || job.status().is_some());
    let alive: Vec<_> = pids.iter().copied().filter(|&pid| is_alive(pid)).collect();
    alive.iter().for_each(|&pid| send_signal(pid, Signal::KILL));
    assert_eq!((alive, job.alive()), (vec![], vec![]), "{job}");
}

#[test]
fn the_first_failure_ends_the_other_ranks_and_their_children() {
    let body = format!("if [ $DIST_RANK = 0 ]; then read go; exit 3; fi; {WITH_CHILDREN}");
    let mut job = Process::spawn(script("-n 3", &body).stdin(std::process::Stdio::piped()));
    let pids = ready(&job, 6);
    drop(job.stdin());
    assert_gone_at_exit(&job, &pids);
    let job = job.finish();
    assert!(report(job.assert_code(3)).contains("the supervisor ended 2"), "{job}");
}

#[test]
fn nothing_survives_a_killed_supervisor() {
    let folder = tempfile::tempdir().unwrap();
    let body = format!("trap '' TERM HUP; {WITH_CHILDREN}");
    let mut command = script("-n 2", &body);
    let job = Process::spawn(command.env("TMPDIR", folder.path()).current_dir(folder.path()));
    let pids = ready(&job, 6);
    // The whole group, as a scheduler or a shell's `kill -9 %1` would.
    rustix::process::kill_process_group(to_pid(job.pid()), Signal::KILL).unwrap();
    job.wait_for_no_survivors();
    eventually("the ranks' children end", || !pids.iter().any(|&pid| is_alive(pid)));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn the_guardian_does_not_share_the_supervisors_name() {
    let job = Process::spawn(&mut scenario("-n 1", "idle"));
    let rank = ready(&job, 1)[0];
    let others: Vec<_> =
        job.alive().into_iter().filter(|p| ![job.pid(), rank].contains(p)).collect();
    let [watchdog] = others[..] else { panic!("expected one watchdog: {others:?}") };
    eventually("the watchdog has its own command line", || {
        let line = std::fs::read_to_string(format!("/proc/{watchdog}/cmdline")).unwrap();
        line.trim_end_matches('\0') == "dist-guardian"
    });
}

#[test]
fn a_rank_that_ignores_sigterm_is_killed_after_the_grace_period() {
    let job = Process::spawn(&mut scenario("-n 2 --grace 1", "supervised-signals"));
    let pids = ready(&job, 2);
    send_signal(pids[0], Signal::KILL);
    assert_gone_at_exit(&job, &pids);
    let job = job.finish();
    job.assert_code(137).assert_stdout("got SIGTERM");
    assert!(job.elapsed.as_secs() >= 1, "{job}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_that_outlives_sigkill_is_named_and_a_signal_then_ends_the_supervisor() {
    use std::os::unix::process::ExitStatusExt;
    let job = Process::spawn(&mut scenario("-n 1 --grace 0", "idle"));
    let pid = ready(&job, 1)[0];
    // A parent hears of no death until the tracer has, which this thread never asks for.
    // SAFETY: this request touches no memory of ours.
    if unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, 0usize, 0usize) } != 0 {
        return dist_tests::skip("holding a rank needs ptrace");
    }
    job.signal(Signal::TERM);
    job.wait_for_line(&format!("rank 0 (pid {pid}) has not died 5s after SIGKILL"));
    job.signal(Signal::TERM);
    assert_eq!(job.finish().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn a_program_behind_a_wrapper_gets_the_grace_period_too() {
    let inner =
        "trap 'sleep 0.5; echo saved; exit' TERM; echo ready $$; while :; do sleep 0.1; done";
    let job = Process::spawn(script("-n 1 --grace 50", r#"sh -c "$1"; true"#).arg(inner));
    ready(&job, 1);
    job.signal(Signal::TERM);
    job.finish().assert_code(143).assert_stdout("saved");
}

#[test]
fn children_left_by_successful_ranks_are_ended() {
    let job = Process::spawn(&mut script("-n 2", "sleep 1000 & echo ready $!"));
    assert_gone_at_exit(&job, &ready(&job, 2));
    job.finish().assert_success();
}

#[test]
fn a_rank_that_succeeds_early_ends_nobody() {
    let body = "[ $DIST_RANK = 0 ] || sleep 1; echo done $DIST_RANK";
    assert_eq!(
        run(&mut script("-n 2", body)).assert_success().sorted_lines(),
        ["done 0", "done 1"]
    );
}

#[test]
fn a_missing_program_is_named() {
    let job = Process::spawn(supervised("-n 2").arg("/no/such program"));
    assert_gone_at_exit(&job, &[]);
    job.finish().assert_code(1).assert_stderr("cannot start /no/such program as rank 0");
}

#[test]
fn a_failed_spawn_leaves_no_earlier_rank() {
    use std::io::Read;
    let (mut output, writer) = std::io::pipe().unwrap();
    let programs = ["sleep", "sleep", "/no/such/program"];
    let config = dist_spawn::Config::new().ranks(3);
    let error = dist_spawn::supervise(&config, &dist_env::Vars::new(), move |rank| {
        let mut command = dist_tests::command(programs[rank]);
        command.arg("100").stdout(writer.try_clone().unwrap());
        command
    });
    let error = error.unwrap_err();
    assert!(matches!(error, dist_spawn::Error::Spawn { rank: 2, .. }), "{error}");
    assert!(error.to_string().contains("rank 2"), "{error}");
    // The pipe ends only when no rank holds it.
    let reader = std::thread::spawn(move || output.read(&mut [0]).unwrap());
    eventually("the first two ranks end", || reader.is_finished());
    assert_eq!(reader.join().unwrap(), 0);
}

#[test]
fn a_restart_starts_a_fresh_generation() {
    let body = r#""$0" become-init || exit
        echo generation $TORCHELASTIC_RESTART_COUNT $DIST_KEY
        [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 9"#;
    let job = run(&mut script("-n 2 --max-restarts 5", body));
    job.assert_success().assert_stderr("exited with code 9").assert_stderr("restart 2 of 5");
    let mut generations = job.sorted_lines();
    generations.retain(|line| line.starts_with("generation"));
    generations.dedup();
    let keys: std::collections::HashSet<_> =
        generations.iter().map(|l| l.split(' ').nth(2)).collect();
    assert_eq!((generations.len(), keys.len()), (3, 3), "{job}");
}

#[test]
fn restarts_run_out() {
    let job = run(&mut script("-n 1 --max-restarts 2", "echo try; exit 4"));
    assert_eq!(job.assert_code(4).stdout, "try\ntry\ntry\n");
}

#[test]
fn an_interrupted_job_is_not_restarted() {
    let job = Process::spawn(&mut scenario("-n 2 --max-restarts 3", "idle"));
    ready(&job, 2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().assert_code(143).stdout.lines().count(), 2);
}
