//! The secrecy of a job's key.

use dist_tests::errors::Expected;
use dist_tests::layout::Layout;
use dist_tests::unsupervised::commands;
use dist_tests::{Process, distworld_path, finish_all, rank_path, run, spawn_all, supervised};

const KEY: &str = "correct-horse-battery-staple";

#[test]
fn ranks_with_different_keys_say_so_and_show_neither() {
    let folder = tempfile::tempdir().unwrap();
    for is_in_folder in [false, true] {
        let mut commands = commands("faults", Layout::Tcp, 3);
        for (command, key) in commands.iter_mut().zip([KEY, KEY, "the-wrong-staple"]) {
            command.envs([
                ("DIST_KEY", key),
                ("DIST_INIT_TIMEOUT", if is_in_folder { "50" } else { "5" }),
            ]);
            command.envs(is_in_folder.then_some(("DIST_RENDEZVOUS", folder.path())));
        }
        for rank in finish_all(spawn_all(&mut commands)) {
            rank.assert_code(1).assert_error(&Expected::default().mentioning("DIST_KEY"));
            assert!(!rank.stderr.contains("staple"), "{rank}");
        }
    }
}

#[test]
fn the_key_is_in_no_argument_log_or_debug_output() {
    // The supervisor's own secret, as a rank is given it.
    let job = Process::spawn(
        supervised("-n 2")
            .args(["sh", "-c", r#"echo "key $DIST_KEY"; exec "$0" idle"#])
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
        let mut supervisor = supervised("-n 2");
        supervisor.args(["sh", "-c", r#"echo "key $DIST_KEY" >&2; exec "$@""#, "sh"]);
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
