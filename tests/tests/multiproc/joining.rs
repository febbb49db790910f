//! Joining with no launcher to help: ranks that are started by hand.

use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use dist_tests::errors::{blame, kind};
use dist_tests::joining::{assert_sums, bare, free_port, rank_vars};
use dist_tests::{Process, distworld, rank, rank_path, run, supervised, wait_all};

fn outputs(ranks: impl IntoIterator<Item = Process>) -> String {
    ranks.into_iter().map(|rank| rank.finish().assert_success().stdout.clone()).collect()
}

#[test]
fn bare_variables_join_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let port = free_port();
        let ranks = order.map(|index| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            Process::spawn(&mut bare(rank("join-twice"), index, 3, port))
        });
        assert_sums(&outputs(ranks), 3, 2);
    }
}

#[test]
fn a_killed_job_starts_again_in_the_same_file_store() {
    let folder = tempfile::tempdir().unwrap();
    let start = |scenario, index: usize| {
        let vars = rank_vars(index, 3, folder.path().display());
        Process::spawn(rank(scenario).envs(vars).env("DIST_JOB_ID", "same"))
    };
    let killed = [0, 1, 2].map(|index| start("join-and-hold", index));
    wait_all(&killed, "holding");
    drop(killed);
    assert!(folder.path().join("distworld-same").is_dir());

    assert_sums(&outputs([2, 1, 0].map(|index| start("join-sum", index))), 3, 1);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_job_id_that_could_name_another_folder_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store");
    std::fs::create_dir(&store).unwrap();
    for id in [".", "..", "", "a/b", "../store"] {
        let mut rank = rank("join-sum");
        rank.envs(rank_vars(0, 2, store.display()));
        let invalid = kind("Environment::Invalid").with("variable", "DIST_JOB_ID");
        run(rank.env("DIST_JOB_ID", id)).assert_failure().assert_error(&invalid);
        assert_eq!(store.read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_subgroup_works_on_after_the_stores_host_has_exited() {
    for backend in ["shm", "tcp"] {
        let port = free_port();
        let start = |index| {
            let mut rank = bare(rank("join-outlive-first"), index, 5, port);
            Process::spawn(rank.env("DIST_BACKEND", backend).stdin(Stdio::piped()))
        };
        let [first, mut rest @ ..] = [0, 1, 2, 3, 4].map(start);
        first.finish().assert_success();
        rest.iter_mut().for_each(|rank| drop(rank.stdin()));
        assert_sums(&outputs(rest), 4, 1);
    }
}

#[test]
fn tasks_that_are_each_shown_one_gpu_take_device_0() {
    let port = free_port();
    let start = |index: usize| {
        let mut rank = bare(rank("join-device"), index, 8, port);
        let local = ["LOCAL_RANK", "CUDA_VISIBLE_DEVICES"].map(|name| (name, index.to_string()));
        Process::spawn(rank.envs(local))
    };
    let expected = (0..8).map(|index| format!("local rank {index} has device Some(0)\n"));
    assert_eq!(outputs(std::array::from_fn::<_, 8, _>(start)), expected.collect::<String>());
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let port = free_port();
    let start = |index| {
        Process::spawn(bare(rank("join-sum"), index, 3, port).env("DIST_INIT_TIMEOUT", "3"))
    };
    let missing = blame("Rendezvous::Missing", 1).with("missing", [1]).with("size", 3);
    for rank in [2, 0].map(start) {
        rank.finish().assert_failure().assert_error(&missing);
    }
}

#[test]
fn a_busy_port_is_named_and_nobody_hangs() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    let busy = kind("Rendezvous::PortBusy").mentioning(format!(":{port}"));
    for (index, expected) in [(0, busy), (1, blame("Rendezvous::NoStore", 0))] {
        let job = run(bare(rank("join-sum"), index, 2, port).env("DIST_INIT_TIMEOUT", "1"));
        job.assert_failure().assert_error(&expected);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_that_meets_on_loopback_listens_only_there() {
    use dist_tests::sockets::tcp_listeners;
    let port = free_port();
    let start = |index| {
        Process::spawn(bare(rank("join-and-idle"), index, 2, port).env("DIST_BACKEND", "tcp"))
    };
    let first = start(0);
    let mut bound = tcp_listeners(&first);
    for rank in &[start(1), first] {
        rank.wait_for_line("ready");
        bound.extend(tcp_listeners(rank));
    }
    assert!(bound.iter().all(|address| address.ip() == std::net::Ipv4Addr::LOCALHOST), "{bound:?}");
}

#[test]
fn half_a_contract_is_never_a_world_of_one() {
    let missing = kind("Environment::Missing").with("variable", "WORLD_SIZE");
    for index in ["0", "1"] {
        let job = run(rank("join-sum").env("RANK", index));
        assert_eq!(job.assert_code(1).assert_error(&missing).stdout, "");
        let report = run(distworld().args(["env", "--json"]).env("RANK", index));
        assert_eq!(report.assert_code(1).assert_stderr(&job.errors()[0].text).stdout, "");
    }
}

#[test]
fn a_batch_script_waits_for_nobody() {
    let batch = [("SLURM_JOB_ID", "5"), ("SLURM_PROCID", "0"), ("SLURM_NTASKS", "3")];
    assert_sums(&run(rank("join-sum").envs(batch)).assert_success().stdout, 1, 1);
}

#[test]
fn a_pmi_descriptor_that_is_no_socket_is_not_written_to() {
    for fd in ["1", "987"] {
        let job =
            run(rank("join-sum").envs([("PMI_RANK", "0"), ("PMI_SIZE", "2"), ("PMI_FD", fd)]));
        let refusal =
            kind("Rendezvous::Protocol").mentioning(format!("PMI_FD={fd} is no open socket"));
        assert_eq!(job.assert_failure().assert_error(&refusal).stdout, "");
    }
}

#[test]
fn nested_launchers_are_reported_to_the_user() {
    let hydra = [("PMI_RANK", "1"), ("PMI_SIZE", "3"), ("MPI_LOCALRANKID", "1")];
    let open_mpi = [("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "4")];
    for (name, vars) in [("hydra", &hydra[..]), ("openmpi", &open_mpi)] {
        let mut env = distworld();
        env.arg("env");
        for command in [rank("join-sum"), env] {
            let job = run(bare(command, 0, 1, 1).envs(vars.iter().copied()));
            job.assert_success().assert_stderr("warning: launchers are nested");
            job.assert_stderr(&format!("DIST_LAUNCHER={name}"));
        }
    }
}

#[test]
fn a_host_file_of_plain_lines_is_explained() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "127.0.0.1:5000\n127.0.0.1:5001\n").unwrap();
    let job = run(rank("join-sum").env("MLX_RANK", "0").env("MLX_HOSTFILE", file.path()));
    let invalid = kind("Environment::Invalid").with("variable", "MLX_HOSTFILE");
    job.assert_code(1).assert_error(&invalid.mentioning("not JSON").mentioning("such as [["));
}

/// A shell that runs `line` with 64 open files at most. Its `$0` is the rank program.
fn with_few_descriptors(line: &str) -> std::process::Command {
    let mut shell = dist_tests::command("sh");
    shell.args(["-c", &format!("ulimit -n 64; {line}")]).arg(dist_tests::rank_path());
    shell
}

/// Waits for the store at `port`, and holds 100 connections to it.
fn silent_clients(port: u16) -> Vec<TcpStream> {
    let connect = || TcpStream::connect(("127.0.0.1", port));
    dist_tests::eventually("the store listens", || connect().is_ok());
    (0..100).map(|_| connect().unwrap()).collect()
}

#[test]
fn silent_clients_take_no_descriptor_that_the_serving_rank_needs() {
    let port = free_port();
    let start = |index| {
        Process::spawn(&mut bare(with_few_descriptors(r#"exec "$0" join-sum"#), index, 3, port))
    };
    let first = start(0);
    let _silent = silent_clients(port);
    assert_sums(&outputs([first, start(1), start(2)]), 3, 1);
}

#[test]
fn silent_clients_take_no_descriptor_that_the_supervisor_needs() {
    let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
    // The ranks join once the clients are in place. The logs are opened for each write.
    let line = format!(
        r#"exec "$1" run -n 3 --store 127.0.0.1:{port} --log-dir . sh -c \
           'until [ -e go ]; do sleep 0.01; done; exec "$0" join-sum' "$0""#
    );
    let mut job = with_few_descriptors(&line);
    let job = Process::spawn(job.arg(dist_tests::distworld_path()).current_dir(&folder));
    let _silent = silent_clients(port);
    std::fs::write(folder.path().join("go"), "").unwrap();
    assert_sums(&outputs([job]), 3, 1);
}

#[test]
fn ranks_that_wait_long_say_for_whom() {
    let start = |index, port| Process::spawn(&mut bare(rank("join-sum"), index, 3, port));
    let (port, other_port) = (free_port(), free_port());
    let (early, stray) = ([start(0, port), start(2, port)], start(1, other_port));
    early[0].wait_for_line("still waiting after 20 s for rank 1 of 3");
    stray.wait_for_line("still waiting after 20 s for rank 0 of 3");
    start(1, port).finish().assert_success().assert_stdout("sum 6");
}

#[test]
fn ranks_raise_a_soft_limit_that_leaves_too_few_descriptors_for_their_links() {
    let with_limit = |which| {
        let mut job = supervised("-n 12");
        job.args(["sh", "-c", r#"ulimit $0 16 && exec "$1" join-outlive-first"#, which])
            .arg(rank_path());
        run(job.env("DIST_BACKEND", "tcp").env("DIST_PEER_TIMEOUT", "10"))
    };
    assert_sums(&with_limit("-Sn").assert_success().stdout, 11, 1);
    with_limit("-n").assert_failure().assert_stderr("ulimit -n");
}
