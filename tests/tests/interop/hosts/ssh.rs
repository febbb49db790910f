//! `distworld run --hosts`, through a real sshd on each of two hosts. The launcher is on a third.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use dist_tests::hosts::Network;
use dist_tests::joining::assert_sums;
use dist_tests::shrink::ready_pid;
use dist_tests::{
    Process, Signal, command, distworld_path, eventually, is_alive, is_stopped, rank_path, run,
    send_signal,
};
use tempfile::TempDir;

use crate::peers::{need, system_path};

/// Hosts 0 and 1 are `a` and `b`, names that only ssh's configuration knows.
struct Cluster {
    _servers: [Process; 2],
    network: Network,
    folder: TempDir,
}

impl Cluster {
    fn new() -> Option<Self> {
        let (sshd, network) = (system_path("../sbin/sshd")?, Network::new(3)?);
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
        let (key, client) = (path("key"), path("ssh_config"));
        run(command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]))
            .assert_success();
        let config = format!(
            "Host a\nHostName 10.77.0.1\nHost b\nHostName 10.77.0.2\nHost *\nIdentityFile {key}\n\
             StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\nBatchMode yes\n"
        );
        fs::write(&client, config).unwrap();
        network.host(2).run(&["mount", "--bind", &client, "/etc/ssh/ssh_config"]);
        let servers = [0, 1].map(|host| {
            network.host(host).run(&["sh", "-c", "mount -t tmpfs tmpfs /run && mkdir /run/sshd"]);
            let mut server = network.host(host).command(&sshd);
            server.args(["-D", "-e", "-f", "/dev/null", "-h", &key, "-o", "StrictModes=no"]);
            // With another home, no script of this machine's user runs at a login.
            server.args([
                "-o",
                &format!("AuthorizedKeysFile={key}.pub"),
                "-o",
                &format!("SetEnv=HOME={}", path("")),
            ]);
            let server = Process::spawn(&mut server);
            server.wait_for_line("listening on 0.0.0.0");
            server
        });
        Some(Self { _servers: servers, network, folder })
    }

    /// `distworld run FLAGS --`.
    fn run(&self, flags: &str) -> Command {
        let mut distworld = self.network.host(2).command("env");
        distworld.arg("-C").arg(self.folder.path()).arg(distworld_path());
        distworld.arg("run").args(flags.split(' ')).arg("--");
        distworld
    }

    fn scenario(&self, flags: &str, scenario: &[&str]) -> Command {
        let mut distworld = self.run(flags);
        distworld.arg(rank_path()).args(scenario);
        distworld
    }

    /// Puts a shell script in the place of the `distworld` program on host `b`.
    fn replace_program(&self, script: &str) {
        let path = self.folder.path().join("other");
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        self.network.host(1).run(&[
            "mount",
            "--bind",
            path.to_str().unwrap(),
            distworld_path().to_str().unwrap(),
        ]);
    }
}

#[test]
fn encrypting_needs_no_key_of_the_users() {
    let cluster = need!(Cluster::new());
    let mut job = cluster.run("--hosts a,b -n 2");
    job.args(["sh", "-c", r#"[ "$DIST_ENCRYPT" = on ] && exec "$0" join-sum"#]).arg(rank_path());
    assert_sums(&run(job.env("DIST_ENCRYPT", "on")).assert_success().stdout, 4, 1);
}

#[test]
fn the_hosts_ranks_form_one_world() {
    let cluster = need!(Cluster::new());
    fs::write(cluster.folder.path().join("hosts"), "a slots=2\r\nb\r\n").unwrap();
    fs::write(cluster.folder.path().join(".bashrc"), "printf 'Welcome\\nno line end'").unwrap();
    for (flags, size) in [
        ("--hosts a,b -n 2", 4),
        ("--hostfile hosts", 3),
        ("--hostfile hosts -n 1", 2),
        ("--hosts b:2", 2),
    ] {
        let job = run(&mut cluster.scenario(flags, &["join-sum"]));
        assert_sums(&job.assert_success().stdout, size, 1);
        assert_eq!((job.stdout.lines().count(), job.stderr.as_str()), (size, ""), "{job}");
    }
}

#[test]
fn the_folder_the_arguments_the_variables_and_the_input_arrive_as_they_are() {
    const ODD: &[u8] = b"it's \"$(exit 3)\" `x` * ;\n\\ \xff";
    let (cluster, odd) = (need!(Cluster::new()), OsStr::from_bytes(ODD));
    let folder = cluster.folder.path().join(odd);
    fs::create_dir(&folder).unwrap();
    let mut job = cluster.network.host(2).command("env");
    job.arg("-C")
        .arg(&folder)
        .arg(distworld_path())
        .env("CHOSEN", odd)
        .env("OTHER", "x")
        .env("DIST_SEED", "7");
    job.args(["run", "--hosts", "a,b", "--env", "CHOSEN", "--env", "SET=a=b", "--", "sh", "-c"]);
    job.arg(r#"{ printf '%s|' "$0" "$1" "$CHOSEN" "$SET" "$OTHER" $DIST_SEED $(hostname); cat; } > $RANK"#);
    let mut job = Process::spawn(job.arg(odd).arg("").stdin(Stdio::piped()));
    let input = ODD.repeat(20_000);
    job.stdin().write_all(&input).unwrap();
    job.finish().assert_success();
    for (rank, input) in [(0, &input[..]), (1, &[])] {
        let expected = [ODD, b"||", ODD, format!("|a=b||7|host{rank}|").as_bytes(), input].concat();
        assert!(fs::read(folder.join(rank.to_string())).unwrap() == expected, "rank {rank}");
    }
}

#[test]
fn a_failure_is_reported_once_with_its_exit_code() {
    let cluster = need!(Cluster::new());
    let job =
        run(&mut cluster
            .scenario("--hosts a,b -n 2 --max-restarts 1", &["supervised-fault", "panic"]));
    assert_eq!(job.assert_code(101).stderr.matches("distworld: rank 2 (").count(), 2, "{job}");
    job.assert_stderr("host1").assert_stderr("restart 1 of 1");
}

#[test]
fn lines_stay_whole_and_a_reader_that_leaves_ends_the_job() {
    let cluster = need!(Cluster::new());
    let job = run(cluster.run("--hosts a,b").args([
        "sh",
        "-c",
        "yes rank-$RANK-says-this | head -n 50000",
    ]));
    let count = |line| job.assert_success().stdout.lines().filter(|&it| it == line).count();
    assert_eq!([count("rank-0-says-this"), count("rank-1-says-this")], [50_000; 2]);

    let (distworld, mut piped) = (cluster.run("--hosts a,b"), command("bash"));
    piped.args(["-c", r#"set -o pipefail; "$0" "$@" yes | head -n 1"#]);
    let job = run(piped.arg(distworld.get_program()).args(distworld.get_args()));
    assert_eq!((job.assert_code(141).stdout.as_str(), job.stderr.as_str()), ("y\n", ""));
}

#[test]
fn signals_reach_every_rank_even_behind_input_that_nobody_reads() {
    let cluster = need!(Cluster::new());
    let mut job = cluster.scenario("--hosts a,b --grace 0.5", &["supervised-signals"]);
    let job = Process::spawn(job.stdin(fs::File::open("/dev/zero").unwrap()));
    let ranks = job.wait_for_pids("ready", 2);
    job.signal(Signal::USR1);
    job.wait_for_lines("got SIGUSR1", 2);
    job.signal(Signal::TSTP);
    eventually("the job to stop", || ranks.iter().chain([&job.pid()]).all(|&pid| is_stopped(pid)));
    job.signal(Signal::CONT);
    eventually("the ranks to go on", || !ranks.iter().any(|&pid| is_stopped(pid)));
    // A terminal sends Ctrl-C to ssh too.
    job.alive().into_iter().for_each(|pid| send_signal(pid, Signal::INT));
    job.finish()
        .assert_code(130)
        .assert_stdout("rank 0 got SIGINT")
        .assert_stdout("rank 1 got SIGINT");
}

#[test]
fn no_rank_outlives_a_killed_launcher_and_no_command_line_has_the_key() {
    let cluster = need!(Cluster::new());
    let mut job = cluster.run("--hosts a,b -n 2");
    job.args([
        "sh",
        "-c",
        r#"trap '' TERM HUP; echo "key $DIST_KEY"; echo ready $$; exec sleep 100"#,
    ]);
    let job = Process::spawn(job.stdin(fs::File::open("/dev/zero").unwrap()));
    let ranks = job.wait_for_pids("ready", 4);
    let key = job.wait_for_line("key ").replace("key ", "");
    let commands = run(command("ps").args(["-eww", "-o", "args"]));
    assert!(key.len() >= 32 && !commands.assert_stdout("ssh-node").stdout.contains(&key));
    job.signal(Signal::KILL);
    eventually("the ranks to end", || !ranks.iter().any(|&pid| is_alive(pid)));
    job.wait_for_no_survivors();
}

#[test]
fn a_lost_host_ends_the_job_unless_enough_ranks_are_left() {
    let cluster = need!(Cluster::new());
    let lose_b = |flags, from: &[usize]| {
        let mut job = cluster.scenario(flags, &["survive", "2"]);
        let job = Process::spawn(job.env("DIST_PEER_TIMEOUT", "6"));
        job.wait_for_lines("is ready", 3);
        let _cut = cluster.network.cut(&[1], from, true);
        let (cut_off, job) = (ready_pid(&job, 2), job.finish());
        eventually("the rank that was cut off to end", || !is_alive(cut_off));
        job
    };
    // Host 2 is the launcher's, so in the second case the supervisors still reach each other.
    for from in [&[0, 2][..], &[2]] {
        let job = lose_b("--hosts a:2,b --min-ranks 2", from);
        job.assert_success().assert_stdout("1 of [0, 1]").assert_stderr("lost host b");
        lose_b("--hosts a:2,b", from).assert_failure().assert_stderr("lost host b");
    }
}

#[test]
fn a_host_that_cannot_take_part_is_named() {
    let cluster = need!(Cluster::new());
    let assert_named = |job: &mut Command, texts: &[&str]| {
        let job = run(job);
        texts.iter().for_each(|text| _ = job.assert_code(1).assert_stderr(text));
    };
    let job = || cluster.scenario("--hosts a,b --min-ranks 1", &["join-and-idle"]);
    assert_named(
        &mut cluster.scenario("--hosts a,10.77.0.3", &["idle"]),
        &["refused", "host 10.77.0.3: ssh could not"],
    );
    let cut = cluster.network.cut(&[1], &[2], true);
    assert_named(
        cluster.scenario("--hosts b", &["idle"]).env("DIST_INIT_TIMEOUT", "1"),
        &["host b: ssh did not get in"],
    );
    drop(cut);

    cluster.network.host(1).run(&["mount", "--bind", "/dev/null", rank_path().to_str().unwrap()]);
    assert_named(&mut job(), &["host b: cannot start", "as rank 1"]);
    let elsewhere = cluster.folder.path().join("sub/folder");
    fs::create_dir_all(&elsewhere).unwrap();
    cluster.network.host(1).run(&[
        "mount",
        "-t",
        "tmpfs",
        "tmpfs",
        elsewhere.parent().unwrap().to_str().unwrap(),
    ]);
    let mut there = cluster.network.host(2).command("env");
    there.arg("-C").arg(&elsewhere).arg(distworld_path()).args(["run", "--hosts", "a,b", "true"]);
    assert_named(&mut there, &["host b: cannot enter the working folder"]);
    cluster.replace_program("echo distworld node 99.0.0/1; read line");
    assert_named(&mut job(), &["host b: it has distworld 99.0.0/1"]);
}

#[test]
fn a_signal_ends_a_launcher_whose_output_nobody_reads() {
    let cluster = need!(Cluster::new());
    let (distworld, mut stalled) = (cluster.run("--hosts a --grace 0.1"), command("bash"));
    stalled.args([
        "-c",
        r#"exec "$0" "$@" sh -c 'yes & sleep 1; echo full > $PWD/full; wait' > >(exec sleep 100)"#,
    ]);
    let job = Process::spawn(stalled.arg(distworld.get_program()).args(distworld.get_args()));
    eventually("the output to back up", || cluster.folder.path().join("full").exists());
    job.signal(Signal::TERM);
    job.finish().assert_code(143);
}

/// Both reach the store on loopback, and yet they are not on one host.
#[test]
fn ranks_can_meet_through_a_tunnel() {
    let cluster = need!(Cluster::new());
    let mut tunnel = cluster.network.host(2).command("ssh");
    let _tunnel = Process::spawn(tunnel.args(["-N", "-L", "29400:127.0.0.1:29400", "a"]));
    let mut ranks = cluster.network.ranks(&[0, 2]);
    ranks.iter_mut().for_each(|rank| _ = rank.env("DIST_RENDEZVOUS", "127.0.0.1:29400"));
    super::check(ranks, &["calls-traffic", "all_reduce", "1000"], "tcp");
}
