//! Rings of Rust ranks and real MLX ranks, which must get the bits that a ring of MLX alone gets.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dist_tests::errors::blame;
use dist_tests::joining::{HostFile, free_ports};
use dist_tests::{Process, rank, rank_path, run};

use crate::peers::{need, peer, peer_path};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/oracles/mlx_ring.py");
const DTYPES: &str = "bool u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64 complex-f32";
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Every type under every operator, and sizes on both sides of each change in the layout.
fn cases(ranks: usize, connections: usize, largest: usize) -> Vec<String> {
    let mut cases = Vec::new();
    for dtype in DTYPES.split(' ') {
        cases.extend(["sum", "max", "min"].map(|call| format!("{call} {dtype} 4099")));
        cases.extend(["gather", "right"].map(|call| format!("{call} {dtype} 3")));
    }
    for count in 0..=ranks + 2 {
        cases.extend(
            ["sum f32", "max complex-f32", "min f16"].map(|call| format!("{call} {count}")),
        );
    }
    for lanes in 2..=2 * connections + 1 {
        let share = lanes * 256 * KIB;
        cases.push(format!("sum f32 {}", ranks * share / 4 - 1));
        cases.push(format!("sum bf16 {}", ranks * share / 2 + lanes % 2));
        cases.extend([share - 1, share + lanes % 2].map(|bytes| format!("gather u8 {bytes}")));
    }
    for bytes in [0, 1, KIB, KIB + 1, connections * KIB + 1, 300_007] {
        cases.extend(["gather", "right", "left"].map(|call| format!("{call} u8 {bytes}")));
    }
    cases.extend(["sum", "left"].map(|call| format!("{call} f32 {}", largest / 4)));
    cases.push(format!("gather u8 {}", largest / ranks));
    cases
}

fn python(mode: &str, folder: &Path) -> Option<Command> {
    let mut python = peer("mlx", "python")?;
    python.args([SCRIPT, mode]).arg(folder);
    Some(python)
}

/// In each of `layouts`, a rank is `M` for MLX or `R` for Rust.
fn check(layouts: &[&str], connections: usize, largest: usize) {
    need!(peer_path("mlx", "python"));
    let (ranks, folder) = (layouts[0].len(), tempfile::tempdir().unwrap());
    let cases = cases(ranks, connections, largest);
    std::fs::write(folder.path().join("cases"), cases.join("\n")).unwrap();
    let run_ring = |mode: &str, layout: &str| {
        let hosts = HostFile::new(ranks, connections);
        let start = |(index, kind): (usize, char)| {
            let mut command = python(mode, folder.path()).unwrap();
            if kind == 'R' {
                command = rank("backend-mlx-cases");
                command.arg(folder.path()).env("DIST_BACKEND", "mlx-ring");
                // MLX may wait 16 s between attempts to dial.
                command.env("DIST_PEER_TIMEOUT", "90");
            }
            Process::spawn(command.envs(hosts.vars(index))).deadline(Duration::from_secs(180))
        };
        let started: Vec<_> = layout.chars().enumerate().map(start).collect();
        // A rank that fails can leave MLX hanging, so the first failure must be seen first.
        let has_failed = |process: &Process| process.status().is_some_and(|end| !end.success());
        let deadline = std::time::Instant::now() + Duration::from_secs(180);
        while started.iter().any(|process| process.status().is_none())
            && !started.iter().any(has_failed)
            && std::time::Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        let failures: String = started.iter().map(Process::stderr).collect();
        assert!(!started.iter().any(has_failed), "{layout}:\n{failures}");
        for process in started {
            process.finish().assert_success().assert_stdout(&format!("matched {} ", cases.len()));
        }
    };
    run_ring("record", &"M".repeat(ranks));
    layouts.iter().for_each(|layout| run_ring("check", layout));
}

#[test]
fn mixed_rings_have_mlxs_bits() {
    check(&["RM"], 1, 64 * MIB);
    check(&["MRM"], 3, MIB);
    check(&["MMRR"], 2, MIB);
}

#[test]
#[ignore = "--full"]
fn in_every_place_and_at_every_size() {
    check(&["RM", "MR", "RR"], 3, 64 * MIB);
    check(&["RMM", "MMR", "RMR", "RRR"], 2, 64 * MIB);
    check(&["RMRM", "MRRR"], 1, 64 * MIB);
    check(&["MRMR", "RRRM"], 3, 64 * MIB);
}

#[test]
#[ignore = "--full"]
fn mlx_launch_starts_a_mixed_ring() {
    const SUM: &str = "import mlx.core as mx; w = mx.distributed.init(strict=True, backend='ring'); \
        print(f'joined as rank {w.rank()} of 3, sum {int(mx.distributed.all_sum(mx.array([w.rank() + 1.0])).item())}')";
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("rank.sh");
    let text = r#"if [ "$MLX_RANK" = 1 ]; then exec "$1" join-sum; else exec "$2" -c "$SUM"; fi"#;
    std::fs::write(&script, text).unwrap();
    let mut launch = need!(peer("mlx", "mlx.launch"));
    launch.args(["--backend", "ring", "-n", "3", "--connections-per-ip", "2", "--starting-port"]);
    launch
        .arg(free_ports(3 * 2).to_string())
        .args(["--env", "DIST_BACKEND=mlx-ring"])
        .env("SUM", SUM);
    launch
        .args(["--", "/bin/sh"])
        .arg(script)
        .arg(rank_path())
        .arg(need!(peer_path("mlx", "python")));
    dist_tests::joining::assert_sums(&run(&mut launch).to_string(), 3, 1);
}

#[test]
#[ignore = "--full"]
fn an_mlx_rank_that_dies_is_named() {
    const DIE: &str =
        "import mlx.core as mx, os; mx.distributed.init(strict=True, backend='ring'); os._exit(9)";
    let hosts = HostFile::new(2, 1);
    let _mlx = Process::spawn(need!(peer("mlx", "python")).args(["-c", DIE]).envs(hosts.vars(1)));
    let ours = run(rank("join-sum").envs(hosts.vars(0)).env("DIST_BACKEND", "mlx-ring"));
    ours.assert_code(1).assert_error(&blame("PeerLeft", 1).with("host", "127.0.0.1"));
}
