//! Several supervisors, here all on one machine, make one world and end together.

use std::process::Command;

use dist_tests::{Process, Signal, distworld, distworld_path, is_alive, rank_path, run};

use super::{ready, report, script};

/// Starts one supervisor per entry of `ranks`, the last first. They meet in a folder.
fn start(folder: &tempfile::TempDir, ranks: &[usize], flags: &str, body: &str) -> Vec<Process> {
    let node = |(index, count)| {
        let flags = format!("-n {count} --nodes {} --node-rank {index} {flags}", ranks.len());
        Process::spawn(script(&flags, body).env("DIST_RENDEZVOUS", folder.path()))
    };
    let mut nodes: Vec<_> = ranks.iter().enumerate().rev().map(node).collect();
    nodes.reverse();
    nodes
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

#[test]
fn unequal_nodes_meet_at_a_port_and_form_one_world() {
    let store = format!("127.0.0.1:{}", dist_tests::joining::free_port());
    let [second, first] = [(1, 1), (0, 2)].map(|(index, ranks)| {
        let flags = format!("-n {ranks} --nodes 2 --node-rank {index} --store {store} --job-id j");
        Process::spawn(script(&flags, r#"exec "$0" become-init"#).env("DIST_KEY", "shared"))
    });
    let line = |rank, local| {
        format!("{rank}/3 sum 6 local {local} device Some({local}) seed 0 job Some(\"j\")")
    };
    assert_eq!(first.finish().assert_success().sorted_lines(), [line(0, 0), line(1, 1)]);
    assert_eq!(second.finish().assert_success().sorted_lines(), [line(2, 0)]);
}

#[test]
fn every_node_reports_the_same_root_cause() {
    let folder = folder();
    for node in start(&folder, &[2, 2], "", r#"RUST_BACKTRACE=0 exec "$0" supervised-fault panic"#)
    {
        let node = node.finish();
        let report = report(node.assert_code(101));
        assert!(report.starts_with("rank 2 (pid ") && report.contains("node 1"), "{node}");
        assert!(report.contains("| the loss is NaN"), "{node}");
    }
}

#[test]
fn a_failure_on_one_node_restarts_all() {
    let body = r#"case $TORCHELASTIC_RESTART_COUNT$DIST_RANK in
        01) exit 5;; 0*) exec sleep 1000;; *) exec "$0" become-init;; esac"#;
    let folder = folder();
    for node in start(&folder, &[1, 1, 1], "--max-restarts 1", body) {
        node.finish().assert_success().assert_stdout("/3 sum 6").assert_stderr("restart 1 of 1");
    }
}

#[test]
fn a_signal_for_one_node_ends_all() {
    // A rank that waits for the signalled one fails before its own supervisor hears of the signal.
    for body in [r#"exec "$0" idle"#, r#"exec "$0" supervised-stuck"#] {
        let folder = folder();
        let nodes = start(&folder, &[1, 1], "--max-restarts 1", body);
        nodes.iter().for_each(|node| _ = ready(node, 1));
        nodes[1].signal(Signal::TERM);
        for node in nodes {
            assert_eq!(report(node.finish().assert_code(143)), "the job was ended by SIGTERM\n");
        }
    }
}

#[test]
fn a_killed_supervisor_ends_the_other_nodes_ranks() {
    for killed in 0..2 {
        let folder = folder();
        let mut nodes = start(&folder, &[1, 1], "", r#"exec "$0" idle"#);
        let pids: Vec<_> = nodes.iter().map(|node| ready(node, 1)[0]).collect();
        nodes[killed].signal(Signal::KILL);
        let survivor = nodes.remove(1 - killed);
        survivor.wait_for_line(&format!("the supervisor of node {killed} is missing"));
        assert!(!is_alive(pids[1 - killed]));
        survivor.finish().assert_code(1);
    }
}

#[test]
fn a_node_that_never_comes_is_named() {
    let folder = folder();
    let mut alone = script("-n 1 --nodes 2 --node-rank 0", "echo started");
    let job = run(alone.env("DIST_RENDEZVOUS", folder.path()).env("DIST_INIT_TIMEOUT", "1"));
    assert_eq!(job.assert_code(1).assert_stderr("node 1 is missing").stdout, "");
}

/// `distworld run INNER` as each of the two tasks of an outer `distworld run`.
fn nested(inner: &str) -> Command {
    let mut command = distworld();
    command.args(["run", "-n", "2"]).arg(distworld_path()).arg("run").args(inner.split(' '));
    command.arg(rank_path()).arg("become-init");
    command
}

#[test]
fn the_tasks_of_an_outer_launcher_become_nodes() {
    assert_eq!(run(&mut nested("-n 2")).assert_success().stdout.matches("/4 sum 10 ").count(), 4);
}

#[test]
fn separate_worlds_must_be_asked_for() {
    let job = run(&mut nested("-n 2 --nodes 1"));
    assert_eq!(job.assert_success().stdout.matches("/2 sum 3 ").count(), 4);
}

#[test]
fn an_outer_launcher_with_no_way_to_meet_is_refused() {
    let job = run(script("-n 2", "echo started").env("RANK", "1").env("WORLD_SIZE", "2"));
    assert_eq!(job.assert_code(1).assert_stderr("MASTER_ADDR").stdout, "");
}
