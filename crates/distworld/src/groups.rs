//! The one process-wide cache of *groups*: the worlds that this process has joined, in the order in
//! which it joined them. It lets a second `init` return the first one's world.
//!
//! The cache holds only weak references, so dropping the program's last handle still shuts a group
//! down. Invariant: it never hands out a group that has failed or been closed, and a fork of a
//! process that held a launched group, or was joining one, never joins in its place.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use dist_comm::{Error, ErrorKind, Result, Transport};
use dist_env::Backend;
use dist_rdzv::guest::{LeakOnFork, Origin, without_forks};
use dist_spawn::Member;

use crate::comm::Comm;
use crate::logs::start_logs;

/// Both statics are locked only [`without_forks`], since a forked child reads them.
static GROUPS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The lock that a thread holds while it joins, so that two threads never join as the same rank at
/// once. It and its results live only while some thread is joining or waiting to.
static JOIN_QUEUE: Mutex<Weak<LeakOnFork<Mutex<JoinResults>>>> = Mutex::new(Weak::new());

thread_local! {
    /// The world of a test whose ranks are threads.
    static TEST_WORLD: RefCell<Weak<Member>> = const { RefCell::new(Weak::new()) };
}

#[derive(Clone)]
struct Entry {
    member: Weak<Member>,
    /// The process that is this rank. A world of one that no launcher started has none, and forks keep it.
    rank: Option<Origin>,
}

impl Entry {
    fn is_inherited(&self) -> bool {
        self.rank.is_some_and(Origin::is_inherited)
    }
}

/// The results that a joining thread leaves for the threads that wait behind it.
#[derive(Default)]
struct JoinResults {
    /// Keeps the new group alive for the waiting threads, in case the thread that formed it drops
    /// its handle before they have looked in the cache.
    formed: Option<Arc<Member>>,
    /// The last failed join, and when it failed. Threads that were already waiting return this
    /// error, rather than each time out in turn.
    failed: Option<(Backend, Instant, Error)>,
}

/// Which cached groups a caller accepts.
#[derive(Clone, Copy)]
pub(crate) struct GroupFilter {
    pub backend: Backend,
    /// Whether it accepts the world of one that a process with no launcher gets.
    pub allows_singleton: bool,
}

impl GroupFilter {
    fn matches(self, member: &Member) -> bool {
        // Every rank sees the same transport, so all of them reuse a group or none does.
        let has_backend = match (self.backend, member.communicator.transport()) {
            (Backend::Any, _) | (Backend::Shm, Transport::Shm) | (Backend::Tcp, Transport::Tcp) => {
                true
            }
            (backend, _) => backend == member.backend,
        };
        has_backend && (self.allows_singleton || member.launcher.is_some())
    }
}

/// The first healthy group that matches `filter`. Never waits for a join.
pub(crate) fn find(filter: GroupFilter) -> Option<Arc<Member>> {
    let is_healthy = |member: &Arc<Member>| member.communicator.health().is_ok();
    if let Some(member) = TEST_WORLD.with_borrow(Weak::upgrade) {
        return Some(member).filter(is_healthy);
    }
    // An upgraded reference may turn out to be a group's last handle, and dropping that waits for
    // peers. Work on a copy of the list, so that the lock is not held meanwhile.
    let groups = without_forks(|| lock(&GROUPS).clone());
    let own = groups.iter().filter(|entry| !entry.is_inherited());
    own.filter_map(|entry| entry.member.upgrade())
        .filter(is_healthy)
        .find(|member| filter.matches(member))
}

/// The group that [`find`] gives, or else the one that `join` forms.
pub(crate) fn find_or_join(
    filter: GroupFilter,
    join: impl FnOnce() -> Result<Option<Member>>,
) -> Result<Option<Arc<Member>>> {
    if let Some(member) = TEST_WORLD.with_borrow(Weak::upgrade) {
        // A test's threads have no launcher through which to join again, so a failed world is an
        // error.
        return member.communicator.health().map(|()| Some(member));
    }
    if let Some(member) = find(filter) {
        return Ok(Some(member));
    }
    let (arrived, queue) = (Instant::now(), enter_queue()?);
    let mut results = lock(&queue);
    if let Some(member) = find(filter) {
        return Ok(Some(member));
    }
    if let Some((backend, failed_at, error)) = &results.failed
        && *backend == filter.backend
        && *failed_at > arrived
    {
        return Err(error.clone());
    }
    start_logs();
    let joined = join().inspect_err(|error| {
        // Share only an error that blames a rank, which may have taken the whole timeout. Other
        // errors come quickly, and may be due to this caller's own config.
        results.failed = error.culprit().map(|_| (filter.backend, Instant::now(), error.clone()));
    })?;
    if let Some(Member { communicator: world, launcher, .. }) = &joined {
        let (rank, size, transport) = (world.rank(), world.size(), world.transport());
        let (launcher, took) = (launcher.map(|launcher| launcher.name()), arrived.elapsed());
        tracing::info!(rank, size, %transport, launcher, ?took, "joined");
    }
    let Some(member) = joined.map(Arc::new) else { return Ok(None) };
    add_to_cache(Arc::downgrade(&member));
    results.formed = Some(Arc::clone(&member));
    Ok(Some(member))
}

/// Fails in a fork of a rank. That has the launcher's variables too, and would join as a second copy of
/// its parent.
fn enter_queue() -> Result<Arc<LeakOnFork<Mutex<JoinResults>>>> {
    without_forks(|| {
        let mut current = lock(&JOIN_QUEUE);
        let queue =
            current.upgrade().unwrap_or_else(|| Arc::new(LeakOnFork::new(Mutex::default())));
        let is_held_by_parent = |it: &Entry| it.is_inherited() && it.member.strong_count() > 0;
        if queue.is_inherited() || lock(&GROUPS).iter().any(is_held_by_parent) {
            return Err(ErrorKind::Forked.into());
        }
        *current = Arc::downgrade(&queue);
        Ok(queue)
    })
}

fn add_to_cache(member: Weak<Member>) {
    let rank = member.upgrade().filter(|it| it.launcher.is_some()).map(|_| Origin::here());
    without_forks(|| {
        let mut groups = lock(&GROUPS);
        groups.retain(|entry| entry.member.strong_count() > 0);
        groups.push(Entry { member, rank });
    });
}

pub(crate) fn install_for_process(world: &Comm) {
    add_to_cache(world.downgrade());
}

pub(crate) fn install_for_thread(world: &Comm) {
    TEST_WORLD.set(world.downgrade());
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
