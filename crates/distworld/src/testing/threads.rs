//! A test's ranks as threads, which meet in memory and then use the real transports.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use dist_comm::{Communicator, Options};
use dist_env::{Settings, Vars};
use dist_rdzv::{MemoryStore, StoreExchange};
use dist_spawn::{Config, Member};

use super::{TestError, World, describe_panic};
use crate::comm::Comm;

/// The stack size of each rank's thread: as much as a main thread usually has.
const STACK: usize = 8 << 20;

/// What the communicator's hooks saw of one rank.
#[derive(Default)]
struct HookFlags {
    killed: AtomicBool,
    peer_failed: AtomicBool,
}

struct Run<'a> {
    plan: &'a World,
    settings: &'a Settings,
    store: MemoryStore,
    /// The ranks' failures in order of time, each with whether it may be only a consequence of
    /// another rank's.
    failures: Mutex<Vec<(bool, String)>>,
}

pub(super) fn run<T: Send>(
    plan: &World,
    settings: &Settings,
    body: impl Fn(Comm) -> T + Sync,
) -> Result<Vec<Option<T>>, TestError> {
    let run = Run { plan, settings, store: MemoryStore::default(), failures: Mutex::default() };
    let results = std::thread::scope(|scope| {
        let start = |rank| {
            let (run, body) = (&run, &body);
            let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK);
            thread.spawn_scoped(scope, move || run.rank(rank, body))
        };
        let threads = (0..plan.ranks).map(start).collect::<Result<Vec<_>, _>>()?;
        std::io::Result::Ok(threads.into_iter().map(|t| t.join().ok().flatten()).collect())
    })?;
    let failures = run.failures.into_inner().unwrap_or_else(PoisonError::into_inner);
    let root = failures.into_iter().min_by_key(|(is_consequence, _)| *is_consequence);
    root.map_or(Ok(results), |(_, message)| Err(message.into()))
}

impl Run<'_> {
    fn rank<T>(&self, rank: usize, body: impl Fn(Comm) -> T) -> Option<T> {
        let flags = Arc::new(HookFlags::default());
        let fail = |is_consequence, message| {
            self.failures
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((is_consequence, message));
        };
        let world = self.join(rank, &flags).map_err(|error| {
            fail(error.culprit().is_some(), format!("rank {rank} could not join: {error}"));
        });
        let world = world.ok()?;
        crate::groups::install_for_thread(&world);
        let outcome = catch_unwind(AssertUnwindSafe(|| body(world.clone())));
        if flags.killed.load(Ordering::SeqCst) {
            return None;
        }
        outcome.map(Some).unwrap_or_else(|payload| {
            fail(flags.peer_failed.load(Ordering::SeqCst), describe_panic(rank, &*payload));
            // Unwinding drops the last handle, which tells the other ranks of the panic.
            resume_unwind(payload)
        })
    }

    fn join(&self, rank: usize, flags: &Arc<HookFlags>) -> dist_comm::Result<Comm> {
        let Self { plan, settings, .. } = self;
        let (victim, reporter) = (Arc::clone(flags), Arc::clone(flags));
        let die = move || victim.killed.store(true, Ordering::SeqCst);
        let options = Options::default()
            .deadline(Instant::now() + settings.init_timeout.unwrap_or(World::DEFAULT_TIMEOUT))
            .backend(settings.backend.unwrap_or_default())
            .peer_timeout(settings.peer_timeout.unwrap_or(Settings::DEFAULT_PEER_TIMEOUT))
            .on_failure(move |_| reporter.peer_failed.store(true, Ordering::SeqCst));
        let options = settings.op_timeout.into_iter().fold(options, Options::op_timeout);
        let options = match plan.faults.is_none() {
            true => options,
            false => options.on_call(plan.faults.hook(rank, plan.ranks, die)),
        };
        let mut member = Member::singleton(&Config::new().seed(plan.faults.seed), &Vars::new())?;
        let mut exchange = StoreExchange::new(self.store.clone(), rank, plan.ranks);
        member.communicator = Communicator::join(&mut exchange, options)?;
        // As under our supervisor, so that `launch` and `attach` take this for a rank.
        member.launcher = Some(dist_env::Launcher::Distworld);
        (member.local_rank, member.local_size, member.device) = (rank, plan.ranks, Some(rank));
        Ok(Comm::world(Arc::new(member)))
    }
}
