//! A running world spawns another.

use dist_tests::errors::{blame, kind};
use dist_tests::{
    Finished, Process, Signal, distworld_run, eventually, is_alive, rank, rank_path, run,
    send_signal,
};

#[track_caller]
fn assert_lines(job: &Finished, line: &str, times: usize) {
    assert_eq!(job.assert_success().sorted_lines(), vec![line; times], "{job}");
}

#[test]
fn a_world_of_one_spawns() {
    assert_lines(&run(rank("spawn").arg("1")), "parent of 1 over shm", 1);
    assert_lines(
        &run(rank("spawn").arg("3").env("DIST_BACKEND", "tcp")),
        "parent of 3 over tcp",
        1,
    );
}

#[test]
fn several_parents_spawn_over_either_transport() {
    for backend in ["shm", "tcp"] {
        let job = run(distworld_run(3).args(["spawn", "2"]).env("DIST_BACKEND", backend));
        assert_lines(&job, &format!("parent of 2 over {backend}"), 3);
    }
}

#[test]
fn the_halves_of_a_split_spawn_at_once() {
    assert_lines(&run(distworld_run(3).args(["spawn", "2", "split"])), "parent of 2 over shm", 3);
}

#[test]
fn children_spawn_in_turn() {
    assert_lines(&run(distworld_run(2).args(["spawn", "2", "nested"])), "parent of 2 over shm", 2);
}

#[test]
fn one_spawn_starts_several_commands_whose_statuses_can_be_read() {
    assert_lines(&run(&mut rank("spawn-commands")), "[-1, 3, 3, 0] [Some(3), Some(3), Some(0)]", 1);
}

#[test]
fn a_failed_spawn_gives_every_parent_one_error_and_leaves_them_usable() {
    let rank = rank_path().display().to_string();
    let one_is_odd =
        |odd: &str| format!("[ $DIST_RANK = 1 ] && {odd}; exec \"$0\" spawn-child '' 2>/dev/null");
    let (exits, stalls) = (one_is_odd("exit 0"), one_is_odd("sleep 100"));
    for (args, text) in [
        (&["2", "/no/such program"][..], "cannot start /no/such program as rank 0: No such file"),
        (&["0", &rank], "a count of at least 1"),
        (&["1", &rank, "exit", "7"], "exited with code 7 before it had joined"),
        (&["3", "sh", "-c", &exits, &rank], "child 1 (pid"),
        (&["3", "sh", "-c", &stalls, &rank], "child 1 (pid"),
    ] {
        let mut job = distworld_run(3);
        if args.contains(&&*stalls) {
            job.env("DIST_INIT_TIMEOUT", "6").env("DIST_OP_TIMEOUT", "4");
        }
        let job = run(job.arg("spawn-bad").args(args));
        assert_eq!(job.count_errors(&kind("Spawn").mentioning(text)), 3, "{job}");
        assert_lines(&job, job.sorted_lines()[0], 3);
    }
}

#[test]
fn a_lost_child_is_named_and_spares_the_parents() {
    for backend in ["shm", "tcp"] {
        let job =
            |how| run(distworld_run(2).args(["spawn-loss", how]).env("DIST_BACKEND", backend));
        let crashed = job("crash");
        // The children may report errors too, but only the parents receive.
        let died = blame("PeerDied", 1).with("operation", "recv").with("is_remote", true);
        assert_eq!(
            crashed.assert_success().count_errors(&died.mentioning("remote rank 1")),
            2,
            "{crashed}"
        );
        job("exit").assert_success().assert_error(&kind("PeerLeft").with("operation", "recv"));
        assert_lines(&job("abort"), "Some(9)", 1);
    }
}

fn idle_root_and_children(how: &str) -> (Process, Vec<u32>) {
    let root = Process::spawn(rank("spawn-guard").arg(how));
    let line = root.wait_for_line("children");
    (root, line.split_whitespace().skip(1).map(|pid| pid.parse().unwrap()).collect())
}

#[test]
fn children_die_with_a_killed_root() {
    let (root, children) = idle_root_and_children("attached");
    #[cfg(target_os = "linux")]
    for helper in root.alive().into_iter().filter(|&pid| pid != root.pid()) {
        let pages = || std::fs::read_to_string(format!("/proc/{helper}/statm")).unwrap();
        let resident = || pages().split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096;
        eventually("the root's memory is not kept", || resident() < 64 << 20);
    }
    root.signal(Signal::KILL);
    eventually("the children end", || !children.iter().any(|&pid| is_alive(pid)));
    root.wait_for_no_survivors();
}

#[test]
fn detached_children_outlive_a_killed_root() {
    let (root, children) = idle_root_and_children("detached");
    root.signal(Signal::KILL);
    eventually("all else ends", || root.alive().iter().all(|pid| children.contains(pid)));
    assert!(children.iter().all(|&pid| is_alive(pid)));
    children.into_iter().for_each(|pid| send_signal(pid, Signal::KILL));
}

#[test]
fn a_root_that_exits_leaves_no_orphan_and_says_so() {
    let root = Process::spawn(rank("spawn-guard").args(["attached", "exit"]));
    root.wait_for_no_survivors();
    root.finish().assert_success().assert_stderr("killing spawned children");
}

#[cfg(target_os = "linux")]
#[test]
fn a_thousand_spawns_leak_nothing() {
    for (ranks, backend, times) in [("2", "shm", "1200"), ("2", "tcp", "100"), ("1", "shm", "100")]
    {
        let mut job = dist_tests::command("sh");
        job.args(["-c", "ulimit -n 1024 && exec \"$@\"", "sh"]).arg(dist_tests::distworld_path());
        job.args(["run", "-n", ranks, "--"]).arg(rank_path()).args(["spawn-churn", times]);
        let job = Process::spawn(job.env("DIST_BACKEND", backend));
        job.deadline(std::time::Duration::from_secs(600)).finish().assert_success();
    }
}
