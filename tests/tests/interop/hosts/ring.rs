//! Hosts that are cabled in a ring and forward nothing, with the host file that MLX writes for them.

use std::process::{Command, Stdio};

use dist_tests::hosts::Network;
use dist_tests::joining::assert_sums;
use dist_tests::{Finished, Process, Signal, finish_all, rank_path, wait_all};
use tempfile::NamedTempFile;

use super::check;
use crate::peers::need;

struct Ring {
    network: Network,
    /// Each rank's host.
    layout: Vec<usize>,
    file: NamedTempFile,
}

impl Ring {
    fn new(layout: &[usize]) -> Option<Self> {
        let (network, file) =
            (Network::ring(layout[layout.len() - 1] as u8 + 1)?, NamedTempFile::new().unwrap());
        let row = |(rank, host)| [format!("10.78.{host}.2:{}", 5000 + rank)];
        serde_json::to_writer(&file, &Vec::from_iter(layout.iter().enumerate().map(row))).unwrap();
        Some(Self { network, layout: layout.into(), file })
    }

    fn ranks(&self) -> Vec<Command> {
        let rank = |(rank, &host): (usize, &usize)| {
            let mut command = self.network.host(host).command(rank_path());
            command.env("MLX_RANK", rank.to_string()).env("MLX_HOSTFILE", self.file.path());
            command
        };
        self.layout.iter().enumerate().map(rank).collect()
    }

    fn start(&self, scenario: &[&str]) -> Vec<Process> {
        let start = |mut rank: Command| {
            Process::spawn(rank.args(scenario).env("DIST_PEER_TIMEOUT", "6").stdin(Stdio::piped()))
        };
        self.ranks().into_iter().map(start).collect()
    }

    /// Signals `victims` once all are summing. Returns how the others ended.
    fn survive(&self, left: usize, victims: &[usize], signal: Signal) -> Vec<Finished> {
        let ranks = self.start(&["survive", &left.to_string()]);
        wait_all(&ranks, "is ready");
        victims.iter().for_each(|&rank| ranks[rank].signal(signal));
        let (_victims, others): (Vec<_>, Vec<_>) =
            ranks.into_iter().enumerate().partition(|(rank, _)| victims.contains(rank));
        finish_all(others.into_iter().map(|(_, process)| process))
    }
}

#[test]
fn sums_have_the_trees_bits() {
    check(need!(Ring::new(&[0, 1, 2, 3])).ranks(), &["calls-buckets"], "tcp");
}

#[test]
fn relayed_connections_are_encrypted_from_end_to_end() {
    let ring = need!(Ring::new(&[0, 1, 2, 3]));
    let mut ranks = ring.ranks();
    ranks.iter_mut().for_each(|rank| _ = rank.envs([("DIST_ENCRYPT", "on"), ("DIST_KEY", "key")]));
    check(ranks, &["calls-buckets"], "tcp");
}

#[test]
#[ignore = "--full"]
fn other_rings_work_too() {
    check(need!(Ring::new(&[0, 1, 2])).ranks(), &["calls-buckets"], "tcp");
    check(need!(Ring::new(&[0, 0, 1, 2, 2, 3, 4])).ranks(), &["calls-buckets"], "shm+tcp");
    let ring = need!(Ring::new(&[0, 1, 2, 3, 4, 5, 6, 7]));
    check(ring.ranks(), &["calls-traffic", "all_reduce", "40000000"], "tcp");
    // With a default route, what is sent to another cable's address vanishes and is not refused.
    for host in 0..8 {
        ring.network.host(host).run(&[
            "ip",
            "route",
            "add",
            "default",
            "via",
            &format!("10.78.{host}.1"),
        ]);
    }
    let outputs = finish_all(ring.start(&["join-twice"]));
    assert_sums(&outputs.iter().map(ToString::to_string).collect::<String>(), 8, 2);
}

#[test]
fn a_rank_that_has_left_relays_for_those_that_have_not() {
    let ring = need!(Ring::new(&[0, 1, 2, 3]));
    let mut ranks = ring.start(&["join-outlive-first", "2"]);
    // That is longer than a relay stays unused.
    std::thread::sleep(std::time::Duration::from_secs(3));
    ranks.iter_mut().for_each(|rank| drop(rank.stdin()));
    let outputs = finish_all(ranks).into_iter().map(|rank| rank.assert_success().to_string());
    assert_sums(&outputs.collect::<String>(), 2, 1);
}

#[test]
fn survivors_go_the_other_way_round() {
    for rank in need!(Ring::new(&[0, 1, 2, 3, 4])).survive(4, &[1], Signal::KILL) {
        rank.assert_success().assert_stdout("of [0, 2, 3, 4]");
    }
}

#[test]
fn survivors_go_round_a_rank_that_is_stopped() {
    for rank in need!(Ring::new(&[0, 1, 2, 3, 4])).survive(4, &[1], Signal::STOP) {
        rank.assert_success().assert_stdout("of [0, 2, 3, 4]");
    }
}

/// Each finds that both its relays refuse, which must not pass for the other's death.
#[test]
fn a_ring_that_is_cut_in_two_leaves_one_world() {
    let others = need!(Ring::new(&[0, 1, 2, 3])).survive(1, &[1, 3], Signal::KILL);
    others[0].assert_success().assert_stdout("0 of [0]");
    others[1].assert_failure();
}
