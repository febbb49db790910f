//! A rank that runs another distworld program, which inherits the rank's variables.

use std::process::Command;

use dist_tests::errors::kind;
use dist_tests::joining::{HostFile, assert_sums, bare, free_port, rank_vars};
use dist_tests::{
    Finished, distworld_path, distworld_run, finish_all, rank, rank_path, run, spawn_all,
    supervised,
};

/// Adds a shell's `script` to the arguments, in which `$0` is the rank program and `$1` is `distworld`.
/// Joining outlasts the harness's deadline, so no timeout can end a child.
fn with_script(command: &mut Command, script: &str) {
    command.args(["sh", "-c", script]).arg(rank_path()).arg(distworld_path());
    command.env("DIST_INIT_TIMEOUT", "600");
}

fn supervised_job(scenario: &str, script: &str) -> Finished {
    let mut command = distworld_run(2);
    with_script(command.arg(scenario), script);
    run(&mut command)
}

#[track_caller]
fn assert_refused(job: &Finished) {
    let nested = kind("Launch::Nested").mentioning("DIST_LAUNCHER=none").mentioning("rank 1 ");
    job.assert_success().assert_error(&nested);
}

#[test]
fn the_child_of_a_rank_that_holds_its_world_fails_at_once() {
    // The rank's child, its grandchild, and an orphan, which the script waits for through a pipe.
    for script in [r#"exec "$0" join-sum"#, r#""$0" join-sum; true"#, r#"("$0" join-sum &) | cat"#]
    {
        let job = supervised_job("join-and-run", script);
        assert_refused(&job);
        assert_sums(&job.stdout, 2, 1);
    }
}

#[test]
fn that_holds_under_other_launchers_variables() {
    let (port, folder, hosts) = (free_port(), tempfile::tempdir().unwrap(), HostFile::new(2, 1));
    for launcher in ["torchrun", "folder", "openmpi", "any", "mlx-ring"] {
        let mut ranks = [0, 1].map(|index| {
            let mut command = rank("join-and-run");
            with_script(&mut command, r#"exec "$0" join-sum"#);
            match launcher {
                "torchrun" => return bare(command, index, 2, port),
                "folder" => command.envs(rank_vars(index, 2, folder.path().display())),
                "openmpi" => command
                    .envs([
                        ("OMPI_COMM_WORLD_RANK", &*index.to_string()),
                        ("OMPI_COMM_WORLD_SIZE", "2"),
                    ])
                    .env("DIST_RENDEZVOUS", folder.path()),
                backend => command.envs(hosts.vars(index)).env("DIST_BACKEND", backend),
            };
            command
        });
        let ranks = finish_all(spawn_all(&mut ranks));
        ranks[0].assert_success();
        assert_refused(&ranks[1]);
    }
}

#[test]
fn a_supervisor_that_a_rank_starts_is_refused_too() {
    let job = supervised_job("join-and-run", r#"exec "$1" run -n 2 "$0" join-sum"#);
    job.assert_success().assert_stdout("exit status: 1").assert_stderr("DIST_LAUNCHER=none");
}

#[test]
fn a_child_that_follows_the_advice_runs() {
    let script = r#"export DIST_LAUNCHER=none; "$0" join-sum && "$1" run -n 3 "$0" join-sum"#;
    let job = supervised_job("join-and-run", script);
    job.assert_success().assert_stdout("rank 0 of 1, sum 1").assert_stdout("rank 2 of 3, sum 6");
}

#[test]
fn a_child_with_a_job_of_its_own_joins_that() {
    let script = format!(
        r#"export DIST_RENDEZVOUS=127.0.0.1:{}; DIST_RANK=0 "$0" join-sum & "$0" join-sum; wait"#,
        free_port()
    );
    assert_sums(&supervised_job("join-and-run", &script).assert_success().stdout, 2, 2);
}

#[test]
fn programs_that_hold_the_rank_in_turn_all_join() {
    let script = r#""$0" join-sum && "$0" join-sum"#;
    let mut job = supervised("-n 2");
    with_script(&mut job, script);
    assert_sums(&run(&mut job).assert_success().stdout, 2, 2);
    assert_sums(&supervised_job("join-then-run", script).assert_success().stdout, 2, 3);
}
