//! dist-mpi, judged by rsmpi's examples, by crates that use rsmpi, and by rsmpi itself on Open MPI.

use std::fs;
use std::path::Path;
use std::process::Command;

use dist_tests::{Finished, program_path, run, supervised};

use crate::launchers::mpi::open_mpi;
use crate::launchers::slurm::srun;
use crate::peers::{built_example, need, peer};

/// The examples that fail, each with a piece of its message.
const FAILING: [(&str, &str); 4] = [
    // These three expect a panic where rsmpi cannot make a datatype. Ours need no running library.
    ("derive_nonthreaded_panic", "assertion"),
    ("derive_postfinalize_panic", "assertion"),
    ("derive_preinit_panic", "assertion"),
    // It scans a `usize` into an `i32`, and so has MPI write past the end of that.
    ("dyn_communicator", "u64"),
];

fn on_ranks(ranks: usize, program: impl AsRef<Path>, args: &[&str]) -> Finished {
    run(supervised(&format!("-n {ranks}")).arg(program.as_ref()).args(args))
}

#[test]
fn its_examples_run_unchanged() {
    let examples = fs::read_dir(need!(built_example("INTEROP_RSMPI_EXAMPLES"))).unwrap();
    let examples = Vec::from_iter(examples.map(|entry| entry.unwrap().path()));
    assert_eq!(examples.len(), 58);
    for (example, ranks) in examples.iter().flat_map(|example| [(example, 2), (example, 4)]) {
        let job = on_ranks(ranks, example, &[]);
        match FAILING.iter().find(|(name, _)| example.ends_with(name)) {
            Some((_, message)) => job.assert_failure().assert_stderr(message),
            None => job.assert_success(),
        };
    }
}

#[test]
#[ignore = "--full"]
fn published_crates_pass_their_own_examples() {
    let users = need!(built_example("INTEROP_RSMPI_USERS"));
    for example in ["mpi_complete_tree_debug", "mpi_cumsum", "mpi_global_bounding_box", "parsort"] {
        for ranks in [2, 3, 4] {
            on_ranks(ranks, users.join("bempp-octree/bin").join(example), &[]).assert_success();
        }
    }
    // Each is written for one number of ranks.
    for (example, ranks) in [
        ("distribute_mpi", 2),
        ("distributed_rcm", 4),
        ("mesh_distribute_two_ranks", 2),
        ("mpi_complete", 2),
        ("mpi_complete_multiple_neighbors", 3),
        ("mpi_complete_no_overlap", 3),
        ("mpi_complete_stack", 2),
        ("mpi_partition_exchange", 4),
    ] {
        on_ranks(ranks, users.join("mesh-sieve/bin").join(example), &[]).assert_success();
    }
}

fn on_rsmpi(ranks: usize, args: &[&str]) -> Option<Finished> {
    let (mut mpirun, program) =
        (peer("ompi5", "mpirun")?, built_example("INTEROP_RSMPI_ON_OPEN_MPI")?);
    mpirun.args(["--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]);
    Some(run(mpirun.args(["-n", &ranks.to_string()]).arg(program).args(args)))
}

#[test]
#[ignore = "--full"]
fn on_open_mpi_generated_programs_give_equal_results() {
    for ranks in 1..=5 {
        let args = ["generated", &(100 * ranks).to_string(), "40"];
        let theirs = need!(on_rsmpi(ranks, &args));
        let ours = on_ranks(ranks, program_path("rsmpi-programs"), &args);
        let [theirs, ours] =
            [&theirs, &ours].map(|job| Vec::from_iter(job.assert_success().stdout.lines()));
        assert_eq!((theirs.len(), ours.len()), (1600, 1600));
        for (theirs, ours) in theirs.iter().zip(ours) {
            assert_eq!(*theirs, ours, "on {ranks} ranks");
        }
    }
}

/// So what the cases expect is what MPI does.
#[test]
#[ignore = "--full"]
fn on_open_mpi_our_cases_pass_too() {
    need!(on_rsmpi(4, &["cases"])).assert_success().assert_stdout("all cases passed");
}

/// `launcher` starts 3 ranks.
fn assert_gives_the_same_under(mut launcher: Command) {
    let (program, args) = (program_path("rsmpi-programs"), ["generated", "0", "1"]);
    let [job, expected] = [run(launcher.arg(&program).args(args)), on_ranks(3, &program, &args)];
    assert_eq!(job.assert_success().stdout, expected.assert_stdout("step 39").stdout);
}

#[test]
fn it_starts_under_mpirun() {
    assert_gives_the_same_under(need!(open_mpi(5)));
}

#[test]
fn it_starts_under_slurm() {
    assert_gives_the_same_under(need!(srun(&["--mpi=none", "-n3"])));
}
