//! `init`, `attach`, `bootstrap` and `launch`, with and without a launcher.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use dist_tests::errors::kind;
use dist_tests::{Process, Signal, distworld_run, rank, run};

#[test]
fn bootstrap_runs_the_program_again_with_the_same_arguments() {
    let raw = std::ffi::OsStr::from_bytes(b"\xff\xfe");
    let job = run(rank("become-bootstrap").args(["ranks=2", "seed=7", "job=demo"]).arg(raw));
    let args = r#"args ["become-bootstrap", "ranks=2", "seed=7", "job=demo", "\xFF\xFE"]"#;
    let expected = [
        r#"0/2 sum 3 local 0 device Some(0) seed 7 job Some("demo")"#,
        r#"1/2 sum 3 local 1 device Some(1) seed 7 job Some("demo")"#,
        args,
        args,
        "supervisor: [Some(0), Some(0)] culprit None",
    ];
    assert_eq!(job.assert_success().sorted_lines(), expected);
}

#[test]
fn bootstrap_returns_each_ranks_status() {
    let job = run(rank("become-bootstrap").args(["ranks=2", "exit=6"]));
    job.assert_success().assert_stdout(", Some(6)] culprit Some(1)");
}

#[test]
fn after_bootstrap_signals_act_on_the_program_again() {
    let job = Process::spawn(rank("become-bootstrap").args(["ranks=2", "linger"]));
    job.wait_for_line("supervisor:");
    assert_eq!(job.alive(), [job.pid()]);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_world_of_one_starts_nothing() {
    let job = run(&mut rank("become-alone"));
    job.assert_success().assert_stdout("0/1 sum 1").assert_stdout("0 threads and 0 descriptors");
}

#[test]
#[cfg(target_os = "linux")]
fn one_rank_that_is_to_be_bound_gets_a_supervisor() {
    let job = run(rank("become-bootstrap").args(["ranks=1", "bind=core"]));
    job.assert_success().assert_stdout("supervisor: [Some(0)]");
}

#[test]
fn launch_reports_the_rank_whose_body_failed() {
    run(rank("become-launch").arg("ranks=3")).assert_success().assert_stdout("2/3 sum 6");
    let job = run(rank("become-launch").args(["ranks=3", "fail"]));
    job.assert_code(1).assert_stderr("distworld: rank 1 (pid ");
    job.assert_stderr("| error: the data set is missing");
}

#[test]
fn devices_decide_the_ranks() {
    let job = run(rank("become-launch").arg("devices=5,2"));
    job.assert_success().assert_stdout("0/2 sum 3 local 0 device Some(5)");
    job.assert_stdout("1/2 sum 3 local 1 device Some(2)");
    run(rank("become-launch").arg("devices=cuda:3"))
        .assert_success()
        .assert_stdout("0/1 sum 1 local 0 device Some(3)");
    let all =
        |mask| run(rank("become-launch").arg("devices=all").env("CUDA_VISIBLE_DEVICES", mask));
    all("7,8,9").assert_success().assert_stdout("2/3 sum 6 local 2 device Some(2)");
    all("").assert_code(1).assert_stderr("no GPU");
}

#[test]
fn a_world_of_one_keeps_the_operation_timeout() {
    for launcher in [&[][..], &[("RANK", "0"), ("WORLD_SIZE", "1")]] {
        let mut alone = rank("become-unanswered");
        alone.envs(launcher.iter().copied()).env("DIST_OP_TIMEOUT", "0.3");
        run(&mut alone).assert_code(1).assert_error(&kind("Timeout").with("after_ms", 300));
    }
}

#[test]
fn without_a_launcher_init_is_alone_and_attach_fails() {
    run(&mut rank("become-init")).assert_success().assert_stdout("0/1 sum 1");
    run(&mut rank("become-attach")).assert_code(1).assert_error(&kind("Launch::NoLauncher"));
}

#[test]
fn under_a_launcher_every_call_joins_its_world() {
    for scenario in
        ["become-init", "become-attach", "become-bootstrap", "become-launch", "become-twice"]
    {
        let job = run(distworld_run(3).args([scenario, "default=2"]));
        assert_eq!(job.assert_success().stdout.matches("/3 sum 6 ").count(), 3, "{job}");
    }
}

#[test]
fn a_size_that_disagrees_with_the_launchers_is_an_error() {
    for (started, setting, configured) in
        [(2, "ranks=3", 3), (2, "ranks=1", 1), (1, "ranks=2", 2), (2, "devices=cuda:0", 1)]
    {
        let why = kind("Launch::WrongSize")
            .with("configured", configured)
            .with("started", started)
            .with("launcher", "distworld");
        for scenario in ["become-attach", "become-bootstrap"] {
            run(distworld_run(started).args([scenario, setting])).assert_code(1).assert_error(&why);
        }
    }
}

#[test]
fn variables_override_the_config_and_nothing_else_does() {
    let vars = [("DIST_SEED", "9"), ("DIST_JOB_ID", "outer")];
    for ranks in ["ranks=1", "ranks=2"] {
        let job = run(rank("become-launch").args([ranks, "seed=7", "job=inner"]).envs(vars));
        job.assert_success().assert_stdout(r#"seed 9 job Some("outer")"#);
    }
    run(distworld_run(2).args(["become-launch", "seed=7"]))
        .assert_success()
        .assert_stdout("seed 7");
}

#[test]
fn a_faulty_variable_never_becomes_a_world_of_one() {
    run(rank("become-launch").env("DIST_SEED", "x")).assert_code(1).assert_stderr("DIST_SEED");
}
