//! Two processes that were given one rank, and a rank that was only started again.

use std::process::Command;

use dist_tests::errors::blame;
use dist_tests::joining::{assert_sums, free_port, rank_vars};
use dist_tests::{Process, eventually, finish_all, rank, spawn_all, supervised};

/// Calls `test` with the address of a TCP store that rank 0 serves, and then with a folder.
fn on_each_store(test: impl Fn(&str)) {
    test(&format!("127.0.0.1:{}", free_port()));
    let folder = tempfile::tempdir().unwrap();
    test(folder.path().to_str().unwrap());
}

/// One of three ranks. Joining outlasts the harness's deadline, so no timeout can explain an error.
fn one_of_three(index: usize, store: &str) -> Command {
    let mut command = rank("join-sum");
    command.envs(rank_vars(index, 3, store)).env("DIST_INIT_TIMEOUT", "600");
    command.env("DIST_LOG", "debug");
    command
}

/// Returns once the process has claimed its rank in the store.
fn start_and_wait(index: usize, store: &str) -> Process {
    let process = Process::spawn(&mut one_of_three(index, store));
    process.wait_for_line("claimed the rank");
    process
}

#[test]
fn every_process_names_the_rank_that_was_started_twice() {
    for (other, twice) in [(0, 1), (0, 2), (1, 0)] {
        on_each_store(|store| {
            let mut ranks = [other, twice].map(|index| one_of_three(index, store));
            let mut ranks = spawn_all(&mut ranks);
            dist_tests::wait_all(&ranks, "claimed the rank");
            ranks.push(Process::spawn(&mut one_of_three(twice, store)));
            for rank in finish_all(ranks) {
                rank.assert_code(1).assert_error(&blame("Rendezvous::Duplicate", twice));
            }
            // The failure leaves nothing that would fail the corrected job.
            let ranks =
                finish_all(spawn_all(&mut [2, 1, 0].map(|index| one_of_three(index, store))));
            assert_sums(&ranks.iter().map(|rank| &*rank.stdout).collect::<String>(), 3, 1);
        });
    }
}

#[test]
fn a_folder_needs_no_rank_0_to_tell_and_is_removed() {
    let folder = tempfile::tempdir().unwrap();
    let mut ranks = [1, 1].map(|index| one_of_three(index, folder.path().to_str().unwrap()));
    for rank in finish_all(spawn_all(&mut ranks)) {
        rank.assert_code(1).assert_error(&blame("Rendezvous::Duplicate", 1));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_rank_that_is_killed_while_it_waits_may_be_started_again() {
    on_each_store(|store| {
        let first = start_and_wait(0, store);
        drop(start_and_wait(1, store));
        // A stopped process keeps its connection, as one on a dead host seems to.
        let stopped = start_and_wait(1, store);
        stopped.signal(dist_tests::Signal::STOP);
        eventually("it has stopped", || dist_tests::is_stopped(stopped.pid()));
        let again = start_and_wait(1, store);
        again.wait_for_line("waiting for the commit");
        let ranks = finish_all([first, again, Process::spawn(&mut one_of_three(2, store))]);
        assert_sums(
            &ranks.iter().map(|rank| &*rank.assert_success().stdout).collect::<String>(),
            3,
            1,
        );
    });
}

#[test]
fn two_supervisors_with_one_node_rank_are_named() {
    for (other, twice) in [(0, 1), (1, 0)] {
        on_each_store(|store| {
            let start = |index| {
                let mut node =
                    supervised(&format!("-n 1 --nodes 3 --node-rank {index} --store {store}"));
                node.args(["echo", "started"]).env("DIST_INIT_TIMEOUT", "600");
                Process::spawn(node.env("DIST_LOG", "debug"))
            };
            let [first, second] = [other, twice].map(start);
            dist_tests::wait_all([&first, &second], "claimed the rank");
            for node in finish_all([first, second, start(twice)]) {
                let expected = format!("two supervisors were given --node-rank {twice}");
                assert_eq!(node.assert_code(1).assert_stderr(&expected).stdout, "");
            }
        });
    }
}
