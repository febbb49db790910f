//! Supervisors and `distworld doctor` on three hosts, which are network namespaces on a bridge.

use std::process::Command;

use dist_tests::hosts::Network;
use dist_tests::joining::rank_vars;
use dist_tests::{Finished, Process, distworld_path, rank_path};

use crate::peers::need;

/// Runs `distworld` on every host, with the arguments that `finish` adds.
fn run_all(
    network: &Network,
    finish: impl Fn(usize, &mut Command) -> &mut Command,
) -> [Finished; 3] {
    let start =
        |host| Process::spawn(finish(host, &mut network.host(host).command(distworld_path())));
    [0, 1, 2].map(start).map(Process::finish)
}

fn store(network: &Network) -> String {
    format!("{}:29400", network.host(0).address())
}

fn doctor(network: &Network, op_timeout: &str) -> [Finished; 3] {
    run_all(network, |host, distworld| {
        distworld.arg("doctor").envs(rank_vars(host, 3, store(network)));
        distworld.env("DIST_OP_TIMEOUT", op_timeout)
    })
}

#[test]
fn a_supervisor_on_each_host_makes_one_world() {
    let network = need!(Network::new(3));
    let folder = tempfile::tempdir().unwrap();
    // A folder gives no address of node 0, so the supervisors must find one themselves.
    for store in [&store(&network), folder.path().to_str().unwrap()] {
        let nodes = run_all(&network, |host, distworld| {
            distworld.args(["run", "-n", "2", "--nodes", "3", "--store", store, "--node-rank"]);
            distworld.arg(host.to_string()).arg(rank_path()).arg("become-init").env("DIST_KEY", "k")
        });
        for (host, node) in nodes.iter().enumerate() {
            node.assert_success().assert_stdout(&format!("{}/6 sum 21 local 1", 2 * host + 1));
        }
    }
}

#[test]
fn doctor_measures_every_pair_of_hosts() {
    let [report, ..] = doctor(&need!(Network::new(3)), "30");
    report.assert_success().assert_stdout("all 3 pair(s) exchange data intact");
    assert_eq!(report.stdout.matches("round trip").count(), 3, "{report}");
}

#[test]
fn doctor_finds_a_path_that_drops_only_full_packets() {
    let network = need!(Network::new(3));
    let _cut = network.drop_large_packets(2);
    let reports = doctor(&network, "5");
    reports[0].assert_code(1).assert_stdout("give them one MTU");
    let all = reports.map(|report| report.stdout).concat();
    assert!(all.contains("small messages pass, but a large one failed"), "{all}");
}
