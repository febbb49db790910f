//! The checks. Those that tell most about new hardware come first, in case time runs out.

use dist_tests::errors::{Expected, blame};
use dist_tests::gpu::Job;

use crate::runner::{Check, Machine, Verdict, this_program};

pub const CHECKS: &[(&str, Check)] = &[
    ("bits of all GPUs", |m| passes(m.job_on_all(4, &["bits", m.effort])?)),
    ("sums of several rounds", |m| passes(m.job_on_all(3, &["rounds", m.effort])?)),
    ("memory of the GPU", |m| {
        // So that it measures the first communicator, which also loads NCCL's kernels.
        passes(m.job_on_all(8, &["memory", m.effort])?.var("DIST_BACKEND", "any"))
    }),
    ("speed of all_reduce", |m| passes(m.job_on_all(2, &["time-all-reduce", m.effort])?)),
    ("speed of queueing", |m| passes(m.job_on_all(4, &["time-queueing", m.effort])?)),
    ("speed of the fold", |m| passes(m.job(1, &["time-fold", m.effort])?)),
    ("calls of two communicators", |m| passes(m.job_on_all(2, &["two", "nonblocking"])?)),
    ("calls in blocking mode", |m| passes(m.job_on_all(3, &["two", "blocking"])?)),
    ("fault: a rank is killed, of 2", |m| kills(m, 2, &["lose", "kill"])),
    ("fault: a rank is killed, of 4", |m| kills(m, 4, &["lose", "kill"])),
    ("fault: a rank is killed, with two communicators busy", |m| {
        kills(m, 3, &["two-killed", "nonblocking"])
    }),
    ("fault: a rank is killed, in blocking mode", |m| kills(m, 3, &["two-killed", "blocking"])),
    ("training through dist-candle", |m| {
        let program = Some(this_program().with_file_name("on_gpu")).filter(|path| path.exists());
        let program = program.ok_or("the bundle was built with no nvcc, which candle needs")?;
        passes(m.job_of(&program, m.gpus.max(2), &[])?)
    }),
    ("fold has the CPU's bits", |m| passes(m.job(1, &["fold", m.effort])?)),
    ("bits of 1 rank", |m| passes(m.job(1, &["bits", m.effort])?)),
    ("bits of 2 ranks", |m| passes(m.job(2, &["bits", m.effort])?)),
    ("bits of 3 ranks", |m| passes(m.job(3, &["bits", m.effort])?)),
    // The fewest with which a partial result meets a rank's own data below the root.
    ("bits of 7 ranks", |m| passes(m.job(7, &["bits", "quick"])?)),
    ("calls in any order", |m| passes(m.job(3, &["any-order"])?)),
    ("calls that move data", |m| passes(m.job_on_all(3, &["moves"])?)),
    ("calls in a pipeline of 2", |m| passes(m.job(2, &["pipeline"])?)),
    ("calls in a pipeline of 3", |m| passes(m.job(3, &["pipeline"])?)),
    ("calls on several streams", |m| passes(m.job_on_all(2, &["streams"])?)),
    ("calls on the per-thread stream", |m| passes(m.job(2, &["per-thread"])?)),
    ("calls after a split", |m| passes(m.job(4, &["split"])?)),
    ("calls with bad arguments", |m| passes(m.job(2, &["refusals"])?)),
    ("calls around a fork", |m| passes(m.job(2, &["fork"])?)),
    ("calls beside another GPU", |m| {
        let job = m.job(2, &["other-gpu"])?;
        if m.gpus < 2 { Err(NEEDS_TWO) } else { passes(job) }
    }),
    ("calls between GPUs, over NVLink or PCIe", |m| {
        let job = m.job(2, &["rounds", m.effort])?;
        if m.gpus < 2 { Err(NEEDS_TWO) } else { passes(job) }
    }),
    ("calls across hosts", |m| {
        let job = m.job_on_all(2, &["steps"])?;
        if m.has_launcher() { passes(job) } else { Err("it needs a launcher; see --help") }
    }),
    ("ending by a drop", |m| passes(m.job(2, &["unwaited", "drop"])?)),
    ("ending by process::exit", |m| passes(m.job(2, &["unwaited", "exit"])?)),
    ("ending right after a collective", |m| passes(m.job_on_all(4, &["hasty", "collective"])?)),
    ("ending right after a ring", |m| passes(m.job(4, &["hasty", "ring"])?)),
    ("ending right after a chain", |m| passes(m.job(4, &["hasty", "chain"])?)),
    ("fault: a rank leaves early", |m| {
        fails(m.job(3, &["lose", "leave"])?, &[0, 2], blame("PeerLeft", 1))
    }),
    ("fault: a rank skips a call", |m| {
        fails(with_timeout(m, &["lose", "skip"])?, &[0, 1, 2], blame("Timeout", 1))
    }),
    ("fault: a rank's stream hangs", |m| {
        let expected = blame("PeerFailed", 1).mentioning("stream had not reached all_reduce");
        fails(with_timeout(m, &["lose", "stream"])?, &[0, 1, 2], expected)
    }),
    ("fault: lengths differ", |m| {
        let expected = blame("Mismatch", 1).with_part("their_action", "all_reduce(998 x f32, sum)");
        fails(m.job(3, &["mismatch", "count"])?, &[0, 2], expected)
    }),
    ("fault: a message's ends differ", |m| {
        let expected =
            blame("Mismatch", 1).with_part("their_action", "recv(998 x f32, from rank 0)");
        fails(m.job(2, &["mismatch", "message"])?, &[0], expected)
    }),
];

const NEEDS_TWO: &str = "it needs two GPUs";

/// Gives the tables that rank 0 printed. A launcher may have put a label before each line.
fn passes(job: Job) -> Verdict {
    let outcome = job.run();
    let lines = outcome.assert_success().0[0].stdout.lines().filter(|line| line.ends_with('|'));
    Ok(lines.filter_map(|line| Some(format!("{}\n", &line[line.find('|')?..]))).collect())
}

fn fails(job: Job, witnesses: &[usize], expected: Expected) -> Verdict {
    job.run().assert_error(witnesses, &expected);
    Ok(String::new())
}

fn kills(machine: &Machine, size: usize, scenario: &[&str]) -> Verdict {
    let survivors: Vec<_> = (0..size).filter(|&rank| rank != 1).collect();
    fails(machine.job(size, scenario)?, &survivors, blame("PeerDied", 1))
}

/// NCCL connects ranks during their first calls, which must fit.
fn with_timeout(machine: &Machine, scenario: &[&str]) -> Result<Job, &'static str> {
    let seconds = if machine.effort == "quick" { "4" } else { "10" };
    Ok(machine.job(3, scenario)?.var("DIST_OP_TIMEOUT", seconds))
}
