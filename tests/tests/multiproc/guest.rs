//! The library as a guest in the user's process: forks, signals and floating-point modes.

use std::process::Command;

use dist_tests::errors::blame;
use dist_tests::joining::{HostFile, free_port};
use dist_tests::layout::{Layout, assert_checked};
use dist_tests::unsupervised::commands;
use dist_tests::{Process, Signal, eventually, finish_all, is_alive, rank, run, spawn_all};

const LAYOUTS: [Layout; 2] = [Layout::Shm, Layout::Tcp];

#[test]
fn a_forked_worker_gets_errors_and_the_job_never_notices() {
    for layout in LAYOUTS {
        // A child keeps a world of one, which has no peers to confuse.
        for ranks in [2, 3] {
            let job = layout.check(ranks, &["guest-worker"]);
            assert_eq!(job.stderr, "", "{job}");
        }
    }
}

#[test]
fn a_child_that_is_forked_inside_a_scope_can_leave_it() {
    LAYOUTS.into_iter().for_each(|layout| drop(layout.check(2, &["guest-scope"])));
}

#[test]
fn a_child_that_returns_from_an_operator_is_ended() {
    for layout in LAYOUTS {
        layout.check(2, &["guest-operator"]).assert_stderr("it must call exec or _exit");
    }
}

#[test]
fn forks_at_random_moments_under_load_harm_nobody() {
    let seed = std::env::var("SEED").unwrap_or_else(|_| fastrand::u32(..).to_string());
    println!("SEED={seed}");
    LAYOUTS.into_iter().for_each(|layout| drop(layout.check(3, &["guest-storm", &seed])));
}

#[test]
fn a_fork_while_joining_is_no_rank_and_holds_no_store() {
    let mut commands = commands("guest-fork-in-init", Layout::Tcp, 2);
    let first = Process::spawn(&mut commands[0]);
    first.wait_for_line("has forked");
    for rank in finish_all([first, Process::spawn(&mut commands[1])]) {
        assert_checked(&rank, 1, "tcp");
    }
}

#[test]
fn a_fork_leaves_its_parents_store_alone() {
    run(&mut rank("guest-store")).assert_success();
}

#[test]
fn forks_of_a_process_that_is_no_rank_can_join() {
    let store = format!("tcp://127.0.0.1:{}", free_port());
    assert_checked(&run(rank("guest-fork-ranks").arg(store)), 2, "shm");
}

/// The peer timeout is past the test's deadline, so only the closing of connections can pass this.
fn check_death_is_noticed(mut commands: Vec<Command>, kind: &str) {
    let mut ranks = spawn_all(&mut commands);
    let victim = ranks.pop().unwrap();
    let worker = victim.wait_for_pids("forked worker", 1)[0];
    victim.signal(Signal::KILL);
    for survivor in finish_all(ranks) {
        survivor.assert_error(&blame(kind, commands.len() - 1));
    }
    assert!(is_alive(worker));
}

#[test]
fn a_forked_worker_does_not_hide_its_ranks_death() {
    for layout in LAYOUTS {
        check_death_is_noticed(commands("guest-idle-worker", layout, 3), "PeerDied");
    }
}

#[test]
fn nor_does_it_on_mlxs_ring() {
    let hosts = HostFile::new(2, 2);
    let command = |index| {
        let mut command = rank("guest-idle-worker");
        command.envs(hosts.vars(index)).env("DIST_BACKEND", "mlx-ring");
        command.env("DIST_PEER_TIMEOUT", "600");
        command
    };
    check_death_is_noticed(vec![command(0), command(1)], "PeerLeft");
}

#[test]
fn a_forked_worker_neither_ends_spawned_children_nor_keeps_them_alive() {
    let root = Process::spawn(&mut rank("guest-spawner"));
    let [child, worker] = ["spawned child", "forked worker"].map(|it| root.wait_for_pids(it, 1)[0]);
    root.signal(Signal::KILL);
    eventually("the spawned child dies with its root", || !is_alive(child));
    assert!(is_alive(worker));
}

#[test]
fn every_floating_point_mode_gives_the_same_bits_and_is_kept() {
    for (layout, ranks) in [(Layout::Shm, 3), (Layout::Tcp, 3), (Layout::Mixed("00110"), 5)] {
        layout.check(ranks, &["guest-float-modes"]);
    }
}

#[test]
fn a_program_gets_the_signal_that_it_waits_for() {
    LAYOUTS.into_iter().for_each(|layout| drop(layout.check(2, &["guest-sigwait"])));
}
