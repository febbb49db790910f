//! The RDMA backend on real verbs. These run one at a time, in the guest of `cargo xtask soft-roce`.
//!
//! Its devices rxe0 and rxe1 each reach themselves and not each other. The kernel's counters show
//! which way the data went.

use std::process::Command;
use std::time::Duration;

use dist_comm::{Communicator, Op, Options, Transport};
use dist_env::Backend;
use dist_rdzv::{MemoryStore, StoreExchange};
use dist_tests::errors::{Expected, blame, kind};
use dist_tests::joining::{free_port, rank_vars};
use dist_tests::{
    Finished, Process, Signal, command, eventually, finish_all, rank, rank_path, run, skip,
    wait_all,
};
use tempfile::NamedTempFile;

use crate::peers::{need, peer};

/// The emulator is slow.
const DEADLINE: Duration = Duration::from_secs(150);
/// Empty, inline, a few messages, and more than all the buffers of a link.
const LENGTHS: [&str; 4] = ["0", "9", "5003", "150001"];
/// Many packets at each turn of the loop.
const LOOP_LENGTH: &str = "25000";
/// Every packet of a large transfer is full, at this many bytes.
const MTU: u64 = 4096;

fn guest() -> Option<()> {
    std::env::var_os("SOFT_ROCE_GUEST").map(drop).or_else(|| {
        skip("this is not the guest that `cargo xtask interop` boots");
        None
    })
}

fn counter(path: &str) -> u64 {
    std::fs::read_to_string(format!("/sys/class/{path}")).unwrap().trim().parse().unwrap()
}

/// How much has been sent so far.
#[derive(Debug)]
struct Traffic {
    packets: [u64; 2],
    tcp_bytes: u64,
}

impl Traffic {
    fn now() -> Self {
        let of = |name| {
            [0, 1].map(|n| counter(&format!("infiniband/rxe{n}/ports/1/hw_counters/{name}")))
        };
        assert_eq!(of("send_rnr_err"), [0, 0], "a message was sent with no buffer waiting for it");
        Self { packets: of("sent_pkts"), tcp_bytes: counter("net/lo/statistics/tx_bytes") }
    }

    fn during(work: impl FnOnce()) -> Self {
        let before = Self::now();
        work();
        let after = Self::now();
        let packets = [0, 1].map(|device| after.packets[device] - before.packets[device]);
        Self { packets, tcp_bytes: after.tcp_bytes - before.tcp_bytes }
    }

    /// Setting up, heartbeats and tokens take far less than one large buffer.
    #[track_caller]
    fn assert_bulk_on(&self, devices: [bool; 2]) {
        let has_bulk = self.packets.map(|packets| packets * MTU > 1 << 20);
        assert!(has_bulk == devices && self.tcp_bytes < 300 << 10, "{self:?}");
    }
}

/// Ranks that ask for RDMA, and are told of no device.
fn switched(size: usize, scenario: &str, args: &[&str]) -> Vec<Command> {
    let meeting = format!("tcp://127.0.0.1:{}", free_port());
    let one = |index: usize| {
        let mut rank = rank(scenario);
        rank.args(args).env("DIST_BACKEND", "rdma").envs(rank_vars(index, size, &meeting));
        rank
    };
    (0..size).map(one).collect()
}

/// Ranks with JACCL's variables, and the file that they name.
fn cabled(
    matrix: serde_json::Value,
    scenario: &str,
    args: &[&str],
) -> (Vec<Command>, NamedTempFile) {
    let (file, coordinator) = (NamedTempFile::new().unwrap(), format!("127.0.0.1:{}", free_port()));
    std::fs::write(&file, matrix.to_string()).unwrap();
    let one = |index: usize| {
        let mut rank = rank(scenario);
        rank.args(args).env("MLX_RANK", index.to_string()).env("MLX_IBV_DEVICES", file.path());
        rank.env("MLX_JACCL_COORDINATOR", &coordinator);
        rank
    };
    ((0..matrix.as_array().unwrap().len()).map(one).collect(), file)
}

/// Four ranks. One pair has two cables.
fn ring() -> serde_json::Value {
    serde_json::json!([
        [null, ["rxe0", "rxe1"], null, "rxe0"],
        [["rxe0", "rxe1"], null, "rxe0", null],
        [null, "rxe0", null, "rxe0"],
        ["rxe0", null, "rxe0", null],
    ])
}

fn start(ranks: &mut [Command]) -> Vec<Process> {
    ranks.iter_mut().map(|rank| Process::spawn(rank).deadline(DEADLINE)).collect()
}

fn assert_right(mut ranks: Vec<Command>) -> Vec<Finished> {
    let finished = finish_all(start(&mut ranks));
    let report: String = finished.iter().map(Finished::to_string).collect();
    let is_right =
        |rank: &Finished| rank.status.success() && rank.stdout.contains("right over rdma");
    assert!(finished.iter().all(is_right), "{report}");
    finished
}

fn assert_all_fail(ranks: Vec<Process>, expected: &Expected) {
    for rank in finish_all(ranks) {
        rank.assert_code(1).assert_error(expected);
    }
}

fn start_reducing(ranks: &mut [Command]) -> Vec<Process> {
    let ranks = start(ranks);
    wait_all(&ranks, "ready over rdma");
    ranks
}

#[test]
fn every_collective_is_right_on_a_switched_fabric() {
    need!(guest());
    assert!(dist_comm::is_available(Backend::Rdma));
    for size in [2, 3] {
        let ranks = switched(size, "rdma-everything", &LENGTHS);
        // The devices are equally good, so the link between ranks 1 and 2 takes the second.
        Traffic::during(|| drop(assert_right(ranks))).assert_bulk_on([true, size == 3]);
    }
}

#[test]
fn a_ring_keeps_large_transfers_on_its_cables() {
    need!(guest());
    let (ranks, _file) = cabled(ring(), "rdma-neighbourly", &[LENGTHS[3]]);
    Traffic::during(|| drop(assert_right(ranks))).assert_bulk_on([true, true]);
}

#[test]
fn ranks_with_no_cable_between_them_use_tcp() {
    need!(guest());
    let (ranks, _file) = cabled(ring(), "rdma-everything", &["9", "60001"]);
    let traffic = Traffic::during(|| drop(assert_right(ranks)));
    assert!(traffic.tcp_bytes > 300 << 10, "{traffic:?}");
}

#[test]
fn hosts_share_memory_inside_and_use_the_named_device_between() {
    need!(guest());
    let store = MemoryStore::new();
    let one = |rank: usize| {
        let options = Options::default().backend(Backend::Rdma).override_host_id(rank / 2);
        let options = options.rdma_devices(["rxe1:1:1".parse().unwrap()]).op_timeout(DEADLINE);
        let mut exchange = StoreExchange::new(store.clone(), rank, 4);
        let world = Communicator::join(&mut exchange, options).unwrap();
        let transports = (world.transport(), world.split_by_host().unwrap().transport());
        assert_eq!(transports, (Transport::Rdma, Transport::Shm));
        let mut bits = vec![1u8 << rank; 1 << 20];
        world.all_reduce(&mut bits, Op::Sum).unwrap();
        assert!(bits == vec![15; 1 << 20]);
    };
    let all =
        || std::thread::scope(|scope| (0..4).for_each(|rank| _ = scope.spawn(move || one(rank))));
    Traffic::during(all).assert_bulk_on([false, true]);

    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let opened = || descriptors().flat_map(|entry| std::fs::read_link(entry.path()));
    eventually("the closed world has given its devices back", || {
        opened().all(|file| !file.to_string_lossy().contains("infiniband"))
    });
}

#[test]
fn a_slow_reader_gets_all_that_was_sent_before_an_exit() {
    need!(guest());
    let ranks = switched(2, "rdma-last-words", &[]);
    Traffic::during(|| {
        assert_right(ranks)[1].assert_error(&blame("PeerLeft", 0));
    });
}

#[test]
fn a_killed_rank_is_named_by_all() {
    need!(guest());
    let mut ranks = start_reducing(&mut switched(4, "backend-loop", &[LOOP_LENGTH]));
    ranks.remove(2).signal(Signal::KILL);
    assert_all_fail(ranks, &blame("PeerDied", 2));
}

#[test]
fn a_device_that_fails_under_way_fails_the_call() {
    need!(guest());
    let mut ranks = switched(2, "backend-loop", &[LOOP_LENGTH]);
    ranks.iter_mut().for_each(|rank| _ = rank.env("DIST_RDMA_DEVICES", "rxe1"));
    let ranks = start_reducing(&mut ranks);
    let address =
        |verb| run(command("ip").args(["address", verb, "198.51.100.1/24", "dev", "cable1"]));
    address("delete").assert_success();
    let finished = finish_all(ranks);
    address("add").assert_success();
    finished.iter().for_each(|rank| _ = rank.assert_code(1).assert_stderr("RDMA to it failed"));
}

#[test]
fn a_matrix_that_does_not_match_the_cables_is_an_error() {
    need!(guest());
    let matrix = serde_json::json!([[null, "rxe0"], ["rxe1", null]]);
    let (mut ranks, _file) = cabled(matrix, "rdma-everything", &[]);
    ranks.iter_mut().for_each(|rank| _ = rank.env("DIST_PEER_TIMEOUT", "5"));
    assert_all_fail(start(&mut ranks), &kind("PeerUnreachable").mentioning("RDMA to it failed"));
}

#[test]
fn all_ranks_hear_what_one_of_them_lacks() {
    need!(guest());
    for (name, value, message) in [
        ("DIST_RDMA_DEVICES", "mlx5_0", "no RDMA device \"mlx5_0\", only rxe0, rxe1"),
        ("DIST_RDMA_DEVICES", "rxe0:1:9", "port 1 of rxe0 has no GID with index 9"),
        ("DIST_RDMA_PARTITION_KEY", "0x8001", "its keys are [0xffff]"),
    ] {
        let mut ranks = switched(2, "rdma-everything", &[]);
        ranks[1].env(name, value);
        let expected = kind("Unsupported").mentioning("rank 1 on ").mentioning(message);
        assert_all_fail(start(&mut ranks), &expected);
    }
}

#[test]
fn links_work_with_a_traffic_class_a_service_level_and_a_partition_key() {
    need!(guest());
    let mut ranks = switched(2, "rdma-everything", &["9"]);
    let marks = [("TRAFFIC_CLASS", "104"), ("SERVICE_LEVEL", "3"), ("PARTITION_KEY", "0x7fff")];
    for rank in &mut ranks {
        rank.envs(marks.map(|(name, value)| (format!("DIST_RDMA_{name}"), value)));
    }
    assert_right(ranks);
}

/// Three ranks, of which rank 1 has a limit on locked memory. Root is exempt unless it `gives_up` that.
fn with_memory_limit(limit: usize, gives_up: bool) -> Vec<Command> {
    let mut ranks = switched(3, "rdma-everything", &["9"]);
    let mut limited = command("prlimit");
    limited.arg(format!("--memlock={limit}"));
    if gives_up {
        limited.args(["setpriv", "--bounding-set=-ipc_lock"]);
    }
    limited.arg(rank_path()).args(ranks[1].get_args());
    limited.envs(ranks[1].get_envs().filter_map(|(name, value)| Some((name, value?))));
    ranks[1] = limited;
    ranks
}

#[test]
fn too_little_lockable_memory_for_all_links_fails_the_join() {
    need!(guest());
    // Too little for any link, and enough for the first of two.
    for limit in [64, 1536] {
        let advice = format!("takes 2176 KiB, and the limit is {limit} KiB; raise `ulimit -l`");
        let expected = kind("Unsupported").mentioning("rank 1 on ").mentioning(advice);
        assert_all_fail(start(&mut with_memory_limit(limit << 10, true)), &expected);
    }
    assert_right(with_memory_limit(2176 << 10, true));
    assert_right(with_memory_limit(64 << 10, false));
}

#[test]
#[ignore = "--full"]
fn a_stopped_rank_is_named_by_all() {
    need!(guest());
    let mut ranks = switched(3, "backend-loop", &[LOOP_LENGTH]);
    ranks.iter_mut().for_each(|rank| _ = rank.env("DIST_PEER_TIMEOUT", "5"));
    let mut ranks = start_reducing(&mut ranks);
    let stopped = ranks.remove(1);
    stopped.signal(Signal::STOP);
    assert_all_fail(ranks, &blame("PeerSilent", 1));
}

#[test]
#[ignore = "--full"]
fn the_survivors_of_a_broken_ring_shrink_and_go_on() {
    need!(guest());
    let (mut ranks, _file) = cabled(ring(), "survive", &["3"]);
    let mut ranks = start(&mut ranks);
    wait_all(&ranks, "is ready");
    ranks.remove(0).signal(Signal::KILL);
    finish_all(ranks)
        .iter()
        .for_each(|rank| _ = rank.assert_success().assert_stdout("of [1, 2, 3]"));
}

#[test]
#[ignore = "--full"]
fn parents_reach_the_children_that_they_spawn() {
    need!(guest());
    for parent in finish_all(start(&mut switched(2, "spawn", &["1"]))) {
        parent.assert_success().assert_stdout("parent of 1 over rdma");
    }
}

#[test]
#[ignore = "--full"]
fn random_programs_of_overlapping_calls_are_right() {
    need!(guest());
    let (on_a_ring, _file) = cabled(ring(), "calls-program", &["2"]);
    for mut ranks in [switched(3, "calls-program", &["1"]), on_a_ring] {
        for rank in finish_all(start(&mut ranks)) {
            rank.assert_success().assert_stdout("checked on rdma");
        }
    }
}

#[test]
#[ignore = "--full"]
fn every_collective_is_right_under_mpiexec() {
    need!(guest());
    let mut mpiexec = need!(peer("mpich5", "mpiexec"));
    mpiexec.args(["-host", "127.0.0.1", "-n", "4"]).arg(rank_path());
    mpiexec.arg("rdma-everything").args(LENGTHS).env("DIST_BACKEND", "rdma");
    let job = Process::spawn(&mut mpiexec).deadline(DEADLINE).finish();
    assert_eq!(job.assert_success().stdout.matches("of 4 is right over rdma").count(), 4, "{job}");
}

#[test]
#[ignore = "--full"]
fn mlx_launch_starts_a_jaccl_ring() {
    need!(guest());
    let host = |row| serde_json::json!({"ssh": "127.0.0.1", "ips": ["127.0.0.1"], "rdma": row});
    let hosts: serde_json::Value = ring().as_array().unwrap().iter().map(host).collect();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, hosts.to_string()).unwrap();
    let mut launch = need!(peer("mlx", "mlx.launch"));
    launch.args(["--backend", "jaccl-ring", "--hostfile"]).arg(file.path()).arg("--");
    launch.arg(rank_path()).args(["rdma-neighbourly", "20001"]);
    let job = Process::spawn(&mut launch).deadline(DEADLINE).finish();
    assert_eq!(job.to_string().matches("of 4 is right over rdma").count(), 4, "{job}");
}
