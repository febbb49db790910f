//! Four ranks on two hosts: the same bits however they are placed, and few bytes between the hosts.

use dist_tests::hosts::Network;

use super::check;
use crate::peers::need;

const TWO_BY_TWO: [usize; 4] = [0, 0, 1, 1];
const THREE_AND_ONE: [usize; 4] = [0, 0, 0, 1];
const ROUND_ROBIN: [usize; 4] = [0, 1, 0, 1];

/// Each rank compares its bits with a fold that knows nothing of the layout.
#[test]
fn every_layout_gives_the_same_bits() {
    let network = need!(Network::new(2));
    for layout in [TWO_BY_TWO, THREE_AND_ONE, ROUND_ROBIN] {
        check(network.ranks(&layout), &["calls-bits"], "shm+tcp");
    }
}

#[test]
fn random_programs_run_across_hosts() {
    let network = need!(Network::new(3));
    check(network.ranks(&[0, 1, 0, 2, 1]), &["calls-program", "4", "5"], "shm+tcp");
}

/// How many times the buffer crosses the bridge in one call, both directions together.
#[test]
fn hosts_send_only_what_they_cannot_fold() {
    const BYTES: u32 = 16 << 20;
    let network = need!(Network::new(2));
    for (layout, tree) in [(TWO_BY_TWO, 2.0), (THREE_AND_ONE, 2.5), (ROUND_ROBIN, 3.0)] {
        let calls =
            [("all_reduce", tree), ("any_order", 2.0), ("broadcast", 1.0), ("all_gather", 1.0)];
        for (call, expected) in calls {
            let before = network.bytes_crossed();
            check(network.ranks(&layout), &["calls-traffic", call, &BYTES.to_string()], "shm+tcp");
            let crossings = (network.bytes_crossed() - before) as f64 / f64::from(BYTES);
            println!("{call} on {layout:?}: {crossings:.3}");
            // Headers, acknowledgements and joining come on top.
            assert!(
                (expected..expected + 0.25).contains(&crossings),
                "{call} on {layout:?}: {crossings}"
            );
        }
    }
}
