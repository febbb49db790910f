//! `DIST_ENCRYPT` in whole jobs. dist-comm's own tests put a proxy into each kind of connection.

use std::process::Command;

use dist_tests::errors::{Expected, blame};
use dist_tests::joining::{assert_sums, free_port};
use dist_tests::layout::Layout;
use dist_tests::unsupervised::{ScriptedJob, commands};
use dist_tests::{
    Finished, Signal, command, distworld_run, finish_all, rank, rank_path, run, spawn_all,
    supervised,
};

const ON: [(&str, &str); 2] = [("DIST_ENCRYPT", " On "), ("DIST_BACKEND", "tcp")];
const KEY: (&str, &str) = ("DIST_KEY", "correct-horse-battery-staple");

/// Two supervisors with two ranks each, after `adjust` has given each its program.
fn on_two_nodes(adjust: impl Fn(&mut Command)) -> Vec<Finished> {
    let port = free_port();
    let mut nodes = [0, 1].map(|node| {
        let mut command =
            supervised(&format!("-n 2 --nodes 2 --node-rank {node} --store 127.0.0.1:{port}"));
        adjust(&mut command);
        command
    });
    finish_all(spawn_all(&mut nodes))
}

#[test]
fn one_host_needs_no_key_of_the_users() {
    assert_sums(&run(distworld_run(3).arg("join-twice").envs(ON)).assert_success().stdout, 3, 2);
    for mut parents in [command(rank_path()), distworld_run(2)] {
        parents.args(["spawn", "2", "nested"]).envs(ON);
        run(&mut parents).assert_success().assert_stdout("parent of 2 over tcp");
    }
}

#[test]
fn supervisors_encrypt_with_a_key_and_refuse_without() {
    let nodes = on_two_nodes(|node| _ = node.arg(rank_path()).arg("join-sum").envs(ON).envs([KEY]));
    assert_sums(&nodes.iter().map(|node| &*node.assert_success().stdout).collect::<String>(), 4, 1);

    for node in on_two_nodes(|node| _ = node.arg(rank_path()).arg("join-sum").envs(ON)) {
        node.assert_failure().assert_stderr("no secret that has stayed off the network");
    }
    // The key that such supervisors give their ranks is no better.
    for node in on_two_nodes(|node| {
        _ = node.args(["env", "DIST_ENCRYPT=on"]).arg(rank_path()).arg("join-sum")
    }) {
        node.assert_failure().assert_stderr("agreed on this rank's key in the clear");
    }
}

#[test]
fn a_rank_that_disagrees_with_its_supervisor_says_so() {
    for (supervisor, rank) in [("off", "on"), ("on", "off")] {
        let mut job = supervised("-n 2");
        job.args(["env", &format!("DIST_ENCRYPT={rank}")]).arg(rank_path()).arg("join-sum");
        run(job.env("DIST_ENCRYPT", supervisor))
            .assert_failure()
            .assert_stderr("their supervisor, the same DIST_ENCRYPT");
    }
}

#[test]
fn ranks_that_disagree_all_say_so_wherever_they_meet() {
    let folder = tempfile::tempdir().unwrap();
    for is_in_folder in [false, true] {
        let mut ranks = commands("join-sum", Layout::Tcp, 3);
        for (rank, setting) in ranks.iter_mut().zip(["on", "on", "off"]) {
            let timeout = if is_in_folder { "50" } else { "5" };
            rank.envs([KEY, ("DIST_ENCRYPT", setting), ("DIST_INIT_TIMEOUT", timeout)]);
            rank.envs(is_in_folder.then_some(("DIST_RENDEZVOUS", folder.path())));
        }
        for rank in finish_all(spawn_all(&mut ranks)) {
            rank.assert_code(1).assert_error(&Expected::default().mentioning("DIST_ENCRYPT"));
        }
    }
}

#[test]
fn a_value_that_is_neither_on_nor_off_is_refused() {
    let job = run(rank("join-sum").env("DIST_ENCRYPT", "maybe"));
    job.assert_failure().assert_stderr("DIST_ENCRYPT").assert_stderr("expected on or off");
}

#[test]
fn a_killed_or_stopped_rank_is_still_named_as_such() {
    for (signal, expected) in [(Signal::KILL, "PeerDied"), (Signal::STOP, "PeerSilent")] {
        let variables = [ON[0], KEY, ("DIST_PEER_TIMEOUT", "3")];
        let job = ScriptedJob::start(Layout::Tcp, &variables, &["cue sum"; 3]);
        job.ranks[1].signal(signal);
        job.assert_blamed([0, 2], &blame(expected, 1), job.cue([0, 2]));
    }
}
