//! The ways in which the ranks of one machine can reach each other.

use crate::{Finished, distworld_run, run};

/// What carries a job's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Shared memory.
    Shm,
    /// TCP on loopback.
    Tcp,
    /// Both, between pretended hosts. Each digit is the host of one rank.
    Mixed(&'static str),
}

impl Layout {
    /// Three hosts, which hold both runs of ranks and scattered ones.
    pub const UNEVEN: Self = Self::Mixed("001202121");
    /// One of each kind, for tests of results.
    pub const FOR_CALLS: [Self; 3] = [Self::Shm, Self::Tcp, Self::UNEVEN];
    /// One of each kind, for tests of faults. Even two ranks are on two hosts in the last.
    pub const FOR_FAULTS: [Self; 3] = [Self::Shm, Self::Tcp, Self::Mixed("01010101")];

    /// The variable that chooses it for the scenarios `calls-*`, `faults` and `soak`.
    pub fn variable(self) -> (&'static str, &'static str) {
        match self {
            Self::Shm => ("DIST_BACKEND", "shm"),
            Self::Tcp => ("DIST_BACKEND", "tcp"),
            Self::Mixed(hosts) => ("PRETEND_HOSTS", hosts),
        }
    }

    /// Runs `test` on all of [`FOR_FAULTS`](Self::FOR_FAULTS) at once, since such tests mostly sleep.
    pub fn each(test: impl Fn(Self) + Sync) {
        std::thread::scope(|threads| {
            for layout in Self::FOR_FAULTS {
                let (thread, test) =
                    (std::thread::Builder::new().name(format!("{layout:?}")), &test);
                thread.spawn_scoped(threads, move || test(layout)).expect("a thread starts");
            }
        });
    }

    /// Runs a `calls-*` scenario, and panics unless each rank passes on this layout's transport.
    #[track_caller]
    pub fn check(self, ranks: usize, scenario: &[&str]) -> Finished {
        let transport = match self {
            _ if ranks == 1 => "none",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Mixed(_) => "shm+tcp",
        };
        let job = run(distworld_run(ranks).args(scenario).envs([self.variable()]));
        assert_checked(&job, ranks, transport);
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
