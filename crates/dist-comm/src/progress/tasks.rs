//! Tasks, which are the operations of nonblocking calls, and the background thread that polls them.
//!
//! A task runs code of the user's: operators, the destructors of buffers, and wakers. Any thread may
//! poll any task, and a scope that unwound out of its wait would free buffers that are still posted.
//! So no panic leaves [`Task::poll`], and a task that is done owns nothing of the user's, which makes
//! it harmless to drop anywhere.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::{Backoff, ProgressEngine, activity, poll_once, until};
use crate::types::ContextId;
use crate::util::lock;

/// The background thread takes its time from the user's computation, so it parks sooner than a caller.
const BACKGROUND_YIELD_FOR: Duration = Duration::from_micros(50);

type TaskFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Task {
    pub context: ContextId,
    /// Whether peers wait for it, as they do for a send or a collective but not for a receive.
    pub must_complete: bool,
    operation: Mutex<Option<TaskFuture>>,
    is_done: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Task {
    pub(crate) fn new(context: ContextId, must_complete: bool, operation: TaskFuture) -> Arc<Self> {
        let (operation, waker) = (Mutex::new(Some(operation)), Mutex::new(None));
        Arc::new(Self { context, must_complete, operation, is_done: false.into(), waker })
    }

    /// Whether this thread is inside a task. An operator or a buffer's destructor can call back into
    /// this crate from there, and must not wait for the task that runs it.
    pub(crate) fn is_current() -> bool {
        IS_IN_TASK.get()
    }

    /// Once this is true the operation has been dropped, and with it all that it borrowed.
    pub(crate) fn is_done(&self) -> bool {
        self.is_done.load(Ordering::Acquire)
    }

    /// Returns whether the task is done. If it is not, `waker` will be woken when it is.
    pub(crate) fn is_done_or_wake(&self, waker: &Waker) -> bool {
        let waker = waker.clone();
        // `poll` sets `is_done` before it takes this lock, so it cannot miss a waker stored here.
        let mut stored = lock(&self.waker);
        let is_done = self.is_done();
        let unused = if is_done { Some(waker) } else { stored.replace(waker) };
        // A waker's destructor is the user's code, so it must not run under the lock.
        drop((stored, unused));
        is_done
    }

    /// Drives the task until it is done.
    pub(crate) fn finish(&self) -> impl Future<Output = ()> {
        until(|| self.poll(false).then_some(()))
    }

    /// Polls the operation, and returns whether it is done. If another thread is polling it now, this
    /// one waits for its own turn only if it `must_poll`.
    pub(crate) fn poll(&self, must_poll: bool) -> bool {
        // The last poll before parking arranges the wake-up, so that one must not be skipped.
        let must_poll = (must_poll || activity::is_about_to_park()) && !Self::is_current();
        let operation =
            if must_poll { Some(lock(&self.operation)) } else { self.operation.try_lock().ok() };
        let Some(mut operation) = operation else { return self.is_done() };
        activity::on_behalf(|| {
            let Some(future) = operation.as_mut() else { return };
            let was_in_task = IS_IN_TASK.replace(true);
            if contain(|| poll_once(future.as_mut())) != Some(Poll::Pending) {
                contain(|| drop(operation.take()));
                self.is_done.store(true, Ordering::Release);
                activity::mark_wakeup();
            }
            IS_IN_TASK.set(was_in_task);
        });
        drop(operation);
        let is_done = self.is_done();
        let waker = if is_done { lock(&self.waker).take() } else { None };
        waker.and_then(|waker| contain(|| waker.wake()));
        is_done
    }
}

/// Runs the user's code and stops its panic, which the panic hook has reported already. The payload
/// is leaked, because its destructor could panic again.
fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

/// The tasks that are not done yet.
#[derive(Default)]
pub(crate) struct TaskQueue {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    pending: Vec<Arc<Task>>,
    has_thread: bool,
    is_stopped: bool,
}

impl TaskQueue {
    /// Polls every pending task once. Returns whether all are done.
    pub(crate) fn poll_all(&self) -> bool {
        self.pending().iter().filter(|task| !task.poll(false)).count() == 0
    }

    pub(crate) fn pending(&self) -> Vec<Arc<Task>> {
        let mut state = lock(&self.state);
        state.pending.retain(|task| !task.is_done());
        state.pending.clone()
    }

    /// Lets the background thread end once nothing is pending.
    pub(crate) fn stop(&self) {
        lock(&self.state).is_stopped = true;
        self.has_work.notify_one();
    }
}

impl ProgressEngine {
    /// Polls a new task once on this thread, so that tasks begin in the order of their calls, and then
    /// queues it. If the background thread cannot be started, the task stays queued, and waits poll it.
    pub(crate) fn spawn(self: &Arc<Self>, task: &Arc<Task>) -> io::Result<()> {
        if self.poll_task(task, true) {
            return Ok(());
        }
        let mut state = lock(&self.tasks.state);
        state.pending.push(Arc::clone(task));
        if !state.has_thread {
            let (engine, thread) = (Arc::clone(self), std::thread::Builder::new());
            thread.name("dist-progress".to_owned()).spawn(move || engine.run_tasks())?;
            state.has_thread = true;
        }
        drop(state);
        self.tasks.has_work.notify_one();
        self.wake_all();
        Ok(())
    }

    /// [`Task::poll`], from outside any wait.
    pub(crate) fn poll_task(&self, task: &Task, must_poll: bool) -> bool {
        let is_done = task.poll(must_poll);
        self.wake_if_needed();
        is_done
    }

    /// The background thread.
    fn run_tasks(&self) {
        loop {
            let is_idle = |state: &mut State| {
                state.pending.retain(|task| !task.is_done());
                state.pending.is_empty() && !state.is_stopped
            };
            let state = self.tasks.has_work.wait_while(lock(&self.tasks.state), is_idle);
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            if state.pending.is_empty() {
                state.has_thread = false;
                return;
            }
            drop(state);
            let all_done = pin!(until(|| self.tasks.poll_all().then_some(())));
            self.drive(Backoff::new(0, BACKGROUND_YIELD_FOR), all_done);
        }
    }
}
