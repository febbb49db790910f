//! The network itself: other tests trust its counters and its cuts.

use dist_tests::hosts::Network;
use dist_tests::joining::assert_sums;

use crate::peers::need;

#[test]
fn hosts_reach_each_other_unless_cut_off() {
    let network = need!(Network::new(2));
    let job = |limit| {
        let ranks = network.start(&[0, 1], |rank| {
            rank.arg("join-sum").env("DIST_INIT_TIMEOUT", limit);
        });
        ranks.into_iter().map(|rank| rank.finish()).collect::<Vec<_>>()
    };
    let cut = network.cut(&[0], &[1], true);
    job("0.5").iter().for_each(|rank| _ = rank.assert_failure());

    drop(cut);
    let before = [network.host(1).bytes_sent(), network.host(0).bytes_received()];
    assert_sums(&job("45").iter().map(ToString::to_string).collect::<String>(), 2, 1);
    assert!(network.host(1).bytes_sent() > before[0] + 100);
    assert!(network.host(0).bytes_received() > before[1] + 100);
}
