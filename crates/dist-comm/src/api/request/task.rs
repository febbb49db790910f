//! A nonblocking call that runs as a future, and its handle.
//!
//! The future is large, so it is made only when the call's turn comes. Until then a task holds just the
//! call's arguments.

use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use super::{Request, State, found_no_message};
use crate::api::caller::Caller;
use crate::api::communicator::Handle;
use crate::api::nonblocking::Nonblocking;
use crate::api::settings::Settings;
use crate::progress::{Task, activity, contain, is_in_callback, poll_once};
use crate::runtime::{Awaited, CommState, Turn};
use crate::types::{ContextId, Error, ErrorKind, Result, Site};
use crate::util::lock;

/// What a task's future owns of its call.
pub(in crate::api) struct Background {
    comm: Arc<CommState>,
    context: CallContext,
}

#[derive(Clone, Copy)]
struct CallContext {
    settings: Settings,
    site: Site,
    turn: Option<Turn>,
}

impl Background {
    pub(in crate::api) fn caller(&self) -> Caller<'_> {
        let CallContext { ref settings, site, turn } = self.context;
        Caller { comm: &self.comm, settings, site, turn }
    }
}

/// What a scope knows of the tasks that were started in it.
#[derive(Default)]
pub(in crate::api) struct ScopeTasks {
    pub pending: AtomicUsize,
    /// The number of its last collective, which is the last to finish; or 0.
    pub last_seq: AtomicU64,
    /// The flags that cancel its receives.
    pub cancels: Mutex<Vec<Arc<AtomicBool>>>,
    /// The first error that nobody waited for.
    pub first_error: Mutex<Option<Error>>,
}

/// The call's result, or the panic of the user's operator.
type Outcome<T> = std::thread::Result<Result<T>>;

enum Stage<T, S, F> {
    Queued(S, CallContext),
    Running(Pin<Box<F>>),
    Done(Outcome<T>),
    Taken,
}

struct Cell<T, S, F> {
    header: Header,
    stage: Mutex<Stage<T, S, F>>,
}

struct Header {
    comm: Arc<CommState>,
    scope: Option<Arc<ScopeTasks>>,
    /// A receive has one.
    cancel: Option<Arc<AtomicBool>>,
    /// Held while `is_done` is set, so that the handle and the poller agree on who drops the outcome.
    waker: Mutex<Option<Waker>>,
    /// The number of a collective that has a place in the queue.
    seq: Option<u64>,
    is_started: AtomicBool,
    is_done: AtomicBool,
    is_detached: AtomicBool,
    is_discarded: AtomicBool,
}

/// A task, as its handle sees it.
trait Job<T>: Task {
    fn header(&self) -> &Header;
    fn take(&self) -> Option<Outcome<T>>;
}

pub(super) struct RunningTask<T> {
    job: Arc<dyn Job<T>>,
    pub handle: Arc<Handle>,
}

impl<T: Send> Request<T> {
    /// Starts the future that `start` makes. A collective `is_ordered`: it runs after the earlier ones.
    /// Setting `cancel` must end a receive that has no message.
    ///
    /// # Safety
    /// Whatever `start` and its future borrow must live until the scope of `calls` has ended.
    pub(in crate::api) unsafe fn start<F: Future<Output = Result<T>> + Send>(
        calls: &Nonblocking<'_>,
        site: Site,
        is_ordered: bool,
        cancel: Option<Arc<AtomicBool>>,
        start: impl FnOnce(Background) -> F + Send,
    ) -> Self {
        let (handle, settings, scope) = (calls.handle(), calls.settings(), calls.scope_tasks());
        if let Some(scope) = scope {
            scope.add(cancel.as_ref());
        }
        let (comm, mut job) = (&handle.comm, None);
        let make = |turn: Option<Turn>| {
            if let Some((scope, turn)) = scope.zip(turn) {
                scope.last_seq.store(turn.seq(), Ordering::Relaxed);
            }
            let (waker, is_started, is_done, is_detached, is_discarded) = Default::default();
            let header = Header {
                comm: Arc::clone(comm),
                scope: scope.cloned(),
                cancel,
                waker,
                seq: turn.map(Turn::seq),
                is_started,
                is_done,
                is_detached,
                is_discarded,
            };
            let stage = Mutex::new(Stage::Queued(start, CallContext { settings, site, turn }));
            let cell: Arc<dyn Job<T> + '_> = Arc::new(Cell { header, stage });
            // SAFETY: only the lifetime changes. A task that is done holds nothing borrowed but its
            // outcome, and the caller keeps the borrows alive until it is done.
            let cell =
                unsafe { std::mem::transmute::<Arc<dyn Job<T> + '_>, Arc<dyn Job<T>>>(cell) };
            Arc::clone(job.insert(cell)) as Arc<dyn Task>
        };
        let due =
            if is_ordered { comm.reserve(settings.timeout(), make) } else { Some(make(None)) };
        let progress = &comm.process.progress;
        // The first poll is on this thread, so that tasks begin in the order of their calls.
        let is_done = due.is_some_and(|task| {
            task.poll() || finish_if_forked(comm, &*task) || {
                progress.tasks.add(task);
                activity::mark_wakeup();
                false
            }
        });
        progress.wake_if_needed();
        if !is_done {
            comm.check_background(progress.watch());
        }
        let job = job.expect("`make` has been called");
        Self(State::Task(RunningTask { job, handle: Arc::clone(handle) }))
    }
}

/// A stand-in's task only has to find out that it has failed. Seeing to that at once spares a forked child
/// the background thread, and leaves nothing pending in a scope that the child has inherited.
fn finish_if_forked(comm: &CommState, task: &dyn Task) -> bool {
    let is_forked = matches!(comm.failure(), Some(ErrorKind::Forked));
    while is_forked && !task.poll() {}
    is_forked
}

impl ScopeTasks {
    fn add(&self, cancel: Option<&Arc<AtomicBool>>) {
        self.pending.fetch_add(1, Ordering::Relaxed);
        if let Some(cancel) = cancel {
            let mut cancels = lock(&self.cancels);
            // A scope may span a whole run, so the flags of finished receives must not pile up.
            if cancels.len() == cancels.capacity() {
                cancels.retain(|cancel| Arc::strong_count(cancel) > 1);
            }
            cancels.push(Arc::clone(cancel));
        }
    }
}

impl<T: Send, S: FnOnce(Background) -> F + Send, F: Future<Output = Result<T>> + Send> Task
    for Cell<T, S, F>
{
    fn poll(&self) -> bool {
        // The last poll before parking arranges the wake-up, so that one must not be skipped.
        let must_poll = activity::is_about_to_park() && !is_in_callback();
        let stage = if must_poll { Some(lock(&self.stage)) } else { self.stage.try_lock().ok() };
        let Some(mut stage) =
            stage.filter(|it| matches!(**it, Stage::Queued(..) | Stage::Running(_)))
        else {
            return self.is_done();
        };
        self.header.is_started.store(true, Ordering::Relaxed);
        let mut outcome = None;
        activity::on_behalf(|| {
            contain(|| {
                outcome = match panic::catch_unwind(AssertUnwindSafe(|| self.step(&mut stage))) {
                    Ok(Poll::Pending) => return,
                    Ok(Poll::Ready(result)) => Some(Ok(result)),
                    Err(payload) => Some(Err(payload)),
                };
                drop(std::mem::replace(&mut *stage, Stage::Taken));
            });
        });
        let Some(outcome) = outcome else { return false };
        *stage = Stage::Done(outcome);
        drop(stage);
        self.finish();
        true
    }

    fn is_done(&self) -> bool {
        self.header.is_done.load(Ordering::Acquire)
    }

    fn is_owed_on(&self, context: ContextId) -> bool {
        self.header.cancel.is_none() && self.header.comm.group.context == context
    }
}

impl<T: Send, S: FnOnce(Background) -> F + Send, F: Future<Output = Result<T>> + Send>
    Cell<T, S, F>
{
    fn step(&self, stage: &mut Stage<T, S, F>) -> Poll<Result<T>> {
        if matches!(stage, Stage::Queued(..))
            && let Stage::Queued(start, context) = std::mem::replace(stage, Stage::Taken)
        {
            let background = Background { comm: Arc::clone(&self.header.comm), context };
            *stage = Stage::Running(Box::pin(start(background)));
        }
        let Stage::Running(future) = stage else { unreachable!("only such a task is polled") };
        poll_once(future.as_mut())
    }

    /// Publishes the outcome, or drops it if the handle is gone.
    fn finish(&self) {
        let header = &self.header;
        if header.seq.is_some() {
            header.comm.end_turn();
        }
        let mut waker = lock(&header.waker);
        if header.is_detached.load(Ordering::Relaxed) {
            drop(waker);
            contain(|| header.dispose(self.take()));
            waker = lock(&header.waker);
        }
        header.is_done.store(true, Ordering::Release);
        let waker = { waker }.take();
        waker.and_then(|waker| contain(|| waker.wake()));
        if let Some(scope) = &header.scope {
            scope.pending.fetch_sub(1, Ordering::Release);
        }
        activity::mark_wakeup();
    }
}

impl<T: Send, S: FnOnce(Background) -> F + Send, F: Future<Output = Result<T>> + Send> Job<T>
    for Cell<T, S, F>
{
    fn header(&self) -> &Header {
        &self.header
    }

    fn take(&self) -> Option<Outcome<T>> {
        match std::mem::replace(&mut *lock(&self.stage), Stage::Taken) {
            Stage::Done(outcome) => Some(outcome),
            _ => None,
        }
    }
}

impl Header {
    /// Drops an outcome that nobody will take. An error must not be lost.
    fn dispose<T>(&self, outcome: Option<Outcome<T>>) {
        let Some(Ok(Err(error))) = outcome else { return };
        let is_cancelled = self.cancel.as_ref().is_some_and(|it| it.load(Ordering::Relaxed));
        if self.is_discarded.load(Ordering::Relaxed) || (is_cancelled && found_no_message(&error)) {
            return;
        }
        let call = error.call().filter(|_| self.scope.is_none()).map(|call| call.to_string());
        self.comm.on_unclaimed(&error, call);
        if let Some(scope) = &self.scope {
            lock(&scope.first_error).get_or_insert(error);
        }
    }
}

impl<T> RunningTask<T> {
    pub(super) fn is_done(&self) -> bool {
        self.job.is_done()
    }

    /// Its communicator and number, if it is a collective.
    pub(super) fn collective(&self) -> Option<(ContextId, u64)> {
        Some((self.handle.comm.group.context, self.job.header().seq?))
    }

    /// Polls it, or those that it waits behind. Returns whether it is over.
    pub(super) fn advance(&self) -> bool {
        if self.is_done() {
            true
        } else if self.job.header().is_started.load(Ordering::Relaxed) {
            self.job.poll()
        } else {
            self.handle.comm.process.progress.tasks.poll_all();
            self.is_done()
        }
    }

    pub(super) fn test(&self) -> bool {
        let (is_over, progress) = (self.advance(), &self.handle.comm.process.progress);
        progress.wake_if_needed();
        progress.after_poll(!is_over);
        is_over
    }

    pub(super) fn wait(self) -> Result<T> {
        let awaited =
            || Awaited { collectives: Vec::from_iter(self.collective()), ..Awaited::default() };
        self.handle.comm.process.wait_for(awaited, || self.advance().then_some(()));
        match self.job.take() {
            Some(outcome) => outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)),
            None => Err(ErrorKind::Cancelled.into()),
        }
    }

    pub(super) fn is_over_or_wake(&self, waker: &Waker) -> bool {
        let waker = waker.clone();
        let mut stored = lock(&self.job.header().waker);
        let is_done = self.is_done();
        let unused = if is_done { Some(waker) } else { stored.replace(waker) };
        // A waker's destructor is the user's code, so it must not run under the lock.
        drop((stored, unused));
        if let Some((context, seq)) = self.collective().filter(|_| !is_done) {
            self.handle.comm.process.on_await(context, seq);
        }
        is_done
    }

    /// Returns whether it is a receive.
    pub(super) fn cancel(&self) -> bool {
        self.job.header().cancel.as_ref().map(|it| it.store(true, Ordering::Relaxed)).is_some()
    }

    pub(super) fn discard(self) {
        self.job.header().is_discarded.store(true, Ordering::Relaxed);
    }
}

impl<T> Drop for RunningTask<T> {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            // The future's destructors would act on the parent's communicator.
            return std::mem::forget(Arc::clone(&self.job));
        }
        let header = self.job.header();
        if header.scope.is_none() && !header.is_discarded.load(Ordering::Relaxed) && self.cancel() {
            // The receive is withdrawn at once. If that were left to the background thread, it could still
            // take a message that is meant for the next receive.
            self.test();
        }
        let waker = lock(&header.waker);
        let is_done = self.is_done();
        header.is_detached.store(!is_done, Ordering::Relaxed);
        drop(waker);
        if is_done {
            header.dispose(self.job.take());
        }
    }
}
