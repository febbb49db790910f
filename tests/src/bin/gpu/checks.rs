//! Runs every check, whatever became of the last, so that one run on a borrowed GPU tells all.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use dist_tests::errors::blame;
use dist_tests::gpu::Job;
use distworld::{Backend, check_backend, device};

struct Machine {
    gpus: usize,
    /// `quick` or `full`, for the scenarios that have a size.
    effort: &'static str,
}

/// It fails by a panic.
type Check = fn(&Machine);

const CHECKS: &[(&str, Check)] = &[
    ("fold has the CPU's bits", |m| m.passes(1, &["fold", m.effort])),
    ("bits of 1 rank", |m| m.passes(1, &["bits", m.effort])),
    ("bits of 2 ranks", |m| m.passes(2, &["bits", m.effort])),
    ("bits of 3 ranks", |m| m.passes(3, &["bits", m.effort])),
    ("bits of 4 ranks", |m| m.passes(4, &["bits", m.effort])),
    ("calls in any order", |m| m.passes(3, &["any-order"])),
    ("calls that move data", |m| m.passes(3, &["moves"])),
    ("calls in a pipeline", |m| [2, 3].into_iter().for_each(|size| m.passes(size, &["pipeline"]))),
    ("calls on several streams", |m| m.passes(2, &["streams"])),
    ("calls on the per-thread stream", |m| m.passes(2, &["per-thread"])),
    ("calls after a split", |m| m.passes(4, &["split"])),
    ("calls with bad arguments", |m| m.passes(2, &["refusals"])),
    ("calls around a fork", |m| m.passes(2, &["fork"])),
    ("ending by a drop", |m| m.passes(2, &["unwaited", "drop"])),
    ("ending by process::exit", |m| m.passes(2, &["unwaited", "exit"])),
    ("ending right after a wait", |m| {
        ["collective", "ring", "chain"].iter().for_each(|last| m.passes(4, &["hasty", last]));
    }),
    ("fault: a rank is killed, of 2", |m| m.kills(2)),
    ("fault: a rank is killed, of 3", |m| m.kills(3)),
    ("fault: a rank is killed, of 4", |m| m.kills(4)),
    ("fault: a rank leaves early", |m| {
        m.job(3, &["lose", "leave"]).run().assert_error(&[0, 2], &blame("PeerLeft", 1));
    }),
    ("fault: a rank skips a call", |m| {
        let job = m.job(3, &["lose", "skip"]).var("DIST_OP_TIMEOUT", m.deadline());
        job.run().assert_error(&[0, 1, 2], &blame("Timeout", 1));
    }),
    ("fault: a rank's stream hangs", |m| {
        let job = m.job(3, &["lose", "stream"]).var("DIST_OP_TIMEOUT", m.deadline());
        let expected = blame("PeerFailed", 1).mentioning("stream had not reached all_reduce");
        job.run().assert_error(&[0, 1, 2], &expected);
    }),
    ("fault: lengths differ", |m| {
        let expected = blame("Mismatch", 1).with_part("their_action", "all_reduce(998 x f32, sum)");
        m.job(3, &["mismatch", "count"]).run().assert_error(&[0, 2], &expected);
    }),
    ("fault: a message's ends differ", |m| {
        let expected =
            blame("Mismatch", 1).with_part("their_action", "recv(998 x f32, from rank 0)");
        m.job(2, &["mismatch", "message"]).run().assert_error(&[0], &expected);
    }),
    ("speed of the fold", |m| m.reports(1, "time-fold")),
    ("speed of all_reduce", |m| {
        if m.gpus < 2 {
            println!("Two ranks share one GPU over TCP, so these times say nothing of real links.");
        }
        m.reports(m.gpus.max(2), "time-all-reduce");
    }),
];

impl Machine {
    fn job(&self, size: usize, scenario: &[&str]) -> Job {
        let program = std::env::current_exe().expect("this program has a path");
        let mut job = Job::new(&program, self.gpus, size, scenario);
        for name in ["DIST_NCCL_LIB", "CUDA_VISIBLE_DEVICES"] {
            if let Some(value) = std::env::var_os(name) {
                job = job.var(name, value);
            }
        }
        job.deadline(Duration::from_secs(150))
    }

    /// NCCL connects ranks during their first calls, which must fit.
    fn deadline(&self) -> &str {
        if self.effort == "quick" { "4" } else { "15" }
    }

    fn passes(&self, size: usize, scenario: &[&str]) {
        self.job(size, scenario).run().assert_success();
    }

    fn kills(&self, size: usize) {
        let survivors: Vec<_> = (0..size).filter(|&rank| rank != 1).collect();
        self.job(size, &["lose", "kill"]).run().assert_error(&survivors, &blame("PeerDied", 1));
    }

    fn reports(&self, size: usize, scenario: &str) {
        let outcome = self.job(size, &[scenario, self.effort]).run();
        let lines = outcome.assert_success().0[0].stdout.lines();
        lines.filter(|line| line.starts_with('|')).for_each(|line| println!("{line}"));
    }
}

pub fn main(is_quick: bool, filters: &[&str]) -> ExitCode {
    let is_chosen = |name: &str| filters.is_empty() || filters.iter().any(|f| name.contains(f));
    let chosen: Vec<_> = CHECKS.iter().filter(|(name, _)| is_chosen(name)).collect();
    if chosen.is_empty() {
        println!("no check has any of {filters:?} in its name");
        return ExitCode::FAILURE;
    }
    let gpus = match device::count_gpus() {
        Ok(gpus) => gpus,
        Err(error) => {
            println!("no check ran: {error}");
            return ExitCode::FAILURE;
        }
    };
    println!("{gpus} GPU(s)");
    if let Err(error) = check_backend(Backend::Nccl) {
        println!("only the fold's checks can pass: {error}");
    }
    let machine = Machine { gpus, effort: if is_quick { "quick" } else { "full" } };
    let mut failed = 0;
    for (name, check) in &chosen {
        let start = Instant::now();
        let has_passed = catch_unwind(AssertUnwindSafe(|| check(&machine))).is_ok();
        failed += usize::from(!has_passed);
        println!(
            "{} {name} ({:.1?})",
            if has_passed { "ok    " } else { "FAILED" },
            start.elapsed()
        );
    }
    println!("{} passed, {failed} failed", chosen.len() - failed);
    ExitCode::from(u8::from(failed > 0))
}
