//! The key matters once other hosts can reach the store.

use dist_tests::finish_all;
use dist_tests::hosts::Network;

use crate::peers::need;

#[test]
fn a_store_that_other_hosts_can_reach_warns_if_it_has_no_key() {
    let network = need!(Network::new(2));
    for has_key in [true, false] {
        let ranks = network.start(&[0, 1], |rank| {
            rank.args(["faults", "sum"]);
            if !has_key {
                rank.env_remove("DIST_KEY");
            }
        });
        let ranks = finish_all(ranks);
        ranks.iter().for_each(|rank| _ = rank.assert_success());
        assert_eq!(ranks[0].stderr.contains("without a key"), !has_key, "{}", ranks[0]);
    }
}
