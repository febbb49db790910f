//! Spawning from several hosts, and shrinking across a partition.

use dist_tests::errors::kind;
use dist_tests::hosts::Network;
use dist_tests::shrink::assert_survived;
use dist_tests::wait_all;

use crate::peers::need;

#[test]
fn parents_on_several_hosts_spawn() {
    let network = need!(Network::new(2));
    for parent in network.start(&[0, 1, 0, 1], |rank| _ = rank.args(["spawn", "2", "nested"])) {
        parent.finish().assert_success().assert_stdout("parent of 2 over shm+tcp");
    }
}

/// Host 1 is cut off. Its ranks and host 0's both call `shrink`, and only `survivors` go on.
fn check_partition(layout: &[usize], survivors: &[usize]) {
    let network = need!(Network::new(2));
    let left = (layout.len() - 1).to_string();
    let ranks = network
        .start(layout, |rank| _ = rank.args(["survive", &left]).env("DIST_PEER_TIMEOUT", "3"));
    wait_all(&ranks, "is ready");
    let _cut = network.cut(&[0], &[1], true);
    for (rank, process) in ranks.into_iter().enumerate() {
        match process.finish() {
            finished if survivors.contains(&rank) => assert_survived(&finished, rank, survivors),
            finished => drop(finished.assert_code(1).assert_error(&kind("NoQuorum"))),
        }
    }
}

#[test]
fn across_a_partition_only_the_majority_goes_on() {
    check_partition(&[1, 0, 0, 1, 0], &[1, 2, 4]);
}

#[test]
#[ignore = "--full"]
fn in_a_tie_the_side_with_the_lowest_rank_goes_on() {
    check_partition(&[0, 1], &[0]);
    check_partition(&[1, 0, 0, 1], &[0, 3]);
    check_partition(&[[0; 8], [1; 8]].concat(), &[0, 1, 2, 3, 4, 5, 6, 7]);
}
