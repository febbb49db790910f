//! The device path on the stand-in for the driver and NCCL, whose script makes them fail.

use std::path::Path;
use std::time::Duration;

use dist_tests::errors::{Expected, blame, kind};
use dist_tests::gpu::{DRIVER, Job, Outcome, stand_in, stand_in_as};
use dist_tests::{Process, command, distworld, run};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu");
const SCRIPT: &str = "STAND_IN_SCRIPT";

fn job_on(gpus: usize, size: usize, scenario: &[&str]) -> Job {
    let job = Job::new(Path::new(PROGRAM), gpus, size, scenario).var("LD_LIBRARY_PATH", stand_in());
    job.var(SCRIPT, format!("cuDeviceGetCount=answer:{gpus}"))
}

fn job(size: usize, scenario: &[&str]) -> Job {
    job_on(1, size, scenario)
}

/// Three ranks make a call of each kind, and rank 1 follows `script`.
fn spoil(script: &str) -> Job {
    job(3, &["steps"]).var_of(1, SCRIPT, script)
}

/// Rank 1 could not go on, and its reason mentions `text`.
fn failed(text: &str) -> Expected {
    blame("PeerFailed", 1).mentioning(text)
}

/// A mismatch in which `culprit` did `action`.
fn differs(culprit: usize, action: &str) -> Expected {
    blame("Mismatch", culprit).with_part("their_action", action)
}

/// Panics unless each rank ended its one communicator by `call`, and then freed its scratch.
#[track_caller]
fn assert_ended_by(outcome: &Outcome, ranks: &[usize], call: &str) {
    for &rank in ranks {
        let events =
            outcome.0[rank].stdout.lines().filter_map(|line| line.strip_prefix("stand-in: "));
        let is_data = |event: &str| event.starts_with("unmatched") || event.starts_with("stale");
        let events: Vec<_> = events.filter(|event| !is_data(event)).collect();
        assert_eq!(events, ["ncclCommInitRankConfig", call, "cuMemFree"], "rank {rank}: {outcome}");
    }
}

/// Runs the cases side by side, since they mostly wait.
fn each<T: Sync>(cases: &[T], check: impl Fn(&T) + Sync) {
    for cases in cases.chunks(4) {
        std::thread::scope(|scope| cases.iter().for_each(|case| _ = scope.spawn(|| check(case))));
    }
}

/// What `cargo xtask gpu-test` runs on a real GPU.
mod checks_for_hardware {
    use super::*;

    fn pass(filters: &[&str]) {
        let mut checks = command(PROGRAM);
        checks.arg("--quick").args(filters).env("LD_LIBRARY_PATH", stand_in());
        let checks = Process::spawn(&mut checks).deadline(Duration::from_secs(400));
        checks.finish().assert_success().assert_stdout(" 0 failed");
    }

    #[test]
    fn the_shipped_ptx_has_the_cpus_bits() {
        pass(&["fold has"]);
    }

    #[test]
    fn reductions_have_the_cpus_bits() {
        pass(&["bits of", "several rounds"]);
    }

    #[test]
    fn calls_endings_and_the_benchmark() {
        pass(&["calls", "ending", "speed"]);
    }

    #[test]
    fn faults() {
        each(&["killed", "leaves", "skips", "hangs", "differ"], |filter| pass(&[filter]));
    }

    #[test]
    fn a_failed_check_does_not_stop_the_next() {
        let mut checks = command(PROGRAM);
        checks.args(["--quick", "any order", "move data"]).env("LD_LIBRARY_PATH", stand_in());
        let checks = run(checks.env(SCRIPT, "ncclReduce=return:3"));
        checks.assert_code(1).assert_stdout("FAILED  calls in any order");
        checks.assert_stdout("ok      calls that move data").assert_stdout("1 passed, 1 failed");
    }

    #[test]
    fn the_report_has_all_that_was_printed_and_says_what_could_not_run() {
        let folder = tempfile::tempdir().unwrap();
        let (mut checks, report) = (command(PROGRAM), folder.path().join("report.txt"));
        checks.args(["--quick", "another GPU", "across hosts", "candle", "queueing", "--report"]);
        let checks = run(checks.arg(&report).env("LD_LIBRARY_PATH", stand_in()));
        checks.assert_success().assert_stdout("1 passed, 0 failed, 3 skipped");
        checks.assert_stdout("it needs two GPUs").assert_stdout("| Tree |");
        assert_eq!(std::fs::read_to_string(report).unwrap(), checks.stdout);
    }

    #[test]
    fn a_check_that_hangs_is_ended_when_time_is_up() {
        let mut checks = command(PROGRAM);
        checks
            .args(["--seconds", "2", "any order", "move data"])
            .env("LD_LIBRARY_PATH", stand_in());
        let checks = run(checks.env(SCRIPT, "ncclAllReduce=stall"));
        checks.assert_code(1).assert_stdout("no time was left").assert_stdout("0 passed, 2 failed");
    }

    #[test]
    fn under_a_launcher() {
        let (mut checks, folder) = (command(PROGRAM), tempfile::tempdir().unwrap());
        checks.args(["--quick", "across hosts", "rounds", "queueing", "fork", "--"]);
        checks.arg(distworld().get_program()).args(["run", "--devices", "all", "--"]);
        checks.env("LD_LIBRARY_PATH", stand_in()).env("TMPDIR", folder.path());
        let checks = run(checks.env(SCRIPT, "cuDeviceGetCount=answer:2"));
        checks.assert_success().assert_stdout("3 passed, 0 failed, 1 skipped");
        checks.assert_stdout("\n| To queue a sum of 1 KiB on 2 ranks");
    }

    /// A ring's figure is 1. These are within 1.25 of it, with at most log2 GPUs + 2 log2 nodes peers.
    #[test]
    fn the_costs_of_the_default_order() {
        let costs = run(command(PROGRAM).arg("--costs"));
        assert_eq!(
            costs.assert_success().stdout,
            "1x8 0.00 3\n2x8 0.53 4\n8x8 0.89 6\n3x4 0.82 4\n"
        );
    }
}

#[test]
fn a_clean_end_finalizes_and_destroys() {
    let outcome = job(3, &["steps"]).run();
    assert_ended_by(outcome.assert_success(), &[0, 1, 2], "ncclCommDestroy");
    let outcome = job(2, &["unwaited", "exit"]).run();
    assert_ended_by(outcome.assert_success(), &[0, 1], "ncclCommDestroy");
}

#[test]
fn ranks_take_a_gpu_each_and_refuse_the_others() {
    let outcome = job_on(2, 2, &["other-gpu"]).run();
    outcome.assert_success().0[1].assert_stdout("rank 1 has GPU 1");
    job_on(3, 1, &["threads"]).var("DIST_BACKEND", "any").run().assert_success();
}

#[test]
fn the_supervisor_starts_a_rank_for_every_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let mut supervisor = distworld();
    supervisor.args(["run", "--devices", "all", "--", PROGRAM, "rank", "steps"]);
    supervisor.env("LD_LIBRARY_PATH", stand_in()).env("TMPDIR", folder.path());
    let job = run(supervisor.env(SCRIPT, "cuDeviceGetCount=answer:3").env("DIST_BACKEND", "nccl"));
    job.assert_success().assert_stdout("rank 2 has GPU 2");
    assert_eq!(job.stdout.matches("finished").count(), 3, "{job}");
}

#[test]
fn a_group_forms_its_device_communicator_once() {
    each(&["nccl", "any"], |backend| {
        let outcome = job(2, &["kept"]).var("DIST_BACKEND", backend).run();
        for rank in &outcome.assert_success().0 {
            assert_eq!(rank.stdout.matches("ncclCommInitRankConfig").count(), 2, "{outcome}");
        }
    });
}

/// The stand-in takes 384 MiB for each peer, so the three of a rank make 1,152.
#[test]
fn forming_takes_all_the_memory_that_the_tree_order_needs() {
    let outcome = job_on(8, 8, &["memory", "quick"]).var("DIST_BACKEND", "any").run();
    let report = &outcome.assert_success().0[0];
    report.assert_stdout("| Forming | 1152 |").assert_stdout("| A long sum in tree order | 0 |");
    report.assert_stdout("| Closing | -1152 |");
}

#[test]
fn communicators_overlap_only_if_nccl_orders_their_launches() {
    let job = job(2, &["two", "nonblocking"]).var("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    let outcome = job.run();
    assert!(outcome.assert_success().to_string().contains("two kernels overlapped"), "{outcome}");
}

/// The abort waits for the GPU, so the failed call returns only at the peer timeout.
#[test]
fn a_call_that_fails_unqueued_leaves_the_others_in_order() {
    job(2, &["failure-between"]).var("DIST_PEER_TIMEOUT", "5").run().assert_success();
}

#[test]
fn nccl_blocks_only_on_request() {
    for (mode, expected) in [("blocking", 2), ("nonblocking", 0)] {
        let outcome = job(2, &["two", mode]).run();
        assert_eq!(outcome.assert_success().0[0].stdout.matches("blocking mode").count(), expected);
    }
}

#[test]
fn gpus_that_are_closed_to_each_other_fail_in_forming_with_advice() {
    let confined = |rank: usize, job: Job| job.var_of(rank, "STAND_IN_ONLY_GPU", rank.to_string());
    let job = confined(0, confined(1, job(2, &["fall-back"]).var("NCCL_HOSTID", "one")));
    let expected = kind("PeerFailed").mentioning("use --gpus-per-node");
    job.var("DIST_BACKEND", "any").run().assert_error(&[0, 1], &expected);

    // Ranks on different hosts, or that see each other's GPUs, get no such advice.
    for gpus in [1, 2] {
        let script = format!("cuDeviceGetCount=answer:{gpus} ncclSend=async:1");
        let outcome = job_on(gpus, 2, &["steps"]).var_of(1, SCRIPT, script).run();
        assert!(!outcome.assert_error(&[0], &failed("error 1")).to_string().contains("--gpus-per"));
    }
}

#[test]
fn a_split_has_the_whole_time_to_join() {
    let job = job(2, &["late-split"]).var("DIST_INIT_TIMEOUT", "10");
    job.var_of(1, SCRIPT, "ncclCommInitRankConfig#2=block:6000").run().assert_success();
}

#[test]
fn no_call_waits_for_the_other_ranks() {
    job(3, &["run-ahead"]).run().assert_success();
}

#[test]
fn an_error_of_nccl_or_cuda_aborts_every_rank_and_names_one() {
    // Rank 1 makes its first two sends and receives while forming.
    let cases = [
        ("ncclAllReduce=return:4", "error 4"),
        ("ncclAllReduce=async:1", "error 1"),
        ("ncclAllGather=late:3", "error 3"),
        ("ncclAllGather=late:6", "error 6"),
        ("ncclAllGather=late:99", "error 99"),
        ("ncclSend=return:5", "error 5"),
        ("ncclSend#3=return:5", "error 5"),
        ("ncclRecv=late:2", "error 2"),
        ("ncclRecv#3=async:2", "error 2"),
        ("cuLaunchKernel=return:719", "CUDA error 719"),
        ("cuEventQuery=return:700", "CUDA error 700"),
    ];
    each(&cases, |(script, text)| {
        let outcome = spoil(script).run();
        assert_ended_by(
            outcome.assert_error(&[0, 1, 2], &failed(text)),
            &[0, 1, 2],
            "ncclCommAbort",
        );
    });
}

#[test]
fn a_rank_whose_nccl_only_misses_a_peer_does_not_take_the_blame() {
    let job = spoil("ncclAllGather=late:1").var_of(0, SCRIPT, "ncclAllGather=late:6");
    job.run().assert_error(&[0, 1, 2], &failed("error 1"));
}

/// Error 6 may be a peer's fault, so rank 1 keeps it to itself for 2 s: the news comes after the bytes.
#[test]
fn no_wait_accepts_what_a_peers_abort_left() {
    each(&[("collective", "ncclAllReduce"), ("chain", "ncclSend#3")], |(what, call)| {
        let outcome = job(3, &["stale", what]).var_of(1, SCRIPT, format!("{call}=abandon:6")).run();
        outcome.assert_error(&[0, 1, 2], &failed("error 6"));
        for witness in [0, 2] {
            outcome.0[witness].assert_stdout("holds [dddddddd]");
        }
    });
}

#[test]
fn the_deadline_ends_a_call_that_never_does() {
    each(&["ncclBroadcast=pending", "ncclBroadcast=stall"], |script| {
        let outcome = spoil(script).var("DIST_OP_TIMEOUT", "3").run();
        let timeout = kind("Timeout").with("after_ms", 3000).with("operation", "broadcast");
        outcome.assert_error(&[0, 1, 2], &timeout.mentioning("broadcast #3"));
        assert_ended_by(&outcome, &[0, 1, 2], "ncclCommAbort");
    });
}

#[test]
fn no_abort_comes_while_another_thread_is_inside_nccl() {
    let job = spoil("ncclAllReduce=return:3").var_of(0, SCRIPT, "ncclAllReduce=block:2000");
    let outcome = job.run();
    assert_ended_by(
        outcome.assert_error(&[0, 1, 2], &failed("error 3")),
        &[0, 1, 2],
        "ncclCommAbort",
    );
}

#[test]
fn drop_outlasts_no_ending_that_hangs() {
    let cases = [
        ("ncclCommFinalize=pending", "ncclCommAbort"),
        ("ncclCommFinalize=return:3", "ncclCommAbort"),
        ("ncclCommFinalize=async:3", "ncclCommAbort"),
        ("ncclCommDestroy=block:600000", "ncclCommDestroy"),
        ("cuMemFree_v2=block:600000", "ncclCommDestroy"),
    ];
    each(&cases, |(script, ending)| {
        let outcome = job(1, &["steps"]).var(SCRIPT, script).run();
        outcome.assert_success().0[0].assert_stdout(ending);
    });
    let job =
        spoil("ncclAllGather=late:1 ncclCommAbort=block:600000").var("DIST_PEER_TIMEOUT", "5");
    job.run().assert_error(&[0, 1, 2], &failed("error 1"));
}

#[test]
fn a_failed_communicator_frees_its_scratch_while_it_is_kept() {
    job(1, &["linger"]).var(SCRIPT, "ncclAllReduce=return:3").run().assert_success();
}

#[test]
fn a_lost_rank_is_named() {
    let cases = [("panic", "PeerPanicked"), ("stop", "PeerSilent"), ("leave-unsent", "PeerLeft")];
    each(&cases, |(how, name)| {
        let outcome = job(3, &["lose", how]).var("DIST_PEER_TIMEOUT", "5").run_without(1);
        assert_ended_by(outcome.assert_error(&[0, 2], &blame(name, 1)), &[0, 2], "ncclCommAbort");
    });
}

#[test]
fn mismatched_calls_are_reported_with_both_lines() {
    let cases = [
        ("type", differs(1, "all_reduce(1000 x i32, sum)")),
        ("op", differs(1, "all_reduce(1000 x f32, max)")),
        ("op-late-0", differs(1, "all_reduce(1000 x f32, max)")),
        ("op-late-2", differs(1, "all_reduce(1000 x f32, max)")),
        ("order", differs(1, "any order")),
        ("call", differs(1, "broadcast(1000 x f32, root 0)")),
        ("split", differs(1, "split()")),
        ("refused", differs(1, "refused for its arguments")),
        ("deep", differs(1, "998 x f32").mentioning("all_reduce #101 ")),
    ];
    each(&cases, |(what, expected)| {
        let outcome = job(3, &["mismatch", what]).run();
        outcome.assert_error(&[0, 2], expected).assert_error(&[1], &kind("Mismatch"));
        assert_eq!(outcome.0[0].errors()[0].text.matches("faults.rs:").count(), 3, "{outcome}");
    });
}

#[test]
fn mismatched_messages_are_reported_at_both_ends() {
    let outcome = job(2, &["mismatch", "message-type"]).run();
    outcome.assert_error(&[0], &differs(1, "recv(1000 x i32, from rank 0)"));
    outcome.assert_error(&[1], &differs(0, "send(1000 x f32, to rank 1)"));
    let outcome = job(2, &["mismatch", "stray"]).run();
    outcome.assert_error(&[0], &differs(1, "send(").with_part("our_action", "next collective"));
}

#[test]
fn a_failure_that_nobody_waited_for_is_printed() {
    for rank in job(2, &["mismatch", "unwaited"]).run().0 {
        // The library prints this itself, so there are no fields. Only a mismatch names both calls.
        rank.assert_stderr("nobody waited for")
            .assert_stderr("(998 x f32")
            .assert_stderr("(1000 x f32");
    }
}

#[test]
fn a_rank_that_is_not_ready_is_named_and_the_host_still_works() {
    let unsupported = [
        (SCRIPT, "cuDriverGetVersion=answer:11080", "CUDA 11.8, and 12.0 is the oldest"),
        // The second answer is that of the library which cudarc loaded, and 34 is a stub's.
        (SCRIPT, "cuDriverGetVersion#2=return:34", "`stubs` off LD_LIBRARY_PATH"),
        (SCRIPT, "cuInit=return:100", "sees no GPU"),
        (SCRIPT, "cuInit=return:803", "CUDA error 803; try nvidia-smi"),
        (SCRIPT, "ncclGetVersion=answer:22105", "NCCL 2.21.5 is too old; install"),
        ("DIST_NCCL_LIB", "/no/such/libnccl.so.2", "pip install nvidia-nccl"),
        ("DIST_NCCL_LIB", "libm.so.6", "this is no NCCL"),
        ("DIST_DEVICE", "5", "there is no GPU 5"),
        ("NCCL_COMM_BLOCKING", "1", "unset it"),
    ];
    let refused = [
        (SCRIPT, "cuModuleLoadData=return:222", "load the fold kernels"),
        (SCRIPT, "cuMemAlloc_v2=return:2", "allocate the scratch memory"),
    ];
    let check = |own_kind, &(name, value, text): &(&str, &str, &str)| {
        let job = job(2, &["fall-back"]).var("DIST_BACKEND", "any").var_of(1, name, value);
        let outcome = job.run();
        outcome.assert_error(&[0], &failed(text));
        outcome.assert_error(&[1], &kind(own_kind).mentioning(text));
        assert!(!outcome.to_string().contains("ncclCommInitRankConfig"), "{outcome}");
    };
    each(&unsupported, |case| check("Unsupported", case));
    each(&refused, |case| check("System", case));
}

#[test]
fn init_fails_on_every_rank_if_nccl_cannot_start() {
    spoil("ncclGetVersion=answer:23007").run().assert_error(&[0, 2], &differs(1, "NCCL 2.30.7"));
    let sharing = || job(3, &["steps"]).var_of(1, "NCCL_HOSTID", "rank-0");
    let allowed = |value| sharing().var("NCCL_MULTI_RANK_GPU_ENABLE", value);
    let newer = |job: Job| job.var(SCRIPT, "ncclGetVersion=answer:23007");
    for job in [sharing(), allowed("1"), newer(allowed("0"))] {
        job.run().assert_error(&[0, 1, 2], &failed("the GPU that rank 0 has"));
    }
    newer(allowed("1")).run().assert_success();
    let no_id = job(2, &["steps"]).var(SCRIPT, "ncclGetUniqueId=return:2");
    no_id.run().assert_error(&[1], &blame("PeerFailed", 0).mentioning("make an id"));

    let outcome = spoil("ncclCommInitRankConfig=return:1").run();
    assert_ended_by(outcome.assert_error(&[0, 1, 2], &failed("error 1")), &[0, 2], "ncclCommAbort");
    let outcome = spoil("ncclCommInitRankConfig=async:3").run();
    assert_ended_by(
        outcome.assert_error(&[0, 1, 2], &failed("error 3")),
        &[0, 1, 2],
        "ncclCommAbort",
    );
}

#[test]
fn forming_keeps_the_joins_deadline() {
    let stuck = || spoil("ncclCommInitRankConfig=pending");
    each(&[(1, failed("had not connected")), (0, blame("Timeout", 1))], |(hasty, expected)| {
        let outcome = stuck().var_of(*hasty, "DIST_INIT_TIMEOUT", "6").run();
        assert_ended_by(outcome.assert_error(&[0, 1, 2], expected), &[0, 1, 2], "ncclCommAbort");
    });
    let absent = job(2, &["absent"]).var("DIST_BACKEND", "any");
    absent.run().assert_error(&[0, 1], &blame("Timeout", 1));
}

#[test]
fn nccl_is_found_by_its_file_or_its_folder() {
    let folder = stand_in_as(&["libnccl.so"]);
    let file = format!(" {}/libnccl.so\r\n", folder.display());
    for place in [folder, file.into()] {
        let job = job(1, &["steps"]).var("LD_LIBRARY_PATH", stand_in_as(&DRIVER));
        job.var("DIST_NCCL_LIB", place).run().assert_success();
    }
}

#[test]
fn with_no_driver_init_says_what_to_install() {
    // An empty file hides a driver that this machine may have.
    let folder = tempfile::tempdir().unwrap();
    std::fs::File::create(folder.path().join("libcuda.so.1")).unwrap();
    let mut alone = command(PROGRAM);
    alone.args(["rank", "steps"]).env("DIST_BACKEND", "nccl").env("LD_LIBRARY_PATH", folder.path());
    let expected = kind("Unsupported").mentioning("driver could not be loaded");
    run(&mut alone).assert_code(1).assert_error(&expected.mentioning("install it"));
}

#[test]
fn the_stand_in_objects_to_misuse() {
    let cases = [
        ("freed", "a freed or unknown NCCL communicator"),
        ("in-progress", "a call while NCCL was in progress"),
        ("early-event", "work was queued on a stream while NCCL was in progress"),
        ("open-group", "two threads used a communicator at once, or a group was left open"),
        ("no-group", "ncclGroupEnd with no group"),
        ("lone-send", "a send to this rank has no receive"),
        ("overrun", "9 bytes at"),
    ];
    each(&cases, |(how, text)| {
        let (mut alone, folder) = (command(PROGRAM), tempfile::tempdir().unwrap());
        alone.args(["rank", "misuse", how]).env("LD_LIBRARY_PATH", stand_in());
        let alone = run(alone.env("TMPDIR", folder.path()));
        alone.assert_code(70).assert_stdout(&format!("violation: {text}"));
    });
}
