//! Joining under mlx.launch, whose exit status is 0 whatever its ranks do.

use std::process::Command;

use dist_tests::joining::free_ports;

use super::{assert_joins, assert_scenario_sums};
use crate::peers::{need, peer};

pub fn mlx_launch(backend: &str, ranks: usize, port_option: &str) -> Option<Command> {
    let mut launch = peer("mlx", "mlx.launch")?;
    launch.args(["--backend", backend, "-n", &ranks.to_string()]);
    // For a ring, it counts up from this port.
    launch.args([port_option, &free_ports(ranks).to_string(), "--"]);
    Some(launch)
}

#[test]
fn ring() {
    assert_joins(&mut need!(mlx_launch("ring", 3, "--starting-port")));
}

#[test]
#[ignore = "--full"]
fn ring_of_one() {
    assert_scenario_sums(&mut need!(mlx_launch("ring", 1, "--starting-port")), &["join-sum"], 1, 1);
}

#[test]
#[ignore = "--full"]
fn nccl_backend() {
    assert_joins(&mut need!(mlx_launch("nccl", 3, "--nccl-port")));
}
