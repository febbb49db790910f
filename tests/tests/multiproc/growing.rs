//! Processes that join a running job, on loopback.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use dist_tests::errors::kind;
use dist_tests::joining::{free_port, rank_vars};
use dist_tests::{Process, Signal, command, finish_all, rank_path, run, supervised, wait_all};

const KEY: &str = "the key of a test job";

fn rank(scenario: &str) -> Command {
    let mut rank = command(rank_path());
    rank.args(scenario.split(' '));
    rank
}

/// Where a job listens.
struct Job(String);

impl Job {
    fn new() -> Self {
        Self(format!("127.0.0.1:{}", free_port()))
    }

    /// Its first ranks, which no supervisor watches.
    fn start(&self, size: usize, scenario: &str, vars: &[(&str, &str)]) -> Vec<Process> {
        let store = format!("tcp://127.0.0.1:{}", free_port());
        let start = |number| {
            let mut member = rank(scenario);
            member
                .envs(rank_vars(number, size, &store))
                .envs([("DIST_KEY", KEY), ("DIST_LISTEN", &self.0)]);
            Process::spawn(member.envs(vars.iter().copied()).stdin(Stdio::piped()))
        };
        (0..size).map(start).collect()
    }

    fn newcomer(&self, mut command: Command) -> Command {
        command.envs([("DIST_KEY", KEY), ("DIST_JOIN", &self.0)]).stdin(Stdio::piped());
        command
    }

    fn join(&self, scenario: &str) -> Process {
        Process::spawn(&mut self.newcomer(rank(scenario)))
    }
}

/// Ends the job through its first process, and panics unless all finish.
#[track_caller]
fn finish(processes: impl IntoIterator<Item = Process>) -> Vec<dist_tests::Finished> {
    let mut processes = Vec::from_iter(processes);
    drop(processes[0].stdin());
    let finished = finish_all(processes);
    finished.iter().for_each(|it| _ = it.assert_success().assert_stdout("finished"));
    finished
}

#[test]
fn newcomers_are_ranked_last_and_take_the_jobs_settings() {
    for (backend, encrypt) in [("any", "off"), ("tcp", "on")] {
        let (job, identity) = (Job::new(), [("DIST_JOB_ID", "first"), ("DIST_SEED", "7")]);
        // One may start before the job does, and have dead addresses in its list.
        let mut early = job.newcomer(rank("grow 10"));
        early
            .env("DIST_JOIN", format!("localhost:{}, {},", free_port(), job.0))
            .env("DIST_SEED", "8");
        let early = Process::spawn(&mut early);
        let settings = [("DIST_BACKEND", backend), ("DIST_ENCRYPT", encrypt)];
        let mut all = job.start(2, "grow 0", &[identity, settings].concat());
        early.wait_for_line(r#"rank 2 of 3; newcomer true; job Some("first"); seed 7"#);
        all[0].wait_for_line("newcomer false");
        all.push(early);
        wait_all(&all, "world 1: [0, 1, 10]");

        let mut host = job.newcomer(supervised("-n 3"));
        all.push(Process::spawn(host.arg(rank_path()).args(["grow", "20"])));
        wait_all(&all, "world 2: [0, 1, 10, 20, 20, 20]");
        let last = all[3].wait_for_line("rank 5 of 6");
        assert!(last.contains(r#"job Some("first"); seed 7"#), "{last}");
        finish(all);
    }
}

#[test]
fn one_grow_admits_all_who_wait_even_to_a_world_of_one() {
    let job = Job::new();
    let mut alone = rank("grow 0");
    let alone = Process::spawn(
        alone.envs([("DIST_KEY", KEY), ("DIST_LISTEN", &job.0)]).stdin(Stdio::piped()),
    );
    let newcomers = Vec::from_iter((0..5).map(|_| job.join("grow 9")));
    wait_all(newcomers.iter().chain([&alone]), "[0, 9, 9, 9, 9, 9]");
    finish([alone].into_iter().chain(newcomers));
}

#[test]
fn the_port_passes_from_rank_to_rank_until_no_first_one_is_left() {
    let job = Job::new();
    let mut all = job.start(2, "grow 0", &[]);
    wait_all(&all, "world 0");
    for (name, names) in [(2, "[1, 2]"), (3, "[2, 3]"), (4, "[3, 4]")] {
        all.remove(0).signal(Signal::KILL);
        all.push(job.join(&format!("grow {name}")));
        wait_all(&all, names);
    }
    finish(all);
}

#[test]
fn a_supervised_job_takes_newcomers_with_the_users_key() {
    let (job, mut first) = (Job::new(), supervised("-n 2"));
    first.arg(rank_path()).args(["grow", "0"]).env("DIST_LISTEN", &job.0).stdin(Stdio::piped());
    run(&mut first).assert_failure().assert_stderr("DIST_LISTEN needs DIST_KEY");
    let (first, newcomer) = (Process::spawn(first.env("DIST_KEY", KEY)), job.join("grow 9"));
    wait_all([&first, &newcomer], "world 1: [0, 1, 9]");
    finish([first, newcomer]);
}

#[test]
fn a_refusal_gives_its_cause_and_does_not_disturb_the_job() {
    let job = Job::new();
    let members = job.start(2, "grow 0", &[("DIST_JOB_ID", "first")]);
    wait_all(&members, "world 0");
    for (name, value, cause) in [
        ("DIST_KEY", "another", "has another DIST_KEY"),
        ("DIST_JOB_ID", "second", r#"its job is "first", and DIST_JOB_ID asks for "second""#),
        ("DIST_ENCRYPT", "on", "its job has DIST_ENCRYPT=off"),
    ] {
        let refused = run(job.newcomer(rank("grow 9")).env(name, value));
        refused
            .assert_code(1)
            .assert_error(&kind("NotAdmitted").mentioning(cause).mentioning(&job.0));
    }
    // An address of the documentation's range, which no host has.
    let misplaced = run(job.newcomer(rank("grow 9")).env("DIST_LISTEN", "192.0.2.1:29600"));
    misplaced.assert_error(&kind("System").mentioning("DIST_LISTEN"));
    let keyless = run(job.newcomer(rank("grow 9")).env_remove("DIST_KEY"));
    keyless.assert_error(&kind("NotAdmitted").mentioning("DIST_KEY"));
    let second = finish_all(job.start(1, "grow 0", &[])).remove(0);
    second.assert_error(&kind("System").mentioning("DIST_LISTEN").mentioning(&job.0));
    for member in finish(members) {
        assert!(member.errors().is_empty() && !member.stdout.contains("world 1"), "{member}");
    }
}

#[test]
fn another_version_another_service_and_no_job_are_told_apart() {
    for (greeting, cause) in [
        (&b"dist\x01\x40\0\0"[..], "another version of distworld"),
        (b"SSH-2.0-OpenSSH\r\n", "no listener of distworld"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let job = Job(listener.local_addr().unwrap().to_string());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ = (stream.write(greeting), stream.read(&mut [0; 8]));
            }
        });
        let refused = run(job.newcomer(rank("grow 9")).env("DIST_INIT_TIMEOUT", "2"));
        refused.assert_error(&kind("NotAdmitted").mentioning(cause));
    }
    let (job, brief) = (Job::new(), [("DIST_INIT_TIMEOUT", "2")]);
    let alone = run(job.newcomer(rank("grow 9")).envs(brief));
    alone.assert_error(&kind("NotAdmitted").mentioning("no member answered").mentioning("refused"));
    let full = job.start(1, "elastic 1 1", &[]);
    wait_all(&full, "stepping on 1");
    let spare = run(job.newcomer(rank("elastic 1 1")).envs(brief));
    spare.assert_error(&kind("NotAdmitted").mentioning("must call `grow`"));
    finish(full);
}

#[cfg(target_os = "linux")]
#[test]
fn strangers_hold_few_descriptors_and_keep_nobody_out() {
    let job = Job::new();
    let mut all = job.start(1, "grow 0", &[]);
    wait_all(&all, "world 0");
    let descriptors = |pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let before = descriptors(all[0].pid());
    let stranger = |index: usize| {
        let (mut stream, mut mark) = (std::net::TcpStream::connect(&job.0).unwrap(), [0; 8]);
        stream.read_exact(&mut mark).unwrap();
        let sent = [&[][..], &mark, &[mark, [0xff; 8]].concat(), b"GET / HTTP/1.1\r\n\r\n"]
            [index % 4]
            .to_vec();
        let _ = stream.write(&sent);
        stream
    };
    let strangers = Vec::from_iter((0..400).map(stranger));
    assert!(descriptors(all[0].pid()) <= before + 65);
    all.push(job.join("grow 9"));
    wait_all(&all, "world 1: [0, 9]");
    drop(strangers);
    finish(all);
}

#[cfg(target_os = "linux")]
#[test]
fn the_limit_on_open_files_grows_with_the_job() {
    let (job, mut first) = (Job::new(), command("sh"));
    first.args(["-c", r#"ulimit -Sn 128; exec "$0" grow 0"#]).arg(rank_path());
    first.envs([("DIST_KEY", KEY), ("DIST_LISTEN", &job.0)]).stdin(Stdio::piped());
    let mut all = vec![Process::spawn(&mut first)];
    let [of_two, of_three] = ["world 1", "world 2"].map(|world| {
        all.push(job.join("grow 9"));
        wait_all(&all, world);
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", all[0].pid())).unwrap();
        let mut soft_and_hard = limits.split_once("Max open files").unwrap().1.split_whitespace();
        soft_and_hard.next().unwrap().parse::<usize>().unwrap()
    });
    assert!(128 < of_two && of_two < of_three, "{of_two}, and then {of_three}");
    finish(all);
}

#[test]
fn a_spare_that_has_died_or_stopped_is_passed_over_for_the_next() {
    let job = Job::new();
    let mut all = job.start(2, "elastic 1 2", &[]);
    wait_all(&all, "stepping on 2");
    let spare = || {
        let spare = Process::spawn(job.newcomer(rank("elastic 1 2")).env("DIST_LOG", "debug"));
        spare.wait_for_line("waiting to be admitted");
        spare
    };
    let [killed, stopped, sound] = [(); 3].map(|()| spare());
    killed.signal(Signal::KILL);
    stopped.signal(Signal::STOP);
    all.pop().unwrap().signal(Signal::KILL);
    sound.wait_for_line("stepping on 2");

    // It finds its ticket gone, and asks again.
    stopped.signal(Signal::CONT);
    sound.signal(Signal::KILL);
    stopped.wait_for_line("stepping on 2");
    all.push(stopped);
    finish(all);
}

/// No timeout could end a wait here before the test's own deadline.
#[test]
fn a_rank_that_is_warned_leaves_at_the_end_of_a_step() {
    let job = Job::new();
    let mut all = job.start(3, "elastic 1 9", &[("DIST_PEER_TIMEOUT", "600")]);
    wait_all(&all, "stepping on 3");
    all[0].signal(Signal::USR1);
    all.remove(0).finish().assert_success().assert_stdout("left after step");
    wait_all(&all, "stepping on 2");
    all.push(job.join("elastic 1 9"));
    all[2].wait_for_line("stepping on 3");

    all.iter().for_each(|process| process.signal(Signal::USR1));
    for left in finish_all(all) {
        assert!(left.assert_success().assert_stdout("left after step").stderr.is_empty(), "{left}");
    }
}

#[test]
fn a_leave_that_meets_a_failure_replaces_both_ranks() {
    let mut job = supervised("-n 4 --min-ranks 1");
    let job = run(job.arg(rank_path()).arg("elastic-leave-and-loss"));
    let expected = [
        "0 of 4 are new",
        "2 of 4 are new",
        "finished",
        "finished",
        "finished",
        "finished",
        "left",
    ];
    assert_eq!(job.assert_success().sorted_lines(), expected, "{job}");
}

#[test]
fn too_few_ranks_wait_for_newcomers_but_not_for_ever() {
    let job = Job::new();
    let mut all = job.start(1, "elastic 2 3", &[]);
    wait_all(&all, "joined");
    all.push(job.join("elastic 2 3"));
    wait_all(&all, "stepping on 2");
    assert!(!finish(all)[0].stdout.contains("stepping on 1"));

    let hopeless = finish_all(job.start(1, "elastic 2 3", &[("DIST_INIT_TIMEOUT", "1")])).remove(0);
    hopeless.assert_code(1).assert_stderr("has 1 rank(s) and needs 2, and too few have joined");
    run(&mut rank("elastic 2 3")).assert_code(1).assert_stderr("none can join without DIST_LISTEN");
    run(&mut rank("elastic 3 2")).assert_error(&kind("InvalidArgument"));
}
