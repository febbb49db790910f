//! Hosts that join a running job.

use std::process::{Command, Stdio};

use dist_tests::errors::kind;
use dist_tests::hosts::Network;
use dist_tests::{
    Finished, Process, Signal, command, distworld_path, example_path, rank_path, run, wait_all,
};

use crate::peers::need;

fn hash(finished: &Finished) -> &str {
    let (_, rest) =
        finished.assert_success().assert_stdout("hash ").stdout.split_once("hash ").unwrap();
    &rest[..16]
}

/// Each of three hosts has a supervisor and two ranks. The job needs all six, so it waits for each replacement.
fn replace_every_host(encrypt: &str) {
    const TRAIN: [&str; 4] = ["--steps", "300", "--batch", "16"];
    let network = need!(Network::new(6));
    let undisturbed = run(command(example_path("train")).args(TRAIN).args(["-n", "1"]));
    let supervised = |mut host: Command, flags: &[&str]| {
        host.args(["run", "-n", "2", "--min-ranks", "1"])
            .args(flags)
            .arg("--")
            .arg(example_path("train"));
        Process::spawn(host.args(TRAIN).args(["--min-ranks", "6"]).env("DIST_ENCRYPT", encrypt))
    };
    let store = format!("{}:29500", network.host(0).address());
    let first = |index: usize| {
        let flags = ["--nodes", "3", "--node-rank", &index.to_string(), "--store", &store];
        supervised(network.listener(index, distworld_path()), &flags)
    };
    let mut hosts = Vec::from_iter((0..3).map(first));
    hosts[0].wait_for_line("step   1/300");
    for index in 3..6 {
        // The watchdog of a killed supervisor kills its ranks.
        hosts.remove(0).signal(Signal::KILL);
        hosts[0].wait_for_line("rank(s) are left");
        hosts.push(supervised(network.newcomer(index, distworld_path()), &[]));
        hosts[0].wait_for_line("on 6 rank(s)");
    }
    let last = dist_tests::finish_all(hosts);
    assert_eq!(hash(last[0].assert_stdout("equal on all 6")), hash(&undisturbed));
    last.iter().for_each(|host| _ = host.assert_success());
}

#[test]
fn train_outlives_all_its_first_hosts() {
    replace_every_host("off");
}

#[test]
fn train_outlives_all_its_first_hosts_with_encryption() {
    replace_every_host("on");
}

/// The newcomer reaches the listener's host, but not the other member's, because of `obstruct`.
fn pass_over<T>(vars: &[(&str, &str)], obstruct: impl FnOnce(&Network) -> T) {
    let network = need!(Network::new(3));
    let mut members = network.start(&[1, 0], |rank| {
        rank.args(["grow", "0"]).env("DIST_LISTEN", Network::LISTEN_PORT).stdin(Stdio::piped());
        rank.envs(vars.iter().copied());
    });
    wait_all(&members, "world 0");
    let _obstacle = obstruct(&network);
    let newcomer = run(network.newcomer(2, rank_path()).args(["grow", "9"]).stdin(Stdio::piped()));
    newcomer.assert_code(1);
    drop(members[0].stdin());
    let members = dist_tests::finish_all(members);
    members[1].assert_stderr("the newcomers on host2 were passed over");
    for member in members {
        assert!(
            member.assert_success().errors().is_empty() && !member.stdout.contains("world 1"),
            "{member}"
        );
    }
}

#[test]
fn a_newcomer_that_is_cut_off_from_a_member_gives_up_and_fails_no_call() {
    pass_over(&[("DIST_PEER_TIMEOUT", "3")], |network| network.cut(&[1], &[2], true));
}

#[test]
fn a_newcomer_that_is_cut_off_makes_no_call_of_the_members_time_out() {
    pass_over(&[("DIST_OP_TIMEOUT", "3")], |network| network.cut(&[1], &[2], true));
}

/// Those refusals look like the member's death.
#[test]
fn a_newcomer_that_a_members_firewall_turns_away_does_not_fence_that_member() {
    pass_over(&[], |network| {
        reject(network, 1, &format!("ip saddr {}", network.host(2).address()));
    });
}

fn reject(network: &Network, host: usize, which: &str) {
    let rule = format!("iif eth0 {which} tcp flags syn reject with tcp reset");
    let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
    network.host(host).run(&["nft", &format!("table inet wall {{ {chain}; }}")]);
}

#[test]
fn a_firewall_that_opens_only_the_listeners_port_is_found_before_the_job_is_asked() {
    let network = need!(Network::new(2));
    let mut member = network.listener(0, rank_path());
    let mut member = Process::spawn(member.args(["grow", "0"]).stdin(Stdio::piped()));
    member.wait_for_line("world 0");
    reject(&network, 0, &format!("tcp dport != {}", Network::LISTEN_PORT));
    let newcomer = run(network.newcomer(1, rank_path()).args(["grow", "9"]));
    newcomer.assert_error(&kind("NotAdmitted").mentioning("cannot be reached at its own port"));
    drop(member.stdin());
    assert!(member.finish().assert_success().errors().is_empty());
}
