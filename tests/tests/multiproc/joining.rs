//! Joining with no launcher to help: ranks that are started by hand, and `distworld env`.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use dist_tests::joining::{assert_sums, free_port};
use dist_tests::{Process, distworld, rank, run};
use serde_json::{Value, json};

fn bare(mut command: Command, rank: usize, size: usize, port: u16) -> Command {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "localhost").env("MASTER_PORT", port.to_string());
    command
}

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
        let mut rank = rank(scenario);
        rank.env("DIST_RANK", index.to_string())
            .envs([("DIST_WORLD", "3"), ("DIST_JOB_ID", "same")]);
        Process::spawn(rank.env("DIST_RENDEZVOUS", folder.path()))
    };
    let killed = [0, 1, 2].map(|index| start("join-and-hold", index));
    killed.iter().for_each(|rank| drop(rank.wait_for_line("holding")));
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
        rank.envs([("DIST_RANK", "0"), ("DIST_WORLD", "2"), ("DIST_JOB_ID", id)]);
        run(rank.env("DIST_RENDEZVOUS", &store)).assert_failure().assert_stderr("DIST_JOB_ID");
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
    for rank in [2, 0].map(start) {
        rank.finish().assert_failure().assert_stderr("rank 1 of 3 never joined");
    }
}

#[test]
fn a_busy_port_is_named_and_nobody_hangs() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    for (index, message) in
        [(0, format!(":{port} is in use")), (1, "no store of this job answered".into())]
    {
        let job = run(bare(rank("join-sum"), index, 2, port).env("DIST_INIT_TIMEOUT", "1"));
        job.assert_failure().assert_stderr(&message);
    }
}

/// The addresses, in the kernel's hex, on which a process listens for TCP.
#[cfg(target_os = "linux")]
fn listeners(process: &Process) -> Vec<String> {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap();
    let links: Vec<_> =
        descriptors.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == "0A" && links.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].split(':').next().unwrap().to_owned())
        .collect()
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_that_meets_on_loopback_listens_only_there() {
    let port = free_port();
    let start = |index| {
        Process::spawn(bare(rank("join-and-idle"), index, 2, port).env("DIST_BACKEND", "tcp"))
    };
    let first = start(0);
    let mut bound = Vec::new();
    dist_tests::eventually("the store listens", || {
        bound = listeners(&first);
        !bound.is_empty()
    });
    for rank in &[start(1), first] {
        rank.wait_for_line("ready");
        bound.extend(listeners(rank));
    }
    let loopback = format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]));
    assert!(bound.iter().all(|address| *address == loopback), "{bound:?}");
}

#[test]
fn half_a_contract_is_never_a_world_of_one() {
    let mut env = distworld();
    env.args(["env", "--json"]);
    for mut command in [rank("join-sum"), env] {
        let job = run(command.env("RANK", "1"));
        assert_eq!(job.assert_failure().assert_stderr("WORLD_SIZE is not set").stdout, "");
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
        assert_eq!(job.assert_failure().assert_stderr("is no open socket").stdout, "");
    }
}

#[test]
fn nested_launchers_are_reported_to_the_user() {
    let mut env = distworld();
    env.arg("env");
    for command in [rank("join-sum"), env] {
        let hydra = [("PMI_RANK", "1"), ("PMI_SIZE", "3"), ("MPI_LOCALRANKID", "1")];
        run(bare(command, 0, 1, 1).envs(hydra))
            .assert_success()
            .assert_stderr("DIST_LAUNCHER=hydra");
    }
}

#[test]
fn env_reports_the_contract_and_hides_the_key() {
    let report = |command: &mut Command| {
        let job = run(command.args(["env", "--json"]).env("DIST_KEY", "hunter2"));
        let report: Value = serde_json::from_str(&job.assert_success().stdout).unwrap();
        json!(
            ["launcher", "rank", "world", "local_rank", "local_world"]
                .map(|key| report.get(key).unwrap())
        )
    };
    assert_eq!(report(&mut distworld()), json!([null, null, null, null, null]));
    assert_eq!(report(&mut bare(distworld(), 1, 3, 1)), json!(["torchrun", 1, 3, null, null]));
    let on_a_port = [("PMI_ID", "2"), ("PMI_PORT", "host:1"), ("MPI_LOCALRANKID", "0")];
    assert_eq!(report(distworld().envs(on_a_port)), json!(["hydra", 2, null, 0, null]));

    let job = run(bare(distworld(), 1, 3, 1)
        .arg("env")
        .envs([("DIST_KEY", "hunter2"), ("DIST_BAKEND", "tcp")]));
    job.assert_success()
        .assert_stdout(r#"torchrun: believed, from RANK="1""#)
        .assert_stderr("DIST_BAKEND");
    assert!(!job.to_string().contains("hunter2"), "{job}");
}
