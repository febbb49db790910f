//! Runs the rank program's `calls-*` scenarios, which check their own results.

use crate::{Finished, distworld_run, run};

/// How the ranks of one machine reach each other.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// Shared memory.
    Shm,
    /// TCP on loopback.
    Tcp,
    /// Both, as if ranks 0, 1 and 4 were on one host, and the rest dealt to two more.
    Mixed,
}

impl Layout {
    /// Every layout.
    pub const ALL: [Self; 3] = [Self::Shm, Self::Tcp, Self::Mixed];

    /// Runs a scenario on up to 9 ranks, and panics unless each passes on this layout's transport.
    #[track_caller]
    pub fn check(self, ranks: usize, scenario: &[&str]) -> Finished {
        let (variable, value, transport) = match self {
            Self::Shm => ("DIST_BACKEND", "shm", "shm"),
            Self::Tcp => ("DIST_BACKEND", "tcp", "tcp"),
            Self::Mixed => ("PRETEND_HOSTS", "001202121", "shm+tcp"),
        };
        let job = run(distworld_run(ranks).args(scenario).env(variable, value));
        assert_checked(&job, ranks, if ranks == 1 { "none" } else { transport });
        job
    }
}

/// Panics unless the job succeeded, and `ranks` of its ranks passed their checks on `transport`.
#[track_caller]
pub fn assert_checked(job: &Finished, ranks: usize, transport: &str) {
    let line = format!("checked on {transport}");
    let found = job.assert_success().stdout.lines().filter(|found| *found == line).count();
    assert_eq!(found, ranks, "expected {line:?}: {job}");
}
