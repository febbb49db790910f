//! The one process-wide cache of groups, which it keeps in the order of forming.
//!
//! It holds no handle of its own, so the program's last drop still says goodbye. Invariant: it
//! never hands out a group that has failed or been closed.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use dist_comm::{Error, Result, Transport};
use dist_env::Backend;
use dist_spawn::Member;

use crate::comm::Comm;
use crate::logs::start_logs;

static GROUPS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());
/// Lives while any thread is forming a group or waiting to.
static QUEUE: Mutex<Weak<Mutex<Outcomes>>> = Mutex::new(Weak::new());

thread_local! {
    /// The world of a test whose ranks are threads.
    static THREADS_WORLD: RefCell<Weak<Member>> = const { RefCell::new(Weak::new()) };
}

/// What threads leave for those that wait behind them. Its lock is the right to join as this rank.
#[derive(Default)]
struct Outcomes {
    /// Outlives a thread that drops its handle before the next one has looked.
    formed: Option<Arc<Member>>,
    /// Spares each waiting thread a timeout of its own.
    failed: Option<(Backend, Instant, Error)>,
}

/// Which groups will do.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub backend: Backend,
    /// Whether the world of one of a process with no launcher will.
    pub may_be_alone: bool,
}

impl Wanted {
    fn is_met_by(self, member: &Member) -> bool {
        // Every rank sees the same transport, so all of them reuse a group or none does.
        let has_backend = match (self.backend, member.communicator.transport()) {
            (Backend::Any, _) | (Backend::Shm, Transport::Shm) | (Backend::Tcp, Transport::Tcp) => {
                true
            }
            (backend, _) => backend == member.backend,
        };
        has_backend && (self.may_be_alone || member.launcher.is_some())
    }
}

/// The first healthy group that will do. Never waits for a join.
pub(crate) fn find(wanted: Wanted) -> Option<Arc<Member>> {
    let is_healthy = |member: &Arc<Member>| member.communicator.health().is_ok();
    if let Some(member) = THREADS_WORLD.with_borrow(Weak::upgrade) {
        return Some(member).filter(is_healthy);
    }
    // Copied, since dropping what may be a last handle waits for peers.
    let groups = lock(&GROUPS).clone();
    groups
        .iter()
        .filter_map(Weak::upgrade)
        .filter(is_healthy)
        .find(|member| wanted.is_met_by(member))
}

/// The group that [`find`] gives, or else the one that `join` forms.
pub(crate) fn find_or(
    wanted: Wanted,
    join: impl FnOnce() -> Result<Option<Member>>,
) -> Result<Option<Arc<Member>>> {
    if let Some(member) = THREADS_WORLD.with_borrow(Weak::upgrade) {
        // Threads have no launcher through which to meet again.
        return member.communicator.health().map(|()| Some(member));
    }
    if let Some(member) = find(wanted) {
        return Ok(Some(member));
    }
    let (arrived, queue) = (Instant::now(), enter_queue());
    let mut outcomes = lock(&queue);
    if let Some(member) = find(wanted) {
        return Ok(Some(member));
    }
    if let Some((backend, failed_at, error)) = &outcomes.failed
        && *backend == wanted.backend
        && *failed_at > arrived
    {
        return Err(error.clone());
    }
    start_logs();
    let joined = join().inspect_err(|error| {
        // Other errors are quick, and may lie in this caller's config.
        outcomes.failed = error.culprit().map(|_| (wanted.backend, Instant::now(), error.clone()));
    })?;
    if let Some(Member { communicator: world, launcher, .. }) = &joined {
        let (rank, size, transport) = (world.rank(), world.size(), world.transport());
        let (launcher, took) = (launcher.map(|launcher| launcher.name()), arrived.elapsed());
        tracing::info!(rank, size, %transport, launcher, ?took, "joined");
    }
    let Some(member) = joined.map(Arc::new) else { return Ok(None) };
    remember(Arc::downgrade(&member));
    outcomes.formed = Some(Arc::clone(&member));
    Ok(Some(member))
}

fn enter_queue() -> Arc<Mutex<Outcomes>> {
    let mut current = lock(&QUEUE);
    let queue = current.upgrade().unwrap_or_default();
    *current = Arc::downgrade(&queue);
    queue
}

fn remember(member: Weak<Member>) {
    let mut groups = lock(&GROUPS);
    groups.retain(|member| member.strong_count() > 0);
    groups.push(member);
}

pub(crate) fn install_for_process(world: &Comm) {
    remember(world.downgrade());
}

pub(crate) fn install_for_thread(world: &Comm) {
    THREADS_WORLD.set(world.downgrade());
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
