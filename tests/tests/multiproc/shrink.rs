//! Survivors go on after real deaths and stops, with and without our supervisor.

use std::process::Command;

use dist_tests::errors::kind;
use dist_tests::joining::free_port;
use dist_tests::layout::Layout;
use dist_tests::shrink::{assert_survived, ready_pid};
use dist_tests::unsupervised::commands;
use dist_tests::{Process, Signal, rank_path, run, send_signal, spawn_all, supervised, wait_all};

/// Ranks with no supervisor. Rank 0 hosts the store.
fn by_hand(size: usize, layout: Layout, args: &[&str]) -> Vec<Process> {
    let mut ranks = commands("survive", layout, size);
    ranks.iter_mut().for_each(|rank| _ = rank.args(args).env("DIST_PEER_TIMEOUT", "4"));
    let ranks = spawn_all(&mut ranks);
    wait_all(&ranks, "is ready");
    ranks
}

/// Returns the other ranks.
fn assert_only(ranks: Vec<Process>, survivors: &[usize]) -> Vec<Process> {
    let finish = |(rank, process): (usize, Process)| {
        if !survivors.contains(&rank) {
            return Some(process);
        }
        assert_survived(&process.finish(), rank, survivors);
        None
    };
    ranks.into_iter().enumerate().filter_map(finish).collect()
}

#[test]
fn rank_0_dies_and_its_successor_dies_during_the_shrink() {
    for layout in [Layout::Shm, Layout::Tcp] {
        let ranks = by_hand(5, layout, &["3", "1"]);
        ranks[0].signal(Signal::KILL);
        assert_only(ranks, &[2, 3, 4]);
    }
}

#[test]
fn deaths_at_any_moment_of_a_shrink_are_survived() {
    for round in 0..12 {
        let ranks = by_hand(6, [Layout::Shm, Layout::Tcp][round % 2], &["3"]);
        let victims = [[0, 1, 2], [5, 0, 3], [2, 4, 0]][round % 3];
        for victim in victims {
            ranks[victim].signal(Signal::KILL);
            std::thread::sleep(std::time::Duration::from_micros(400 * round as u64));
        }
        assert_only(ranks, &(0..6).filter(|rank| !victims.contains(rank)).collect::<Vec<_>>());
    }
}

#[test]
fn one_rank_outlives_all_the_rest() {
    let ranks = by_hand(8, Layout::Tcp, &["1"]);
    (0..8).filter(|&rank| rank != 5).for_each(|rank| ranks[rank].signal(Signal::KILL));
    assert_only(ranks, &[5]);
}

#[test]
fn a_stopped_rank_that_comes_back_gets_an_error() {
    let worlds = [Layout::Shm, Layout::Tcp].map(|layout| by_hand(3, layout, &["2"]));
    worlds.iter().for_each(|ranks| ranks[0].signal(Signal::STOP));
    for ranks in worlds {
        let stopped = assert_only(ranks, &[1, 2]).remove(0);
        stopped.signal(Signal::CONT);
        stopped.finish().assert_code(1).assert_error(&kind("Fenced"));
    }
}

#[test]
fn a_minority_does_not_go_on() {
    let mut ranks = by_hand(3, Layout::Tcp, &["1"]);
    ranks[..2].iter().for_each(|rank| rank.signal(Signal::STOP));
    ranks.remove(2).finish().assert_code(1).assert_error(&kind("NoQuorum").with("absent", [0, 1]));
}

fn surviving(flags: &str, left: &str) -> Command {
    let mut command = supervised(flags);
    command.arg(rank_path()).args(["survive", left]);
    command.env("DIST_PEER_TIMEOUT", "4");
    command
}

fn strike(job: &Process, size: usize, victims: &[usize], signal: Signal) {
    job.wait_for_lines("is ready", size);
    victims.iter().for_each(|&rank| send_signal(ready_pid(job, rank), signal));
}

#[test]
fn the_supervisor_lets_a_job_live_on_with_its_minimum() {
    for signal in [Signal::KILL, Signal::STOP] {
        let job = Process::spawn(&mut surviving("-n 4 --min-ranks 3", "3"));
        strike(&job, 4, &[0], signal);
        job.wait_for_no_survivors();
        let job = job.finish();
        (1..4).for_each(|rank| assert_survived(&job, rank, &[1, 2, 3]));
        assert_eq!(
            job.stderr.contains("killed by SIGKILL; the job goes on"),
            signal == Signal::KILL,
            "{job}"
        );
    }
}

#[test]
fn a_stopped_rank_is_not_waited_for_once_the_rest_have_failed() {
    let job = Process::spawn(&mut surviving("-n 2 --min-ranks 1", "1"));
    strike(&job, 2, &[0], Signal::STOP);
    job.wait_for_no_survivors();
    job.finish().assert_failure().assert_error(&kind("NoQuorum"));
}

#[test]
fn below_its_minimum_a_job_ends() {
    let job = Process::spawn(&mut surviving("-n 4 --min-ranks 3", "1"));
    strike(&job, 4, &[1, 2], Signal::KILL);
    job.finish().assert_code(137);
    run(&mut surviving("-n 2 --min-ranks 3", "1")).assert_failure().assert_stderr("minimum of 3");
}

#[test]
fn a_job_of_several_nodes_outlives_a_rank_and_a_whole_node() {
    for (least, survives) in [("3", true), ("4", false)] {
        let store = format!("127.0.0.1:{}", free_port());
        let node = |index: &str| {
            let flags =
                format!("-n 2 --nodes 3 --node-rank {index} --store {store} --min-ranks {least}");
            Process::spawn(&mut surviving(&flags, if survives { "3" } else { "1" }))
        };
        let [first, second, third] = ["0", "1", "2"].map(node);
        [&first, &second].into_iter().for_each(|node| strike(node, 2, &[], Signal::KILL));
        strike(&third, 2, &[4], Signal::KILL);
        first.signal(Signal::KILL);
        for (node, rank) in [(second, 2), (third, 5)] {
            match node.finish() {
                node if survives => assert_survived(&node, rank, &[2, 3, 5]),
                node => drop(node.assert_failure()),
            }
        }
    }
}

#[test]
fn a_child_whose_parents_go_on_without_it_is_no_second_job() {
    for round in 1..=8 {
        let mut parents = commands("spawn-orphan", [Layout::Shm, Layout::Tcp][round % 2], 3);
        parents.iter_mut().for_each(|parent| _ = parent.arg((200 << round).to_string()));
        let mut parents = spawn_all(&mut parents);
        let root = parents.remove(0).finish();
        // A slow parent may see the death before its spawn is over.
        assert!(!root.stdout.contains("the child goes on"), "{root}");
        if round == 8 {
            root.assert_stdout("the parents go on in a world of 2").assert_error(&kind("LeftOut"));
        }
    }
}
