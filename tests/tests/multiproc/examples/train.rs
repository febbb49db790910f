//! The `train` example, run as a user runs it.

use std::path::Path;
use std::process::Command;

use dist_tests::{Finished, command, example_path, run, supervised};

/// A run short enough for a debug build.
const SHORT: [&str; 4] = ["--steps", "10", "--batch", "10"];

fn train(ranks: usize) -> Command {
    let mut train = command(example_path("train"));
    train.args(SHORT).args(["-n", &ranks.to_string()]);
    train
}

/// The word after each `label` on standard output.
fn values<'a>(finished: &'a Finished, label: &str) -> Vec<&'a str> {
    finished.assert_success().assert_stdout(label);
    let rests = finished.stdout.lines().filter_map(|line| Some(line.split_once(label)?.1));
    rests.filter_map(|rest| rest.split_whitespace().next()).collect()
}

fn hash(finished: &Finished) -> String {
    values(finished, "weights hash").concat()
}

fn losses(finished: &Finished) -> Vec<f64> {
    values(finished, "  loss ").iter().map(|loss| loss.parse().unwrap()).collect()
}

#[test]
fn both_transports_learn_the_same_weights() {
    let hashes = ["shm", "tcp"].map(|backend| {
        let finished = run(train(3).env("DIST_BACKEND", backend));
        finished.assert_stdout(&format!("transport {backend}")).assert_stdout("equal on all 3");
        let losses = losses(&finished);
        assert!(losses[losses.len() - 1] < losses[0] - 1.0, "the loss did not fall: {finished}");
        hash(&finished)
    });
    assert_eq!(hashes[0], hashes[1]);
    assert_ne!(hashes[0], hash(&run(train(3).args(["--seed", "1"]))));
}

#[test]
fn the_weights_depend_on_the_shards_and_not_on_the_ranks() {
    let hashes = [1, 2, 3, 5, 8].map(|ranks| hash(&run(&mut train(ranks))));
    assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
    assert_ne!(hashes[0], hash(&run(train(2).args(["--shards", "3"]))));
}

#[test]
fn a_blank_address_to_grow_by_does_not_lower_the_least_number_of_ranks() {
    let mut job = train(3);
    job.args(["--kill-at", "4", "--min-ranks", "3"]).env("DIST_LISTEN", "").env("DIST_JOIN", " ");
    run(&mut job).assert_code(137);
}

#[test]
fn the_weights_survive_a_killed_rank_and_its_replacement() {
    let undisturbed = hash(&run(&mut train(1)));
    for backend in ["shm", "tcp"] {
        for (replace, ranks) in [(None, 3), (Some("--replace"), 4)] {
            let finished =
                run(train(4).args(["--kill-at", "4"]).args(replace).env("DIST_BACKEND", backend));
            finished
                .assert_stdout("rank 0 on")
                .assert_stdout(&format!("8 shard(s) on {ranks} rank(s)"));
            finished
                .assert_stdout("going on from step")
                .assert_stdout(&format!("equal on all {ranks}"));
            assert_eq!(hash(&finished), undisturbed);
        }
    }
}

#[test]
fn a_launcher_gives_the_same_weights_as_self_spawn() {
    let launched = run(supervised("-n 2").arg(example_path("train")).args(SHORT));
    assert_eq!(hash(&launched), hash(&run(&mut train(2))));
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let texts = ["one fish\ntwo fish\n", "\u{feff}one fish\r\ntwo fish\r\n", "eleven byte"];
    let [clean, saved, shortest] = texts.map(|text| {
        let path = folder.path().join("my text.txt");
        std::fs::write(&path, text).unwrap();
        hash(&run(train(2).arg(path)))
    });
    assert_eq!(clean, saved);
    assert_ne!(clean, shortest);
}

#[test]
fn an_unusable_file_is_named_once_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let check = |path: &Path, cause: &str| {
        let finished = run(train(2).arg(path));
        finished
            .assert_code(1)
            .assert_stderr(&format!("cannot train on {}: {cause}", path.display()));
        let errors = finished.stderr.lines().filter(|line| line.starts_with("error:"));
        assert_eq!(errors.count(), 1, "{finished}");
    };
    let path = folder.path().join("text");
    check(&path, "No such file");
    check(folder.path(), "Is a directory");
    for (bytes, cause) in [
        (&b""[..], "it is empty"),
        (b"ten bytes.", "it is too short"),
        (b"\xff\xfes\0o\0m\0e\0 \0t\0e\0x\0t\0", "it is UTF-16"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        check(&path, cause);
    }
    std::fs::File::create(&path).unwrap().set_len(2 << 30).unwrap();
    check(&path, "it is larger than the limit");
}
