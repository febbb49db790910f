//! Runs a closure on several ranks inside an ordinary `#[test]`.
//!
//! ```
//! use distworld::{Op, testing};
//!
//! let sums = testing::threads(3, |world| {
//!     let mut sum = [world.rank() as u32];
//!     world.all_reduce(&mut sum, Op::Sum).unwrap();
//!     sum[0]
//! });
//! assert_eq!(sums, [3, 3, 3]);
//! ```
//!
//! Each call makes a world of its own, so tests run in parallel under `cargo test` and nextest.
//! If a rank panics, the call panics with that rank's message. An `Err` is a result like any other,
//! and fails no test by itself. Inside the closure,
//! [`init`](crate::init) returns the test's world. [`World`] adds delays and deaths.

mod faults;
mod processes;
mod threads;

use std::any::Any;
use std::time::Duration;

use dist_env::{Backend, Settings, Vars};
use dist_spawn::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::Comm;
use faults::FaultPlan;

/// Runs `body` on `ranks` threads, and returns what each returned, in rank order.
///
/// # Panics
///
/// If a rank panics, with its message.
#[track_caller]
pub fn threads<T: Send>(ranks: usize, body: impl Fn(Comm) -> T + Sync) -> Vec<T> {
    World::new(ranks).threads(body).into_iter().flatten().collect()
}

/// Runs `body` in `ranks` real processes, and returns what each returned, in rank order.
///
/// Each process runs the calling test again from its start, up to this call, and exits after
/// `body`. So the test must reach this call in the same way every time, on the test's own thread.
/// Earlier calls in the test are not repeated: they return what they returned before.
///
/// # Panics
///
/// If a rank panics, crashes or exits, with its message.
#[track_caller]
pub fn processes<T>(ranks: usize, body: impl FnOnce(Comm) -> T) -> Vec<T>
where
    T: Serialize + DeserializeOwned,
{
    World::new(ranks).processes(body).into_iter().flatten().collect()
}

/// A test's world, with faults that follow from a seed.
///
/// ```
/// use distworld::testing::World;
///
/// let plan = World::new(4).seed(7).kill(1, 0..10);
/// let victim = plan.victims()[0];
/// let culprits = plan.threads(|world| (0..20).find_map(|_| world.barrier().err())?.culprit());
/// for (rank, culprit) in culprits.into_iter().enumerate() {
///     assert_eq!(culprit, (rank != victim).then_some(Some(victim)));
/// }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct World {
    ranks: usize,
    backend: Option<Backend>,
    timeout: Option<Duration>,
    faults: FaultPlan,
}

impl World {
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// A world of this many ranks, with no faults.
    pub fn new(ranks: usize) -> Self {
        Self { ranks, backend: None, timeout: None, faults: FaultPlan::default() }
    }

    /// Forces a transport. Otherwise `DIST_BACKEND` does, if it is set.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// How long one call may wait, so that a deadlock fails the test. The default is
    /// `DIST_OP_TIMEOUT`, or 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Decides every delay and death, and is what the ranks' [`Comm::seed`] returns. 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.faults.seed = seed;
        self
    }

    /// Makes each rank sleep for up to `longest` before each of its calls.
    pub fn delay(mut self, longest: Duration) -> Self {
        self.faults.longest_delay = longest;
        self
    }

    /// Kills `count` ranks, each at the start of one of its calls in the range `calls`, which
    /// count from 0. A process gets SIGKILL. A thread's connections are cut, and its calls fail.
    pub fn kill(mut self, count: usize, calls: std::ops::Range<u64>) -> Self {
        (self.faults.deaths, self.faults.fatal_calls) = (count, calls);
        self
    }

    /// The ranks that will be killed if they get far enough, in order.
    pub fn victims(&self) -> Vec<usize> {
        self.faults.victims(self.ranks)
    }

    /// Like [`threads()`], with `None` for each rank that was killed.
    #[track_caller]
    pub fn threads<T: Send>(&self, body: impl Fn(Comm) -> T + Sync) -> Vec<Option<T>> {
        self.unwrap_or_panic(
            self.settings().and_then(|settings| threads::run(self, &settings, body)),
        )
    }

    /// Like [`processes()`], with `None` for each rank that was killed.
    #[track_caller]
    pub fn processes<T>(&self, body: impl FnOnce(Comm) -> T) -> Vec<Option<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.unwrap_or_panic(
            self.settings().and_then(|settings| processes::run(self, &settings, body)),
        )
    }

    /// The test's settings. Only the backend, encryption and the timeouts are taken from the variables:
    /// the tests may be running inside some job, whose rendezvous, key and id are not theirs.
    fn settings(&self) -> Result<Settings, TestError> {
        if !(1..=dist_spawn::MAX_LOCAL_RANKS).contains(&self.ranks) {
            return Err(format!("a test has 1 to {} ranks", dist_spawn::MAX_LOCAL_RANKS).into());
        }
        self.faults.check(self.ranks)?;
        let found =
            Config::new().op_timeout(Self::DEFAULT_TIMEOUT).settings(&Vars::from_process())?;
        let mut settings = Settings::default();
        settings.backend = self.backend.or(found.backend);
        settings.encrypt = found.encrypt;
        settings.op_timeout = self.timeout.or(found.op_timeout);
        (settings.init_timeout, settings.peer_timeout) = (found.init_timeout, found.peer_timeout);
        Ok(settings)
    }

    #[track_caller]
    fn unwrap_or_panic<T>(&self, outcome: Result<T, TestError>) -> T {
        match outcome {
            Ok(results) => results,
            Err(failure) if self.faults.is_none() => panic!("{failure}"),
            Err(failure) => panic!("{failure}\n(with faults from seed {})", self.faults.seed),
        }
    }
}

type TestError = Box<dyn std::error::Error + Send + Sync>;

fn describe_panic(rank: usize, payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)");
    format!("rank {rank} panicked: {text}")
}
