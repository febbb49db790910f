//! Joining under torchrun, in each of its modes.

use std::process::Command;

use dist_tests::joining::{assert_sums, free_port};
use dist_tests::{Process, rank_path};

use super::{assert_conforms, assert_gives_up, assert_joins, assert_scenario_sums};
use crate::peers::{need, peer};

pub fn torchrun(ranks: usize, options: &[&str]) -> Option<Command> {
    let mut torchrun = peer("torch-2.14", "torchrun")?;
    torchrun.args([
        "--no-python",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
        &ranks.to_string(),
    ]);
    torchrun.args(options);
    Some(torchrun)
}

/// Runs two agents, with 2 ranks and 1, and checks that they make one world.
fn on_two_nodes(options: impl Fn(usize) -> Vec<String>, scenario: &[&str]) {
    let mut agents = Vec::new();
    for (node, ranks) in [2, 1].into_iter().enumerate() {
        let mut agent = need!(torchrun(ranks, &["--nnodes=2"]));
        agents.push(Process::spawn(agent.args(options(node)).arg(rank_path()).args(scenario)));
    }
    let outputs = agents.into_iter().map(|agent| agent.finish().assert_success().to_string());
    assert_sums(&outputs.collect::<String>(), 3, 1);
}

fn c10d(port: u16) -> Vec<String> {
    vec![
        "--rdzv-backend=c10d".into(),
        format!("--rdzv-endpoint=127.0.0.1:{port}"),
        "--rdzv-id=job7".into(),
    ]
}

fn fixed(port: u16) -> Vec<String> {
    vec!["--master-addr=127.0.0.1".into(), format!("--master-port={port}")]
}

#[test]
fn standalone() {
    assert_joins(&mut need!(torchrun(3, &["--standalone"])));
}

#[test]
#[ignore = "--full"]
fn static_rendezvous() {
    assert_joins(need!(torchrun(3, &[])).args(fixed(free_port())));
}

#[test]
#[ignore = "--full"]
fn c10d_rendezvous() {
    assert_joins(need!(torchrun(3, &["--nnodes=1"])).args(c10d(free_port())));
}

#[test]
#[ignore = "--full"]
fn without_the_agents_store() {
    assert_joins(
        need!(torchrun(3, &["--standalone"])).env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"),
    );
}

#[test]
#[ignore = "--full"]
fn two_uneven_nodes() {
    let port = free_port();
    on_two_nodes(|node| [fixed(port), vec![format!("--node-rank={node}")]].concat(), &["join-sum"]);
}

#[test]
#[ignore = "--full"]
fn after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("crashed");
    let mut torchrun = need!(torchrun(3, &["--standalone", "--max-restarts=1"]));
    assert_scenario_sums(&mut torchrun, &["join-after-crash", marker.to_str().unwrap()], 3, 1);
    assert!(marker.exists());
}

/// Only the node whose rank failed counts a restart, so the two disagree on the count.
#[test]
#[ignore = "--full"]
fn after_a_restart_on_two_nodes() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let marker = folder.path().join("crashed");
    let options = |_| [c10d(port), vec!["--max-restarts=1".into()]].concat();
    on_two_nodes(options, &["join-after-crash", marker.to_str().unwrap()]);
}

#[test]
#[ignore = "--full"]
fn the_agents_store_conforms_and_serves_a_second_join() {
    assert_conforms(&mut need!(torchrun(3, &["--standalone"])));
    assert_scenario_sums(&mut need!(torchrun(3, &["--standalone"])), &["join-twice"], 3, 2);
}

#[test]
#[ignore = "--full"]
fn an_absent_rank_is_named() {
    assert_gives_up(&mut need!(torchrun(3, &["--standalone"])), "rank 1 of 3 never joined");
}
