//! Mistakes in setting up hosts, which joining must name without waiting for its deadline.

use dist_tests::errors::{blame, kind};
use dist_tests::hosts::Network;
use dist_tests::joining::rank_vars;
use dist_tests::{distworld_path, finish_all, rank_path, run, spawn_all};

use crate::peers::need;

const DOWN: &str = "the loopback interface is down";

#[test]
fn a_loopback_interface_that_is_down_is_named() {
    let network = need!(Network::new(1));
    let (host, folder) = (network.host(0), tempfile::tempdir().unwrap());
    host.run(&["ip", "link", "set", "dev", "lo", "down"]);
    // As someone left it, and as a new namespace has it, with no address.
    for _ in 0..2 {
        let mut supervisor = host.command(distworld_path());
        supervisor.args(["run", "-n", "2"]).arg(rank_path()).arg("join-sum");
        run(&mut supervisor).assert_code(1).assert_stderr(DOWN);

        run(host.command(rank_path()).args(["spawn", "1"])).assert_code(1).assert_stderr(DOWN);

        let own_address = format!("{}:29400", host.address());
        for store in ["localhost:29400", &own_address, folder.path().to_str().unwrap()] {
            let mut ranks = [0, 1].map(|index| {
                let mut rank = host.command(rank_path());
                rank.arg("join-sum")
                    .envs(rank_vars(index, 2, store))
                    .env("DIST_INIT_TIMEOUT", "600");
                rank
            });
            for rank in finish_all(spawn_all(&mut ranks)) {
                rank.assert_code(1).assert_error(&kind("Rendezvous::Io").mentioning(DOWN));
            }
        }
        host.run(&["ip", "address", "flush", "dev", "lo"]);
    }
}

#[test]
fn a_rank_0_on_each_of_two_hosts_is_named_by_both() {
    let network = need!(Network::new(2));
    let ranks = network.start(&[0, 1], |rank| {
        rank.arg("join-sum").env("DIST_RANK", "0").env("DIST_INIT_TIMEOUT", "600");
    });
    for rank in finish_all(ranks) {
        rank.assert_code(1).assert_error(&blame("Rendezvous::Duplicate", 0));
    }
}
