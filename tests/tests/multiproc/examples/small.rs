//! The small examples, run as their headers say.

use std::process::Command;

use dist_tests::joining::assert_sums;
use dist_tests::{Process, command, example_path, run, supervised};

fn example(name: &str) -> Command {
    command(example_path(name))
}

fn launched(ranks: &str, name: &str) -> Command {
    let mut launcher = supervised(&format!("-n {ranks}"));
    launcher.arg(example_path(name));
    launcher
}

#[test]
fn the_stencil_equals_its_serial_answer() {
    // Nine ranks have one row each.
    for (ranks, backend) in [("1", "any"), ("2", "tcp"), ("4", "shm"), ("9", "any")] {
        let mut stencil = example("stencil");
        stencil.args(["-n", ranks, "--size=9", "--tolerance=1e-4"]).env("DIST_BACKEND", backend);
        let solved = run(&mut stencil);
        // By symmetry, the centre has a quarter of the one hot edge's temperature.
        solved
            .assert_success()
            .assert_stdout("at 25.00 degrees")
            .assert_stdout("equal to the serial");
    }
    run(example("stencil").args(["-n", "3", "--size=2"])).assert_failure().assert_stderr("too few");
}

#[test]
fn dist_env_alone_shares_out_arguments() {
    let shares = run(launched("2", "my_share").args(["a", "b", "c"]));
    let expected = ["rank 0 of 2 takes a", "rank 0 of 2 takes c", "rank 1 of 2 takes b"];
    assert_eq!(shares.assert_success().sorted_lines(), expected);
    run(example("my_share").arg("a")).assert_success().assert_stdout("rank 0 of 1 takes a");
}

#[test]
fn dist_rdzv_alone_hands_out_an_id() {
    let job = run(&mut launched("3", "share_id"));
    let lines = job.assert_success().assert_stdout("rank 0 has id-").sorted_lines();
    let id = lines[0].strip_prefix("rank 0 has ").unwrap();
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("rank {rank} has {id}")));
}

#[test]
fn dist_comm_alone_finds_pi() {
    let job = run(&mut example("pi"));
    assert_eq!(job.assert_success().stdout.matches("has 3.1415926536\n").count(), 4, "{job}");
}

#[test]
fn dist_spawn_alone_restarts_and_reports() {
    let script = "test $DIST_RANK != 1 || exit 7";
    let job = run(example("retry").args(["sh", "-c", script]));
    job.assert_code(7).assert_stdout("1 restart(s)").assert_stdout("rank 1: exit status: 7");
}

#[test]
fn a_users_own_store_conforms_and_forms_worlds() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("store");
    // The second world finds the keys of the first.
    for size in [3, 2] {
        let start = |rank: usize| {
            Process::spawn(
                example("own_store").arg(&file).args([rank, size].map(|n| n.to_string())),
            )
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        let outputs = ranks.into_iter().map(|rank| rank.finish().assert_success().to_string());
        assert_sums(&outputs.collect::<String>(), size, 1);
    }
    run(example("own_store").arg(&file)).assert_success().assert_stdout("the store conforms");
}

#[test]
fn the_workers_example_counts_primes() {
    let job = run(example("workers").args(["100000", "-n", "3"]));
    job.assert_success().assert_stdout("9592 primes below 100000");
}

#[test]
fn the_server_outlives_a_stalled_worker_and_a_killed_one() {
    for backend in ["shm", "tcp"] {
        let job = run(example("server").arg("--deadline=2000").env("DIST_BACKEND", backend));
        job.assert_success().assert_stdout("worker 2 was lost").assert_stdout("died");
        let count = |text| job.stdout.lines().filter(|line| line.contains(text)).count();
        assert_eq!((count("primes below"), count("no answer")), (7, 1), "{job}");
        // The killed worker is the only one that fails.
        assert!(!job.stderr.contains("exited with code"), "{job}");
        assert!(count("2262 primes below 20000") + count("4203 primes below 40000") > 0, "{job}");
    }
}
