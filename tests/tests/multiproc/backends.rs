//! Choosing a backend, the cache of groups, and groups from a list of hosts.

use std::time::Duration;

use dist_tests::errors::{Failure, blame, kind};
use dist_tests::joining::{HostFile, assert_sums, free_port};
use dist_tests::{Finished, Process, distworld, distworld_run, finish_all, rank, run};
use distworld::{Backend, Config, ErrorKind, Key, init_with};

/// Starts one rank by hand for each of `backends`, under a host file.
fn under_host_file(backends: &[&str], init_timeout: &str) -> Vec<Finished> {
    let hosts = HostFile::new(backends.len(), 1);
    let start = |(index, backend): (usize, &&str)| {
        let mut command = rank("backend-init");
        command.args(["true", backend]).envs(hosts.vars(index));
        Process::spawn(command.env("DIST_INIT_TIMEOUT", init_timeout))
    };
    let ranks: Vec<_> = backends.iter().enumerate().map(start).collect();
    finish_all(ranks)
}

#[test]
fn with_no_launcher_strict_says_what_each_backend_needs() {
    for backend in Backend::ALL.iter().map(|backend| backend.name()) {
        let strict = run(rank("backend-init").args(["true", backend]));
        for need in [backend, "MLX_HOSTFILE", "WORLD_SIZE", "MLX_IBV_DEVICES", "NCCL_PORT"] {
            strict.assert_code(1).assert_error(&kind("Launch").mentioning(need));
        }
        let lenient = run(rank("backend-init").args(["false", backend]));
        lenient.assert_success().assert_stdout("0/1 over none: sum 1");
    }
    // The world of one that is already there is no launcher's.
    let both = run(rank("backend-init").args(["false", "any", "true", "any"]));
    both.assert_code(1)
        .assert_stdout("0/1")
        .assert_error(&kind("Launch").mentioning("no launcher"));
}

#[test]
fn a_half_set_environment_is_an_error_even_when_not_strict() {
    for strict in ["true", "false"] {
        let job = run(rank("backend-init").args([strict, "ring"]).env("MLX_RANK", "0"));
        job.assert_code(1)
            .assert_error(&kind("Environment::Missing").with("variable", "MLX_HOSTFILE"));
    }
}

#[test]
fn a_named_backend_beats_the_variable_and_any_follows_it() {
    for (backend, transport) in [("shm", "over shm"), ("any", "over tcp")] {
        let job = run(distworld_run(2)
            .args(["backend-init", "true", backend])
            .env("DIST_BACKEND", "ring"));
        assert_eq!(job.assert_success().stdout.matches(transport).count(), 2, "{job}");
    }
}

#[test]
fn groups_are_cached_by_backend_until_they_fail_or_close() {
    let job = run(distworld_run(3).arg("backend-cache"));
    let count = |line| job.assert_success().stdout.matches(line).count();
    assert_eq!((count("over tcp: sum 6"), count("over shm: sum 6")), (3, 6), "{job}");
}

#[test]
fn a_world_that_lost_a_rank_forms_again_once_it_is_back_or_names_it() {
    let supervised = run(distworld_run(3).args(["backend-rejoin", "2"]));
    supervised.assert_code(1).assert_error(&blame("Rendezvous::Exited", 2));

    for backend in ["tcp", "mlx-ring"] {
        let hosts = HostFile::new(3, 1);
        let start = |index, args: [&str; 2], scenario| {
            let mut command = rank(scenario);
            Process::spawn(command.args(args).envs(hosts.vars(index)).env("DIST_BACKEND", backend))
        };
        let [first, leaver, last] =
            [0, 1, 2].map(|index| start(index, ["1", ""], "backend-rejoin"));
        leaver.finish().assert_success();
        for job in [first, start(1, ["true", "any"], "backend-init"), last] {
            job.finish().assert_success().assert_stdout(&format!("over {backend}: sum 6"));
        }
    }
}

#[test]
fn threads_that_init_at_once_get_one_group() {
    let job = run(distworld_run(2).arg("backend-threads"));
    assert_eq!(job.assert_success().stdout.matches("sum 3").count(), 2, "{job}");
}

#[test]
fn threads_that_init_at_once_share_one_deadline() {
    let hosts = HostFile::new(2, 1);
    // Eight timeouts in a row would outlast the 22 s below.
    let mut command = rank("backend-threads");
    let job = Process::spawn(command.envs(hosts.vars(0)).env("DIST_INIT_TIMEOUT", "3"));
    let job = job.deadline(Duration::from_secs(22)).finish();
    let missing = blame("Rendezvous::Missing", 1).with("size", 2);
    // Each of the eight threads reports its error, and then the process does.
    assert_eq!(job.assert_code(1).count_errors(&missing), 8 + 1, "{job}");
}

#[test]
fn under_a_host_file_only_mlx_ring_speaks_mlxs_wire() {
    for (backend, transport) in [("any", "shm"), ("ring", "tcp"), ("mlx-ring", "mlx-ring")] {
        for job in under_host_file(&[backend; 3], "45") {
            job.assert_success().assert_stdout(&format!("/3 over {transport}: sum 6"));
        }
    }
}

#[test]
fn ranks_that_ask_for_different_backends_all_say_so() {
    for other in ["shm", "rdma", "nccl"] {
        let backends = ["tcp", other];
        for (rank, job) in under_host_file(&backends, "45").iter().enumerate() {
            let mismatch = blame("Mismatch", 1 - rank)
                .with_part("our_action", format!("backend {}", backends[rank]))
                .with_part("their_action", format!("backend {}", backends[1 - rank]));
            job.assert_code(1).assert_error(&mismatch);
        }
    }
}

#[test]
fn a_ring_that_mixes_the_two_wires_never_gives_a_sum() {
    std::thread::scope(|scope| {
        for backends in
            [&["ring", "mlx-ring"][..], &["mlx-ring", "ring"], &["mlx-ring", "mlx-ring", "any"]]
        {
            scope.spawn(move || {
                for job in under_host_file(backends, "3") {
                    job.assert_code(1).assert_stderr("mlx-ring");
                }
            });
        }
    });
}

#[test]
fn mlx_ring_under_another_launcher_asks_for_a_host_file() {
    let job = run(distworld_run(2).arg("join-sum").env("DIST_BACKEND", "mlx-ring"));
    job.assert_code(1).assert_error(&kind("Unsupported").mentioning("MLX_RANK and MLX_HOSTFILE"));
}

#[test]
fn doctor_agrees_with_is_available() {
    for &backend in &Backend::ALL[1..] {
        let report = run(distworld().arg("doctor").env("DIST_BACKEND", backend.name()));
        match distworld::check_backend(backend) {
            Ok(()) => report.assert_success(),
            Err(error) => {
                let ErrorKind::Unsupported(why) = error.kind() else { panic!("{error}") };
                report.assert_code(1).assert_stdout(why.rsplit("backend: ").next().unwrap())
            }
        };
    }
    assert!(
        [Backend::Any, Backend::Shm, Backend::Tcp, Backend::MlxRing]
            .into_iter()
            .all(distworld::is_available)
    );
}

#[test]
fn doctor_checks_a_ring_with_the_calls_that_it_has() {
    let hosts = HostFile::new(3, 1);
    let start = |index| {
        Process::spawn(
            distworld().arg("doctor").envs(hosts.vars(index)).env("DIST_BACKEND", "mlx-ring"),
        )
    };
    let reports = [0, 1, 2].map(start).map(Process::finish);
    reports.iter().for_each(|report| _ = report.assert_success());
    reports[0].assert_stdout("3 rank(s) summed correctly; transport mlx-ring");
}

#[test]
fn a_list_of_hosts_forms_a_group_whatever_the_variables_say() {
    let hosts = HostFile::new(2, 1).hosts();
    let start = |index| {
        let vars = [("RANK", "7"), ("DIST_BACKEND", "nonsense"), ("DIST_KEY", index)];
        Process::spawn(rank("backend-hosts").arg(index).args(&hosts).envs(vars))
    };
    for job in ["0", "1"].map(start) {
        job.finish().assert_success().assert_stdout("/2 over shm: sum 3");
    }
}

#[test]
fn a_list_of_hosts_takes_a_timeout_and_a_key() {
    let hosts = HostFile::new(2, 1).hosts();
    let join = |rank, key| {
        let config = Config::new().key(Key::new(key)).init_timeout(Duration::from_secs(3));
        init_with(&hosts, rank, config).unwrap_err()
    };
    std::thread::scope(|scope| {
        let stranger = scope.spawn(|| join(1, "wrong"));
        assert_eq!(join(0, "right").culprit(), Some(1));
        Failure::of(&stranger.join().unwrap()).assert(&kind("Rendezvous::KeyMismatch"));
    });
}

#[test]
fn a_faulty_list_of_hosts_is_explained() {
    for (hosts, rank, expected) in [
        (&[][..], 0, kind("InvalidArgument").mentioning("rank 0 among 0")),
        (&["127.0.0.1:1"], 1, kind("InvalidArgument").mentioning("rank 1 among 1")),
        (
            &["127.0.0.1:1", "127.0.0.1"],
            0,
            kind("InvalidArgument").mentioning(r#"rank 1, "127.0.0.1""#).mentioning("HOST:PORT"),
        ),
    ] {
        Failure::of(&init_with(hosts, rank, Config::new()).unwrap_err()).assert(&expected);
    }
    assert_eq!(init_with([" localhost:1 "], 0, Config::new()).unwrap().size(), 1);
}

/// Two ranks with JACCL's variables, and a device that no host has.
fn cabled_to_nothing(backend: &str) -> Vec<Finished> {
    let (matrix, port) = (tempfile::NamedTempFile::new().unwrap(), free_port());
    std::fs::write(&matrix, r#"[[null, "absent0"], ["absent0", null]]"#).unwrap();
    let start = |index: &str| {
        let mut rank = rank("join-sum");
        rank.env("JACCL_RANK", index).env("JACCL_IBV_DEVICES", matrix.path());
        rank.env("JACCL_COORDINATOR", format!("127.0.0.1:{port}")).env("DIST_BACKEND", backend);
        Process::spawn(&mut rank)
    };
    finish_all(["0", "1"].map(start))
}

#[test]
fn asking_for_absent_rdma_by_name_is_an_error_with_the_reason() {
    for rank in cabled_to_nothing("jaccl") {
        rank.assert_code(1)
            .assert_error(&kind("Unsupported").mentioning("rank 0 on ").mentioning("rdma backend"));
        let reasons = ["this host has no RDMA device", "install rdma-core"];
        assert!(reasons.iter().any(|reason| rank.stderr.contains(reason)), "{rank}");
    }
}

#[test]
fn any_backend_does_without_absent_rdma_and_says_so_once() {
    let output: String =
        cabled_to_nothing("any").iter().map(|rank| rank.assert_success().to_string()).collect();
    assert_sums(&output, 2, 1);
    assert_eq!(output.matches("cannot use RDMA").count(), 1, "{output}");
}
