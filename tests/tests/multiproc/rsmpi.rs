//! Programs written for rsmpi, on dist-mpi. They are in `tests/rsmpi`.

use dist_tests::{Finished, command, program_path, run, supervised};

fn on_ranks(ranks: usize, backend: &str, program: &str, args: &[&str]) -> Finished {
    let mut job = supervised(&format!("-n {ranks}"));
    run(job.env("DIST_BACKEND", backend).arg(program_path(program)).args(args))
}

#[test]
fn a_correct_program_gets_what_mpi_promises() {
    for backend in ["shm", "tcp"] {
        let job = on_ranks(4, backend, "rsmpi-programs", &["cases"]);
        assert_eq!(job.assert_success().stdout, "all cases passed\n".repeat(4));
    }
}

#[test]
fn generated_programs_give_equal_results_on_each_transport() {
    let [shm, tcp] = ["shm", "tcp"]
        .map(|backend| on_ranks(3, backend, "rsmpi-programs", &["generated", "0", "5"]));
    assert_eq!(shm.assert_stdout("seed 4, step 39").stdout, tcp.assert_success().stdout);
}

#[test]
fn a_program_runs_as_one_process() {
    let job = run(command(program_path("rsmpi-programs")).args(["generated", "0", "2"]));
    job.assert_success().assert_stdout("seed 1, step 39");
}

#[test]
fn parents_and_spawned_children_talk_and_merge() {
    let job = on_ranks(2, "any", "rsmpi-programs", &["spawn"]);
    assert_eq!(job.assert_success().stdout.matches("of the merged world").count(), 5, "{job}");
}

#[test]
fn dropped_requests_and_a_failed_spawn_do_no_harm() {
    on_ranks(2, "any", "rsmpi-faults", &["beyond MPI"]).assert_success();
}

#[test]
fn a_fault_is_a_panic_at_the_users_line_that_says_what_is_wrong() {
    for (fault, expected) in [
        ("call", &["ranks disagree", "rank 1 on", "called barrier() at tests/rsmpi"][..]),
        ("operation", &["all_reduce(2 x i32, max)", "all_reduce(2 x i32, sum)"]),
        ("logical", &["ranks disagree", "rank 1 on"]),
        ("user operation", &["[bool; 8]", "[u8; 8]"]),
        ("death", &["rank 1 on", "died"]),
        ("exit", &["rank 1 on", "[recv at tests/rsmpi"]),
        ("exit in wait_any", &["rank 1 on", "recv at tests/rsmpi"]),
        ("panic", &["the program's own panic", "rank 1 on"]),
        ("type", &["sent 2 x f32", "expected at most 2 x i32"]),
        ("length", &["sent 3 x i32", "expected at most 2 x i32"]),
        ("struct", &["rank 1 on", "sent 19 bytes of signature"]),
        ("empty", &["rank 1 sent 0 bytes, but one value has 19"]),
        ("deadlock", &["deadlock: rank 0 waits in recv(rank 1, any tag) at tests/rsmpi"]),
        ("rank", &["there is no rank 2 in a group of 2"]),
        ("tag", &["the tag is -5"]),
        ("role", &["rank 0 is the root"]),
        ("partition", &["rank 1's part, of 2 elements from element 1, is not within"]),
        ("growing partition", &["rank 1's part, of 9 elements"]),
        ("short", &["the result has 12 bytes, but its buffer has only 8"]),
        ("sum of structs", &["use a UserOperation"]),
    ] {
        let job = on_ranks(2, "any", "rsmpi-faults", &[fault]);
        job.assert_failure().assert_stderr("panicked at tests/rsmpi/src/bin/rsmpi-faults.rs");
        assert!(!job.stderr.contains("panicked at crates"), "{job}");
        expected.iter().for_each(|text| _ = job.assert_stderr(text));
    }
}

#[test]
fn a_leaked_request_ends_the_process_before_its_buffer_is_freed() {
    let job = on_ranks(2, "any", "rsmpi-faults", &["leak"]);
    job.assert_stderr("a request was leaked in its scope").assert_stderr("SIGABRT");
}
