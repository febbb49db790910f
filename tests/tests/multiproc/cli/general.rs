//! What every use of the `distworld` program has: help, completions and logs.

use dist_tests::errors::kind;
use dist_tests::{command, distworld, distworld_path, distworld_run, rank, run};

#[test]
fn help_shows_examples() {
    run(distworld().arg("--help")).assert_success().assert_stdout("distworld run -n 4 --");
    run(&mut distworld()).assert_code(2).assert_stderr("Usage: distworld");
}

#[test]
fn bash_completes_a_flag() {
    let script = r#"eval "$("$0" completions BASH)"
        COMP_WORDS=(distworld run --max) COMP_CWORD=2
        _distworld distworld --max run
        echo "${COMPREPLY[@]}""#;
    let completed = run(command("bash").args(["-c", script]).arg(distworld_path()));
    assert_eq!(completed.assert_success().stdout, "--max-restarts\n");
}

#[test]
fn one_variable_turns_logs_on() {
    let logs = |level| run(distworld_run(2).arg("join-sum").env("DIST_LOG", level));
    for quiet in ["", "off", "warn"] {
        assert_eq!(logs(quiet).assert_success().stderr, "");
    }
    let info = logs(" Info ");
    info.assert_success().assert_stderr("joined rank=1 size=2");
    assert!(!info.stderr.contains("DEBUG"), "{info}");
    logs("debug").assert_success().assert_stderr("DEBUG dist_rdzv");
    let invalid = kind("Environment::Invalid").with("variable", "DIST_LOG");
    run(rank("join-sum").env("DIST_LOG", "loud")).assert_failure().assert_error(&invalid);
}

#[test]
fn the_supervisor_logs_its_ranks_and_never_the_key() {
    let (mut by_run, mut by_itself) = (distworld_run(2), rank("become-launch"));
    for command in [by_run.arg("become-launch"), &mut by_itself] {
        command.args(["ranks=2", "fail"]).envs([("DIST_LOG", "debug"), ("DIST_KEY", "hunter2")]);
        let job = run(command);
        job.assert_code(1).assert_stderr("starting the ranks job_id=");
        job.assert_stderr("started a rank rank=1 pid=").assert_stderr("a rank ended rank=1 pid=");
        job.assert_stderr("a rank blames a peer witness=0 culprit=1");
        assert!(!job.stderr.contains("hunter2"), "{job}");
    }
}
