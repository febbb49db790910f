//! A host is cut off: its packets vanish, and no socket says so.

use std::time::{Duration, SystemTime};

use dist_tests::errors::Expected;
use dist_tests::hosts::Network;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::wait_all;

use crate::peers::need;

fn start(network: &Network, layout: &[usize], timeout: &str, script: &str) -> ScriptedJob {
    let mut commands = network.ranks(layout);
    commands.iter_mut().for_each(|command| _ = command.arg("faults"));
    ScriptedJob::of(commands, &[("DIST_PEER_TIMEOUT", timeout)], &vec![script; layout.len()])
}

#[test]
fn a_host_that_is_cut_off_is_named_after_the_peer_timeout() {
    let network = need!(Network::new(3));
    let job = start(&network, &[0, 0, 1, 2, 2], "3", "sum cue sum:500000");
    let cut = SystemTime::now();
    wait_all(&job.ranks, "joined over shm+tcp");
    let _cut = network.cut(&[1], &[0, 2], true);
    job.cue(0..5);
    let expected = Expected::default().with("culprit", 2).with("host", "host1");
    let delay = job.assert_blamed([0, 1, 3, 4], &expected, cut);
    println!("a cut-off host was noticed in {delay:.1?}");
    assert!(delay > Duration::from_secs(1), "it was given up after only {delay:?}");
    // From its side, it is the others that are gone.
    assert!(job.failure(2).culprit().is_some_and(|rank| rank != 2));
    job.finish().iter().for_each(|rank| _ = rank.assert_code(1));
}

#[test]
fn a_host_that_is_back_in_time_gets_right_sums() {
    let network = need!(Network::new(2));
    let job = start(&network, &[0, 0, 1, 1], "30", "cue sum:500000 sum");
    let cut = network.cut(&[0], &[1], true);
    job.cue(0..4);
    std::thread::sleep(Duration::from_secs(1));
    assert!(job.ranks.iter().all(|rank| !rank.stdout().contains("done")));
    drop(cut);
    job.finish().iter().for_each(|rank| _ = rank.assert_success());
}
