//! Where the ranks' output goes.

use std::io::Write;
use std::process::Stdio;

use dist_tests::{Finished, Process, Signal, command, distworld_path, eventually, is_alive, run};

use super::{ready, script};

#[test]
fn without_options_output_is_unchanged() {
    let job = run(&mut script("-n 1", r"printf 'a\r\nb'; printf 'c\n\nd' >&2"));
    assert_eq!((&*job.assert_success().stdout, &*job.stderr), ("a\r\nb", "c\n\nd"));
}

#[test]
fn rank_zero_gets_piped_input() {
    let body = r#"echo "$DIST_RANK:$(cat)""#;
    let mut job = Process::spawn(script("-n 2", body).stdin(Stdio::piped()));
    job.stdin().write_all(b"data").unwrap();
    assert_eq!(job.finish().assert_success().sorted_lines(), ["0:data", "1:"]);
}

#[test]
fn prefixed_lines_stay_whole_and_none_is_lost() {
    let body = r#"i=0; while [ $i -lt 2000 ]; do printf "from "; echo $DIST_RANK; i=$((i + 1)); done
        echo oops >&2"#;
    let job = run(&mut script("-n 3 --prefix-output", body));
    for rank in 0..3 {
        let line = format!("[{rank}] from {rank}");
        assert_eq!(job.stdout.lines().filter(|&seen| seen == line).count(), 2000);
        job.assert_success().assert_stderr(&format!("[{rank}] oops\n"));
    }
}

#[test]
fn a_prompt_shows_before_its_line_ends() {
    let job = Process::spawn(&mut script("-n 1", "printf 'name? ' >&2; sleep 1000"));
    eventually("the prompt shows", || job.stderr() == "name? ");
}

#[test]
fn each_rank_gets_a_log_that_spans_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let log = |rank: usize| folder.path().join(format!("new/logs/rank-{rank}.log"));
    let body = "echo out $DIST_RANK; echo err >&2; [ $TORCHELASTIC_RESTART_COUNT$DIST_RANK != 00 ]";
    // Twice, since a new job must replace the old one's logs.
    for _ in 0..2 {
        let mut command = script("-n 2 --max-restarts 1 --log-dir new/logs", body);
        run(command.current_dir(folder.path())).assert_success().assert_stdout("out 1\n");
        let text = std::fs::read_to_string(log(0)).unwrap();
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["err", "err", "out 0", "out 0"]);
        assert!(std::fs::read_to_string(log(1)).unwrap().contains("out 1\n"));
    }
}

#[test]
fn an_unusable_log_folder_is_refused_before_any_rank_starts() {
    let job = run(&mut script("-n 1 --log-dir /dev/null/logs", "echo started"));
    assert_eq!(job.assert_code(1).assert_stderr("cannot create /dev/null/logs").stdout, "");
}

#[test]
fn a_reader_that_quits_ends_the_job() {
    let line = r#""$0" run -n 2 --prefix-output yes | head -n 1"#;
    run(command("sh").args(["-c", line]).arg(distworld_path()))
        .assert_success()
        .assert_stdout("] y\n");
}

#[test]
fn a_reader_that_stalls_does_not_keep_ranks_alive() {
    let line =
        r#""$0" run -n 2 --prefix-output sh -c 'echo ready $$ >&3; exec yes' 3>&2 | sleep 1000"#;
    let job = Process::spawn(command("sh").args(["-c", line]).arg(distworld_path()));
    let pids = ready(&job, 2);
    dist_tests::send_signal(pids[0], Signal::KILL);
    eventually("the other rank is ended", || !is_alive(pids[1]));
}

#[test]
fn a_stalled_reader_of_the_supervisors_own_words_delays_nothing() {
    let line = r#""$0" run -n 3 --min-ranks 2 sh -c 'echo ready $$ >&3; exec yes >&2' 3>&2 2>&1 |
        sleep 1000"#;
    let job = Process::spawn(command("sh").args(["-c", line]).arg(distworld_path()));
    let pids = ready(&job, 3);
    for &pid in &pids[..2] {
        // Time for the pipe to fill, and then for the first loss to be told of.
        std::thread::sleep(std::time::Duration::from_millis(300));
        dist_tests::send_signal(pid, Signal::KILL);
    }
    eventually("the last rank is ended", || !is_alive(pids[2]));
}

/// Runs a shell's `line`, in which `$0` is `distworld`.
fn shell(line: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    run(command("sh").args(["-c", line]).arg(distworld_path()).current_dir(&folder))
}

#[test]
fn a_reader_that_quits_gives_the_usual_status_and_no_message() {
    for flags in ["--prefix-output yes", "yes", "sh -c 'exec yes >&2' 2>&1"] {
        let job = shell(&format!(r#"("$0" run -n 2 {flags}; echo $? >&2) | head -n 1"#));
        assert_eq!(job.assert_stdout("y\n").stderr, "141\n", "{job}");
    }
    // The ranks had nothing more to write.
    let body = "echo a; until [ -e gone ]; do sleep 0.01; done";
    let line = format!(
        r#"("$0" run -n 2 --prefix-output sh -c '{body}'; echo $? >&2) | (exec <&-; touch gone)"#
    );
    assert_eq!(shell(&line).stderr, "0\n");
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_fails_the_job() {
    const FULL: &str = "output was lost: cannot write to standard output: No space left";
    let job = shell(r#""$0" run -n 2 --prefix-output echo a >/dev/full"#);
    job.assert_code(1).assert_stderr(FULL);
    shell(r#""$0" run -n 2 --log-dir . yes >/dev/full"#).assert_failure().assert_stderr(FULL);
    let job = shell(r#""$0" run -n 2 sh -c 'echo a >&2; echo b' 2>/dev/full"#);
    assert_eq!(job.assert_code(1).stdout, "b\nb\n");

    // Only the first generation writes.
    let body = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { echo a; exit 3; }";
    let job = shell(&format!(
        r#""$0" run -n 1 --max-restarts 1 --prefix-output sh -c '{body}' >/dev/full"#
    ));
    assert!(super::report(job.assert_code(1)).starts_with(FULL), "{job}");

    let job = shell(
        r#""$0" run -n 2 "$0" run -n 1 --prefix-output sh -c '[ $DIST_RANK = 0 ] || echo a' >/dev/full"#,
    );
    job.assert_code(1).assert_stderr("output was lost: node 1 cannot write");
    for line in ["--help", "env", "completions bash"] {
        shell(&format!(r#""$0" {line} >/dev/full"#)).assert_code(1).assert_stderr("No space left");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_log_that_cannot_be_written_fails_the_job_but_ends_no_rank() {
    let job = shell(r#"ln -s /dev/full rank-1.log; "$0" run -n 2 --log-dir . seq 50000"#);
    job.assert_code(1)
        .assert_stderr("output was lost: cannot write to ./rank-1.log: No space left");
    assert_eq!(job.stdout.lines().count(), 100_000);

    let job = shell(r#"ulimit -f 8; "$0" run -n 1 --log-dir . seq 50000"#);
    job.assert_code(1).assert_stdout("\n50000\n").assert_stderr("rank-0.log: File too large");
}
