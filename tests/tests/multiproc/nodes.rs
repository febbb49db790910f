//! Launchers that start one process on each node. The variables are theirs, and the nodes are all here.

use std::process::Command;

use dist_tests::joining::free_port;
use dist_tests::{Process, distworld_run, finish_all, rank, run};

/// The variables of each launcher, with `@` for the node's index and `#` for their number.
fn launchers() -> [String; 5] {
    let [a, b, c, d] = [(); 4].map(|()| free_port());
    [
        format!("JOB_COMPLETION_INDEX=@ DIST_WORLD=# DIST_RENDEZVOUS=localhost:{a}"),
        format!("PET_NODE_RANK=@ PET_NNODES=# PET_MASTER_ADDR=localhost PET_MASTER_PORT={b}"),
        format!(
            "SM_CURRENT_HOST_RANK=@ SM_HOST_COUNT=# SM_MASTER_ADDR=localhost SM_MASTER_PORT={c}"
        ),
        // A group is known by its leader's name alone, which here is every group's.
        format!("LWS_WORKER_INDEX=@ LWS_GROUP_SIZE=# LWS_LEADER_ADDRESS=localhost DIST_JOB_ID={d}"),
        format!("SKYPILOT_NODE_RANK=@ SKYPILOT_NODE_IPS=* SKYPILOT_TASK_ID=task{d}"),
    ]
}

/// All that the nodes print. None may fail or warn.
#[track_caller]
fn on_nodes(nodes: usize, variables: &str, command: impl Fn() -> Command) -> String {
    let start = |node: usize| {
        let words = variables.replace('@', &node.to_string()).replace('#', &nodes.to_string());
        let pairs = words.split(' ').filter_map(|word| word.split_once('='));
        let pairs =
            pairs.map(|(name, value)| (name, value.replace('*', &"127.0.0.1\n".repeat(nodes))));
        Process::spawn(command().envs(pairs))
    };
    let finished = finish_all(Vec::from_iter((0..nodes).map(start)));
    finished.iter().for_each(|node| assert_eq!(node.assert_success().stderr, "", "{node}"));
    finished.into_iter().map(|node| node.stdout).collect()
}

fn with_args(mut command: Command, args: &[&str]) -> Command {
    command.args(args);
    command
}

#[test]
fn a_process_that_calls_init_is_a_rank() {
    for variables in launchers() {
        let output = on_nodes(3, &variables, || rank("become-init"));
        assert_eq!(output.matches("/3 sum 6 local 0").count(), 3, "{variables}: {output}");
    }
}

#[test]
fn supervisors_and_self_spawning_programs_make_one_world_of_all_their_ranks() {
    let supervisor = || with_args(distworld_run(2), &["become-init"]);
    let self_spawning = || with_args(rank("become-launch"), &["ranks=2"]);
    for variables in launchers() {
        for (nodes, world) in [(2, "/4 sum 10"), (1, "/2 sum 3")] {
            for output in [
                on_nodes(nodes, &variables, supervisor),
                on_nodes(nodes, &variables, self_spawning),
            ] {
                assert_eq!(output.matches(world).count(), 2 * nodes, "{variables}: {output}");
            }
        }
    }
}

#[test]
fn a_node_that_cannot_learn_its_place_is_refused_or_warned() {
    for mut command in
        [rank("become-init"), rank("become-launch"), with_args(distworld_run(2), &["become-init"])]
    {
        let job = run(command.env("JOB_COMPLETION_INDEX", "1"));
        assert_eq!(
            job.assert_success().stderr.matches("warning: JOB_COMPLETION_INDEX").count(),
            1,
            "{job}"
        );
        let job = run(command.env("PET_NNODES", "2"));
        job.assert_failure().assert_stderr("PET_NNODES").assert_stderr("DIST_LAUNCHER=none");
        assert_eq!(run(command.env("DIST_LAUNCHER", "none")).assert_success().stderr, "");
    }
}
