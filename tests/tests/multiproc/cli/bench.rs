//! `distworld bench`: that it runs, checks and reports. No test here judges a speed.

use std::process::Command;

use dist_tests::{distworld, distworld_path, run, supervised};

fn bench(args: &str) -> Command {
    let mut bench = distworld();
    bench.args(["bench", "--batches", "1", "--calls", "3"]).args(args.split(' '));
    bench
}

/// The rows of a successful run's CSV, without the heading.
fn rows(command: &mut Command) -> Vec<Vec<String>> {
    let finished = run(command.arg("--csv"));
    finished.assert_success().assert_stdout("ranks,transport,bytes,microseconds,");
    finished.stdout.lines().skip(1).map(|row| row.split(',').map(String::from).collect()).collect()
}

#[test]
fn every_collective_is_checked_and_timed_on_both_transports() {
    for backend in ["shm", "tcp"] {
        for (collective, bus_factor) in [
            ("all_reduce", 4.0 / 3.0),
            ("barrier", 0.0),
            ("broadcast", 1.0),
            ("all_gather", 2.0),
            ("reduce_scatter", 2.0),
            ("all_to_all", 2.0),
            ("ping_pong", 1.0),
        ] {
            let mut bench = bench(&format!("-n 3 --sizes 1KiB --collective {collective}"));
            let rows = rows(bench.env("DIST_BACKEND", backend));
            let [row] = &rows[..] else { panic!("one size gave {rows:?}") };
            let bytes = if collective == "barrier" { "0" } else { "1024" };
            assert_eq!(row[..6], [collective, "f32", "tree", "3", backend, bytes]);
            let [micros, bus] = [6, 7].map(|column| row[column].parse::<f64>().unwrap());
            let expected = bus_factor * 1.024 / micros;
            assert!(micros > 0.0 && (bus - expected).abs() < 0.001 + 0.01 * expected, "{row:?}");
        }
    }
}

#[test]
fn the_table_lists_sizes_in_order() {
    let finished = run(&mut bench("--sizes 1k, 8,1KiB --dtype BF16 --order any --bind core"));
    finished.assert_success().assert_stdout("all_reduce, bf16, any order, 2 rank(s)");
    let sizes = finished.stdout.lines().skip(2).map(|row| row[..10].trim());
    assert_eq!(sizes.collect::<Vec<_>>(), ["8 B", "1 KiB"]);
}

#[test]
fn it_runs_as_the_ranks_of_a_launcher() {
    let mut launcher = supervised("-n 3");
    launcher.arg(distworld_path()).args(["bench", "--sizes=8", "--calls=3"]);
    let ranks: Vec<_> = rows(&mut launcher).into_iter().map(|row| row[3].clone()).collect();
    assert_eq!(ranks, ["3"]);
}

#[test]
fn memory_beyond_a_large_buffer_stays_under_32_mib() {
    for backend in ["shm", "tcp"] {
        let rows = rows(bench("-n 2 --sizes 72MiB --dtype i64").env("DIST_BACKEND", backend));
        let extra: usize = rows[0][8].parse().unwrap();
        assert!((1 << 20..32 << 20).contains(&extra), "{backend}: {extra} bytes");
    }
}

#[test]
fn bad_requests_name_their_cause() {
    for (args, cause) in [
        ("--sizes 6", "no whole number of 4-byte f32 elements"),
        ("--sizes lots", "such as 8, 1KiB or 16MiB"),
        ("--sizes 0", "at least one element"),
        ("-n 1 --sizes 4096PiB", "no memory for"),
        ("-n 1 --collective ping-pong", "at least 2 ranks"),
    ] {
        run(&mut bench(args)).assert_failure().assert_stderr(cause);
    }
}
