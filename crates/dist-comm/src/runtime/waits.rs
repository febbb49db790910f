//! Records what each thread of the program waits for, so that deadlocks can be found.
//!
//! A wait is recorded when its thread first goes to sleep, so a short one costs nothing. Leaving
//! one out, as those with a time limit of their own are, can hide a deadlock, but never make one up: a thread with no
//! recorded wait counts as running.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use super::ProcessState;
use super::comm::STALL;
use crate::control::status::{Census, Solitary};
use crate::link::RequestId;
use crate::progress::{activity, is_in_callback, until};
use crate::sys;
use crate::types::{Call, ContextId};
use crate::util::{IdMap, lock};

/// How many threads have a recorded wait, in all the worlds that this process has joined.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// What one wait is for.
#[derive(Default)]
pub(crate) struct Awaited {
    pub requests: SmallVec<[RequestId; 1]>,
    /// The number of a scope, for all its sends and receives; or 0.
    pub scope: u32,
    /// Each with its communicator and number.
    pub collectives: Vec<(ContextId, u64)>,
    /// With whether it has a deadline.
    pub shrink: Option<(ContextId, Call, bool)>,
    /// The wait can end with so many of all these unfinished.
    pub spare: usize,
}

/// The waits of a process.
#[derive(Default)]
pub(super) struct Waits {
    pub record: Mutex<Record>,
    /// Who waited for whom, and the stamp of this process's last call at that time.
    pub likely_deadlock: Mutex<Option<(u64, Arc<str>)>>,
    solitary: Mutex<Option<Solitary>>,
}

#[derive(Clone, Default)]
pub(super) struct Record {
    /// Grows whenever a wait begins or ends.
    pub version: u64,
    pub threads: Vec<ThreadWait>,
    /// For each communicator, the last collective that an executor has awaited.
    pub awaited: IdMap<ContextId, u64>,
}

#[derive(Clone)]
pub(super) struct ThreadWait {
    /// Its requests and its scope are marked with this. Their own numbers would not do, since another
    /// thread may reuse those before the wait is struck off.
    pub id: u32,
    pub collectives: Vec<(ContextId, u64)>,
    pub shrink: Option<(ContextId, Call, bool)>,
    pub spare: usize,
}

/// Keeps one wait on record, from when it sleeps until this drops.
pub(crate) struct Watch<'a> {
    process: &'a ProcessState,
    /// Its id; and when it began, if it is for messages and has yet to be logged.
    recorded: Option<(u32, Option<Duration>)>,
}

impl Awaited {
    pub(crate) fn request(request: RequestId) -> Self {
        Self { requests: [request].into(), ..Self::default() }
    }

    pub(crate) fn collective(context: ContextId, seq: u64) -> Self {
        Self { collectives: vec![(context, seq)], ..Self::default() }
    }
}

impl ProcessState {
    /// Waits, with no time limit, until `poll` gives a value. It must give none before what is `awaited`
    /// has finished.
    #[inline]
    pub(crate) fn wait_for<T>(
        &self,
        awaited: impl Fn() -> Awaited,
        mut poll: impl FnMut() -> Option<T>,
    ) -> T {
        let mut watch = Watch::new(self);
        self.progress.block_on(until(|| {
            poll().or_else(|| {
                watch.on_pending(&awaited);
                None
            })
        }))
    }

    /// Who waits for whom, if this process was found in a likely deadlock and has made no call since.
    pub(crate) fn likely_deadlock(&self) -> Option<Arc<str>> {
        let (stamp, waits) = lock(&self.waits.likely_deadlock).clone()?;
        (stamp == self.history.last_stamp()).then_some(waits)
    }

    /// An executor waits to be woken by this collective.
    pub(crate) fn on_await(&self, context: ContextId, seq: u64) {
        let awaited = &mut lock(&self.waits.record).awaited;
        awaited.entry(context).and_modify(|last| *last = seq.max(*last)).or_insert(seq);
    }
}

impl<'a> Watch<'a> {
    #[inline]
    pub(crate) fn new(process: &'a ProcessState) -> Self {
        Self { process, recorded: None }
    }

    /// Follows each poll that leaves the wait unfinished. The caller must hold no lock.
    #[inline]
    pub(crate) fn on_pending(&mut self, awaited: impl FnOnce() -> Awaited) {
        if activity::is_about_to_park() {
            self.before_sleep(awaited);
        }
    }

    #[cold]
    fn before_sleep(&mut self, awaited: impl FnOnce() -> Awaited) {
        let (process, now) = (self.process, self.process.progress.clock.now());
        // A wait inside a callback is on a thread that has one on record already, or is the library's own.
        // MLX's ring has no means to ask the other ranks.
        if is_in_callback() || process.protocol.bare_messages().is_some() {
            return;
        }
        let (_, unlogged) = self.recorded.get_or_insert_with(|| begin(process, awaited(), now));
        if unlogged.take_if(|since| now - *since >= STALL).is_some() {
            tracing::trace!(rank = process.me.world_rank, "waiting for a message");
        }
        if process.control.parameters().is_none() {
            let mut solitary = lock(&process.waits.solitary);
            solitary.get_or_insert_with(|| Solitary::new(&process.me)).poll(
                now,
                &process.me,
                process,
            );
        }
    }
}

fn begin(process: &ProcessState, awaited: Awaited, now: Duration) -> (u32, Option<Duration>) {
    let Awaited { requests, scope, collectives, shrink, spare } = awaited;
    let id = {
        let mut record = lock(&process.waits.record);
        record.version += 1;
        let id = (record.version as u32).max(1);
        record.threads.push(ThreadWait { id, collectives, shrink, spare });
        id
    };
    WAITING.fetch_add(1, Ordering::Relaxed);
    let has_messages = !requests.is_empty() || scope != 0;
    if has_messages {
        process.links.lock().mark_waited(id, &requests, scope);
    }
    (id, has_messages.then_some(now))
}

#[cold]
fn end(process: &ProcessState, id: u32) {
    WAITING.fetch_sub(1, Ordering::Relaxed);
    let mut record = lock(&process.waits.record);
    record.version += 1;
    record.threads.retain(|wait| wait.id != id);
}

impl Drop for Watch<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some((id, _)) = self.recorded {
            end(self.process, id);
        }
    }
}

impl Waits {
    /// `None` if a wait has begun or ended since `record` was copied, or the system will not count threads.
    pub(super) fn census(&self, record: &Record) -> Option<Census> {
        let (address_space, threads) = (address_space()?, program_threads()?);
        let Record { version, threads: waits, .. } = record;
        let census = Census { address_space, threads, waiting: waits.len(), version: *version };
        (lock(&self.record).version == *version).then_some(census)
    }
}

/// A hint of whether a census would find every thread waiting, in one world or another.
pub(super) fn are_all_waiting() -> bool {
    program_threads().is_some_and(|threads| threads <= WAITING.load(Ordering::Relaxed))
}

/// All threads but the library's own, and so those too that the library has never seen. It is never too low.
fn program_threads() -> Option<usize> {
    let (all, own) = dist_rdzv::guest::with_own_threads(sys::thread_count);
    all?.checked_sub(own)
}

/// A number that no other process has. A pid would not do, since containers repeat them.
fn address_space() -> Option<u64> {
    static RANDOM: AtomicU64 = AtomicU64::new(0);
    if RANDOM.load(Ordering::Relaxed) == 0 {
        let drawn = sys::random_id().ok()? | 1;
        _ = RANDOM.compare_exchange(0, drawn, Ordering::Relaxed, Ordering::Relaxed);
    }
    // A forked child inherits the random part.
    Some(RANDOM.load(Ordering::Relaxed) ^ u64::from(std::process::id()))
}
