//! Nonblocking operations, and the background thread that drives them while any is pending.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};

use super::{BACKGROUND_YIELD_FOR, Backoff, activity, drive, poll_once, until};
use crate::runtime::ProcessState;
use crate::types::ContextId;
use crate::util::lock;

type Operation = Pin<Box<dyn Future<Output = ()> + Send>>;

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// One pending operation. Any thread may advance it.
pub(crate) struct Task {
    pub context: ContextId,
    /// Whether peers need it to finish. They do not need a receive.
    pub must_complete: bool,
    operation: Mutex<Option<Operation>>,
    is_done: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Task {
    pub(crate) fn new(context: ContextId, must_complete: bool, operation: Operation) -> Arc<Self> {
        let operation = Mutex::new(Some(operation));
        Arc::new(Self {
            context,
            must_complete,
            operation,
            is_done: false.into(),
            waker: None.into(),
        })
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

    /// Has `waker` woken when the task is done. Check `is_done` afterwards.
    pub(crate) fn notify(&self, waker: &Waker) {
        *lock(&self.waker) = Some(waker.clone());
    }

    /// Drives the task until it is done.
    pub(crate) fn finish(&self) -> impl Future<Output = ()> {
        until(|| {
            self.advance(false);
            self.is_done().then_some(())
        })
    }

    /// Polls the operation. If another thread is doing so, that is enough unless `must_poll`.
    /// It never unwinds, since a scope that stopped waiting halfway would free borrowed buffers.
    pub(crate) fn advance(&self, must_poll: bool) {
        // A poll before sleeping arranges the wake-up, so that one must not be skipped.
        let must_poll = (must_poll || activity::is_about_to_park()) && !Self::is_current();
        let operation =
            if must_poll { Some(lock(&self.operation)) } else { self.operation.try_lock().ok() };
        let Some(mut operation) = operation else { return };
        activity::on_behalf(|| {
            let Some(future) = operation.as_mut() else { return };
            let was_in_task = IS_IN_TASK.replace(true);
            let poll = contain(|| poll_once(future.as_mut()));
            IS_IN_TASK.set(was_in_task);
            if poll != Some(Poll::Pending) {
                *operation = None;
                self.is_done.store(true, Ordering::Release);
                activity::news();
            }
        });
        drop(operation);
        let waker = if self.is_done() { lock(&self.waker).take() } else { None };
        waker.and_then(|waker| contain(|| waker.wake()));
    }
}

/// Runs the user's destructor or waker on a thread that is not the user's. The panic hook has
/// reported a panic already, and dropping its payload could raise another.
fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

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
    /// Begins a task on this thread, so that tasks begin in the order of their calls. If the background
    /// thread cannot be started, the task is still pending, and waits advance it.
    pub(crate) fn start(process: &Arc<ProcessState>, task: &Arc<Task>) -> io::Result<()> {
        Self::nudge(process, task, true);
        if task.is_done() {
            return Ok(());
        }
        let mut state = lock(&process.tasks.state);
        state.pending.push(Arc::clone(task));
        if !state.has_thread {
            let process = Arc::clone(process);
            std::thread::Builder::new()
                .name("dist-progress".to_owned())
                .spawn(move || work(&process))?;
            state.has_thread = true;
        }
        drop(state);
        process.tasks.has_work.notify_one();
        process.sleep.wake_all();
        Ok(())
    }

    /// Advances a task from outside any wait.
    pub(crate) fn nudge(process: &ProcessState, task: &Task, must_poll: bool) {
        task.advance(must_poll);
        if activity::take().is_news() {
            process.sleep.wake_all();
        }
    }

    /// Advances every pending task once. Returns whether any is left.
    pub(crate) fn help(&self) -> bool {
        let pending = self.pending();
        pending.iter().for_each(|task| task.advance(false));
        pending.iter().any(|task| !task.is_done())
    }

    pub(crate) fn pending(&self) -> Vec<Arc<Task>> {
        let mut state = lock(&self.state);
        state.pending.retain(|task| !task.is_done());
        state.pending.clone()
    }

    /// Lets the thread end once nothing is pending.
    pub(crate) fn stop(&self) {
        lock(&self.state).is_stopped = true;
        self.has_work.notify_one();
    }
}

fn work(process: &ProcessState) {
    let tasks = &process.tasks;
    loop {
        let is_idle = |state: &mut State| {
            state.pending.retain(|task| !task.is_done());
            state.pending.is_empty() && !state.is_stopped
        };
        let mut state = tasks
            .has_work
            .wait_while(lock(&tasks.state), is_idle)
            .unwrap_or_else(PoisonError::into_inner);
        if state.pending.is_empty() {
            state.has_thread = false;
            return;
        }
        drop(state);
        drive(process, Backoff::new(0, BACKGROUND_YIELD_FOR), || {
            if tasks.help() { Poll::Pending } else { Poll::Ready(()) }
        });
    }
}
