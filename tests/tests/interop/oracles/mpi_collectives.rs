//! The same integers through every collective of Open MPI's, by mpi4py, and of ours.

use std::path::Path;

use dist_tests::layout::Layout;
use dist_tests::run;
use serde_json::{Value, json};

use crate::peers::{need, peer, peer_path};

const OPS: [&str; 7] = ["sum", "product", "min", "max", "and", "or", "xor"];
const REDUCTIONS: [&str; 6] =
    ["all_reduce", "reduce", "scan", "exclusive_scan", "reduce_scatter", "reduce_scatter_v"];
#[rustfmt::skip]
const OTHERS: [&str; 14] = [
    "barrier", "broadcast", "first_odd", "any", "all", "split", "all_gather", "all_gather_v",
    "gather", "gather_v", "scatter", "scatter_v", "all_to_all", "all_to_all_v",
];

/// `counts[from][to]` is the length of a part, and a rank's input is all the parts that it sends.
fn case(call: &str, op: Option<&str>, size: usize, len: usize, number: usize) -> Value {
    let root = number % size;
    let count = |from: usize, to: usize| match call {
        "reduce_scatter_v" => (to + number) % 3 * len,
        _ if call.ends_with("_v") => (2 * from + to + number) % 4 * len,
        _ => len,
    };
    let counts: Vec<Vec<_>> =
        (0..size).map(|from| (0..size).map(|to| count(from, to)).collect()).collect();
    let mut state = number as u64;
    // Small enough that no product overflows, which MPI leaves undefined.
    let mut value = || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as i64 % 201 - 100
    };
    let inputs: Vec<Vec<_>> =
        counts.iter().map(|row| (0..row.iter().sum()).map(|_| value()).collect()).collect();
    json!({ "call": call, "op": op, "root": root, "counts": counts, "inputs": inputs })
}

fn outputs(folder: &Path, who: &str, rank: usize) -> Vec<Vec<i64>> {
    let path = folder.join(format!("{who}-{rank}.json"));
    let outputs = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    std::fs::remove_file(path).unwrap();
    outputs
}

fn compare(size: usize, lens: &[usize]) {
    let reductions = REDUCTIONS.into_iter().flat_map(|call| OPS.map(|op| (call, Some(op))));
    let calls = reductions.chain(OTHERS.map(|call| (call, None)));
    let calls = calls.flat_map(|(call, op)| lens.iter().map(move |&len| (call, op, len)));
    let calls: Vec<_> = calls.collect();
    let cases = calls.iter().zip(0..).map(|(&(call, op, len), n)| case(call, op, size, len, n));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("cases.json"), Value::from_iter(cases).to_string()).unwrap();

    let mut mpirun = need!(peer("ompi5", "mpirun"));
    mpirun.args(["--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm", "-n"]);
    mpirun.arg(size.to_string()).arg(need!(peer_path("ompi5", "python")));
    run(mpirun.args(["-c", include_str!("mpi_collectives.py")]).arg(folder.path()))
        .assert_success();
    let theirs: Vec<_> = (0..size).map(|rank| outputs(folder.path(), "mpi", rank)).collect();

    for layout in Layout::FOR_CALLS {
        layout.check(size, &["calls-replay", folder.path().to_str().unwrap()]);
        for (rank, theirs) in theirs.iter().enumerate() {
            let ours = outputs(folder.path(), "ours", rank);
            assert_eq!([ours.len(), theirs.len()], [calls.len(); 2]);
            for ((ours, theirs), call) in ours.iter().zip(theirs).zip(&calls) {
                assert!(ours == theirs, "{call:?} on {layout:?}, rank {rank}: {ours:?} {theirs:?}");
            }
        }
    }
}

#[test]
fn every_collective_agrees_with_open_mpi() {
    compare(5, &[1, 2, 37]);
}

#[test]
#[ignore = "--full"]
fn long_buffers_agree_with_open_mpi() {
    compare(4, &[1031]);
}
