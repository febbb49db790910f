//! Connections to a running rank that are not from its job, and the secrecy of the job's key.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use dist_tests::unsupervised::{Job, Wiring, commands};
use dist_tests::{Process, distworld, distworld_path, rank_path, run};
use rustix::process::{Resource, Rlimit, setrlimit};

const KEY: &str = "correct-horse-battery-staple";

/// A column of the first row of a table in `/proc/net` that is a socket of `rank` and is `wanted`.
fn find_socket(
    rank: &Process,
    table: &str,
    inode: usize,
    wanted: fn(&[&str]) -> Option<String>,
) -> String {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap();
    let own: Vec<_> =
        descriptors.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok()).collect();
    let mut found = None;
    // The kernel can skip a row when the table changes under a reader.
    dist_tests::eventually("the rank's listener is listed", || {
        let table = std::fs::read(format!("/proc/net/{table}")).unwrap();
        found = String::from_utf8_lossy(&table).lines().find_map(|row| {
            let row: Vec<_> = row.split_whitespace().collect();
            own.contains(&format!("socket:[{}]", row.get(inode)?).into()).then(|| wanted(&row))?
        });
        found.is_some()
    });
    found.unwrap()
}

/// Where a rank that serves no store takes calls.
fn listeners(rank: &Process) -> ((Ipv4Addr, u16), SocketAddr) {
    let port = find_socket(rank, "tcp", 9, |row| (row[3] == "0A").then(|| row[1][9..].to_owned()));
    let door = find_socket(rank, "unix", 6, |row| {
        row.get(7)?.strip_prefix('@').filter(|name| name.ends_with(".door")).map(str::to_owned)
    });
    let port = u16::from_str_radix(&port, 16).unwrap();
    ((Ipv4Addr::LOCALHOST, port), SocketAddr::from_abstract_name(door).unwrap())
}

/// A job whose ranks may open 128 files each.
fn start_frugal(wiring: Wiring, scripts: &[&str]) -> Job {
    let mut commands = commands("faults", wiring, scripts.len());
    for command in &mut commands {
        let limit =
            || Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) })?);
        // SAFETY: `setrlimit` is one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(limit) };
    }
    Job::of(commands, &[], scripts)
}

#[test]
fn silent_callers_take_no_descriptor_that_a_rank_needs() {
    for wiring in Wiring::ALL {
        // Links open when first used, so this one is dialled with the strangers in place.
        let scripts =
            ["cue sum", "cue send:4 sum", "cue sum", "cue sum", "cue recv:1 sum", "cue sum"];
        let job = start_frugal(wiring, &scripts);
        let (port, door) = listeners(&job.ranks[1]);
        let call =
            |_| (TcpStream::connect(port).unwrap(), UnixStream::connect_addr(&door).unwrap());
        let silent: Vec<_> = (0..100).map(call).collect();
        silent[0].0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!((&silent[0].0).read(&mut [0]).unwrap(), 0, "the oldest is pushed out");
        let open = std::fs::read_dir(format!("/proc/{}/fd", job.ranks[1].pid())).unwrap().count();
        assert!(open < 80, "{open} descriptors are in use");
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    }
}

#[test]
fn a_program_that_uses_all_its_descriptors_for_a_while_keeps_its_job() {
    Wiring::each(|wiring| {
        let job = start_frugal(
            wiring,
            &["sum barrier sum", "sum hoard-files say cue free-files barrier sum"],
        );
        job.ranks[1].wait_for_line("reached");
        std::thread::sleep(Duration::from_millis(500));
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn garbled_callers_are_hung_up_on_and_learn_nothing() {
    fn answer(mut stream: impl Read + Write, bytes: &[u8]) -> Vec<u8> {
        let mut answer = Vec::new();
        // Hanging up on unread bytes is a reset.
        let ended = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut answer));
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
        answer
    }
    let noise: Vec<u8> =
        (0..100_000u32).map(|index| (index.wrapping_mul(index) >> 3) as u8).collect();
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let mut garbles =
        vec![b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0xff; 8], vec![0; 8], framed(&noise)];
    garbles.extend((1..8).map(|kind| framed(&[&[kind], &noise[..100]].concat())));

    Wiring::each(|wiring| {
        let job = Job::start(wiring, &[], &["sum", "sum", "cue sum"]);
        let ((port, door), limit) = (listeners(&job.ranks[1]), Some(Duration::from_secs(60)));
        let over_tcp = |bytes: &[u8]| {
            let stream = TcpStream::connect(port).unwrap();
            answer(stream.set_read_timeout(limit).map(|()| stream).unwrap(), bytes)
        };
        let locally = |bytes: &[u8]| {
            let stream = UnixStream::connect_addr(&door).unwrap();
            answer(stream.set_read_timeout(limit).map(|()| stream).unwrap(), bytes)
        };
        for garble in &garbles {
            assert_eq!((over_tcp(garble).len(), locally(garble).len()), (0, 0));
        }
        // The question of `distworld where` needs no key, so only the same user on this host may ask.
        let question = framed(&[0]);
        assert!(over_tcp(&question).is_empty() && !locally(&question).is_empty());
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn ranks_with_different_keys_say_so_and_show_neither() {
    let folder = tempfile::tempdir().unwrap();
    for is_in_folder in [false, true] {
        let mut commands = commands("faults", Wiring::Tcp, 3);
        for (command, key) in commands.iter_mut().zip([KEY, KEY, "the-wrong-staple"]) {
            command.envs([
                ("DIST_KEY", key),
                ("DIST_INIT_TIMEOUT", if is_in_folder { "50" } else { "5" }),
            ]);
            command.envs(is_in_folder.then_some(("DIST_RENDEZVOUS", folder.path())));
        }
        let ranks: Vec<_> = commands.iter_mut().map(Process::spawn).collect();
        for rank in ranks.into_iter().map(Process::finish) {
            rank.assert_code(1).assert_stderr("DIST_KEY");
            assert!(!rank.stderr.contains("staple"), "{rank}");
        }
    }
}

#[test]
fn the_key_is_in_no_argument_log_or_debug_output() {
    // The supervisor's own secret, as a rank is given it.
    let job = Process::spawn(
        distworld()
            .args(["run", "-n", "2", "--", "sh", "-c", r#"echo "key $DIST_KEY"; exec "$0" idle"#])
            .arg(rank_path()),
    );
    job.wait_for_lines("ready", 2);
    let secret = job.wait_for_line("key ")[4..].to_owned();
    assert!(secret.len() >= 32, "{job}");
    for pid in job.alive() {
        let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap();
        assert!(!String::from_utf8_lossy(&arguments).contains(&secret));
    }

    let programs = [
        (rank_path(), &["faults-debug"][..]),
        (distworld_path(), &["env"]),
        (distworld_path(), &["env", "--json"]),
        (distworld_path(), &["doctor"]),
    ];
    let as_numbers = format!("{:?}", &KEY.as_bytes()[..4]).replace(']', "");
    for (program, arguments) in programs {
        let mut supervisor = distworld();
        supervisor.args([
            "run",
            "-n",
            "2",
            "--",
            "sh",
            "-c",
            r#"echo "key $DIST_KEY" >&2; exec "$@""#,
            "sh",
        ]);
        let job = run(supervisor.arg(&program).args(arguments).env("DIST_KEY", KEY));
        let secret =
            job.assert_success().stderr.lines().find_map(|line| line.strip_prefix("key ")).unwrap();
        assert!(!job.stdout.is_empty() && !job.stdout.contains(secret), "{job}");
        assert_eq!(job.stderr.matches(secret).count(), 2, "{job}");

        let alone = run(dist_tests::command(&program).args(arguments).env("DIST_KEY", KEY));
        for output in [&job.stdout, &job.stderr, &alone.assert_success().stdout, &alone.stderr] {
            assert!(!output.contains(KEY) && !output.contains(&as_numbers), "{output}");
        }
    }
}
