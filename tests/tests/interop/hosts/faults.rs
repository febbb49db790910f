//! Faults of the network between live ranks. Each rank has a host of its own.

use std::process::Stdio;
use std::time::Duration;

use dist_tests::errors::{blame, kind};
use dist_tests::hosts::{Connection, Network};
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::wait_all;

use super::endurance::{Ended, Job};
use crate::peers::need;

fn start(network: &Network, size: usize) -> Job {
    Job::start(network, &Vec::from_iter(0..size), false)
}

#[track_caller]
fn assert_went_on(job: Job, ranks: &[usize]) -> Ended {
    let ended = job.finish();
    assert!(ended.finishers() == ranks, "{}", ended.story());
    assert!(ended.worlds.len() <= 2, "more than one shrink:\n{}", ended.story());
    ended
}

#[test]
fn a_reset_control_connection_is_no_error() {
    let network = need!(Network::new(4));
    for size in 2..=4 {
        let job = start(&network, size);
        for (host, peer) in [(0, 1), (1, 0), (0, size - 1)] {
            let is_reset = || network.reset(host, peer, Connection::Control);
            dist_tests::eventually("the connection has been dialled again", is_reset);
        }
        let ended = assert_went_on(job, &Vec::from_iter(0..size));
        assert!(ended.ranks.iter().all(|rank| rank.stderr.is_empty()), "{}", ended.story());
    }
}

#[test]
fn after_a_reset_link_all_ranks_go_on() {
    let network = need!(Network::new(4));
    for (host, peer) in [(0, 1), (3, 1)] {
        let job = start(&network, 4);
        assert!(network.reset(host, peer, Connection::Link));
        let broken = kind("PeerUnreachable")
            .mentioning(format!("rank {host} on host{host}"))
            .mentioning(format!("rank {peer} on host{peer}"));
        assert_went_on(job, &[0, 1, 2, 3]).ranks.iter().for_each(|it| _ = it.assert_error(&broken));
    }
}

#[test]
fn of_a_pair_that_is_cut_apart_one_goes_on() {
    // Hosts 0 and 2 have only a link, whereas 1 and 2 are neighbours too.
    let cases = [(0, 2, true), (2, 0, false), (1, 2, true)].map(|(one, other, is_mutual)| {
        std::thread::spawn(move || {
            let network = need!(Network::new(4));
            let job = start(&network, 4);
            let _cut = network.cut(&[one], &[other], is_mutual);
            let ended = assert_went_on(job, &[0, 1, 3]);
            let both = kind("PeerUnreachable")
                .mentioning(format!("rank {one} on host{one}"))
                .mentioning(format!("rank {other} on host{other}"));
            ended.ranks.iter().for_each(|rank| _ = rank.assert_error(&both));
            ended.ranks[2].assert_error(&kind("LeftOut"));
        })
    });
    cases.into_iter().for_each(|case| case.join().unwrap());
}

#[test]
fn a_host_that_is_cut_from_two_others_is_the_one_left_out() {
    let network = need!(Network::new(5));
    let job = start(&network, 5);
    let _cut = network.cut(&[0], &[2, 3], true);
    assert_went_on(job, &[1, 2, 3, 4]);
}

#[test]
fn a_host_whose_large_packets_are_dropped_is_the_one_left_out() {
    let network = need!(Network::new(4));
    let job = start(&network, 4);
    let _cut = network.drop_large_packets(0);
    assert_went_on(job, &[1, 2, 3]);
}

#[test]
fn a_wildcard_receive_fails_when_a_workers_link_is_reset() {
    let network = need!(Network::new(4));
    let mut ranks =
        network.start(&[0, 1, 2, 3], |rank| _ = rank.arg("manage").stdin(Stdio::piped()));
    ranks[0].wait_for_lines("got a result", 3);
    assert!(network.reset(0, 2, Connection::Link));
    ranks.remove(0).finish().assert_error(&blame("PeerUnreachable", 2));
}

#[test]
fn a_cut_that_heals_once_the_majority_has_finished_leaves_one_world() {
    let cases = [2000, 2600, 3200, 4000, 6000].map(|millis| {
        std::thread::spawn(move || {
            let network = need!(Network::new(5));
            let job = Job::start(&network, &[0, 1, 2, 3, 4], true);
            let cut = network.cut(&[0, 1], &[2, 3, 4], true);
            std::thread::sleep(Duration::from_millis(millis));
            drop(cut);
            let ended = job.finish();
            assert!(ended.finishers().len() >= 3, "{}", ended.story());
        })
    });
    cases.into_iter().for_each(|case| case.join().unwrap());
}

#[test]
fn a_receiver_that_computes_is_no_dead_link() {
    let network = need!(Network::new(2));
    let mut commands = network.ranks(&[0, 1]);
    commands.iter_mut().for_each(|command| _ = command.arg("faults"));
    let scripts = ["sum say send-64mib:1 sum:4000000", "sum say cue recv-64mib:0 sum:4000000"];
    let job = ScriptedJob::of(commands, &[("DIST_PEER_TIMEOUT", "3")], &scripts);
    wait_all(&job.ranks, "reached");
    std::thread::sleep(Duration::from_secs(9));
    job.finish().iter().for_each(|rank| _ = rank.assert_success());
}

#[test]
fn a_message_that_a_cut_keeps_from_arriving_before_its_sender_exits_is_an_error() {
    let network = need!(Network::new(4));
    let mut commands = network.ranks(&[0, 1, 2, 3]);
    commands.iter_mut().for_each(|command| _ = command.arg("faults"));
    let scripts = ["send:2 cue send:2", "cue", "recv:0 say recv:0", "cue"];
    let job = ScriptedJob::of(commands, &[("DIST_PEER_TIMEOUT", "3")], &scripts);
    job.ranks[2].wait_for_line("reached");
    let _cut = network.cut(&[0], &[2], true);
    job.cue([0]);
    assert_eq!(job.failure(2).culprit(), Some(0));
}
