//! The handle of a nonblocking call.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::Communicator;
use super::scope::ScopeState;
use crate::progress::{Task, poll_once, until};
use crate::runtime::CommState;
use crate::types::{Error, ErrorKind, Result};
use crate::util::lock;

/// A call that is under way. It progresses in the background, and gives its buffers back when it is over.
///
/// Wait for it, test it, or `.await` it under any executor. Dropping it lets a send or a collective
/// finish by itself, and outside a [`scope`](Communicator::scope) cancels a receive. The error of a
/// dropped request fails its communicator, so that it is not lost.
pub struct Request<T> {
    task: Arc<Task>,
    cell: Arc<ResultCell<T>>,
    communicator: Communicator,
}

/// Where a task leaves its result, or the panic of the user's operator.
struct ResultCell<T> {
    outcome: Mutex<Option<std::thread::Result<Result<T>>>>,
    cancel: Arc<AtomicBool>,
    comm: Arc<CommState>,
    scope: Option<Arc<ScopeState>>,
}

impl<T: Send> Request<T> {
    /// Starts `operation`. `must_complete` says that peers wait for it.
    ///
    /// # Safety
    /// Whatever `operation` borrows must live until the request's task is done.
    pub(super) unsafe fn start(
        communicator: &Communicator,
        must_complete: bool,
        scope: Option<Arc<ScopeState>>,
        cancel: Arc<AtomicBool>,
        operation: impl Future<Output = Result<T>> + Send,
    ) -> Self {
        let comm = communicator.comm();
        let outcome = Mutex::new(None);
        let cell = Arc::new(ResultCell { outcome, cancel, comm: Arc::clone(comm), scope });
        let destination = Arc::clone(&cell);
        let operation: Pin<Box<dyn Future<Output = ()> + Send + '_>> = Box::pin(async move {
            let mut operation = pin!(operation);
            let outcome = until(|| {
                match panic::catch_unwind(AssertUnwindSafe(|| poll_once(operation.as_mut()))) {
                    Ok(Poll::Pending) => None,
                    Ok(Poll::Ready(result)) => Some(Ok(result)),
                    Err(payload) => Some(Err(payload)),
                }
            });
            let outcome = outcome.await;
            *lock(&destination.outcome) = Some(outcome);
        });
        // SAFETY: only the lifetime changes. A task drops its operation before it is done, and the
        // caller keeps the borrows alive until then.
        let operation: Pin<Box<dyn Future<Output = ()> + Send>> =
            unsafe { std::mem::transmute(operation) };
        let task = Task::new(comm.group.context, must_complete, operation);
        if let Some(scope) = &cell.scope {
            scope.add(&task, &cell.cancel);
        }
        if let Err(cause) = comm.process.progress.spawn(&task) {
            comm.fail_with(ErrorKind::system("start the progress thread", cause));
        }
        Self { task, cell, communicator: communicator.clone() }
    }
}

impl<T> Request<T> {
    /// Whether the call is over, so that [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> bool {
        self.cell.comm.process.progress.poll_task(&self.task, false)
    }

    /// Waits until the call is over. If its operator panicked, the panic goes on from here.
    ///
    /// # Errors
    /// Those of the blocking call.
    pub fn wait(self) -> Result<T> {
        self.communicator.block_on(self.task.finish());
        self.take()
    }

    /// Waits for all of `requests`, and returns their results in order.
    ///
    /// # Errors
    /// The first error, once all are over.
    pub fn wait_all(requests: impl IntoIterator<Item = Self>) -> Result<Vec<T>> {
        let requests: Vec<_> = requests.into_iter().collect();
        let results: Vec<_> = requests.into_iter().map(Self::wait).collect();
        results.into_iter().collect()
    }

    /// Waits for one of `requests`, removes it, and returns the index that it had and its result.
    /// Returns `None` if there are none.
    pub fn wait_any(requests: &mut Vec<Self>) -> Option<(usize, Result<T>)> {
        let first_over = until(|| requests.iter().position(|request| request.task.poll(false)));
        let index = requests.first()?.communicator.block_on(first_over);
        Some((index, requests.remove(index).wait()))
    }

    /// Takes back a receive that no message has matched, and returns `None`. Any other call is waited for.
    ///
    /// # Errors
    /// Those of the blocking call.
    pub fn cancel(self) -> Result<Option<T>> {
        self.cell.cancel.store(true, Ordering::Relaxed);
        let is_receive = !self.task.must_complete;
        match self.wait() {
            Err(error) if is_receive && found_no_message(&error) => Ok(None),
            result => result.map(Some),
        }
    }

    fn take(&self) -> Result<T> {
        let outcome = lock(&self.cell.outcome).take();
        outcome.map_or_else(
            || Err(ErrorKind::Cancelled.into()),
            |outcome| outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)),
        )
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.task.is_done_or_wake(context.waker()) {
            Poll::Ready(self.take())
        } else {
            Poll::Pending
        }
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        if self.cell.scope.is_some() || self.task.must_complete {
            return;
        }
        self.cell.cancel.store(true, Ordering::Relaxed);
        if !self.task.is_done() {
            // The task is polled here so that the receive is withdrawn at once. If that were left to the
            // background thread, it could still take a message that is meant for the next receive.
            self.cell.comm.process.progress.poll_task(&self.task, true);
        }
    }
}

/// A receive that is cancelled before a match may also end with `PeerLeft`, if its sender exits first.
fn found_no_message(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLeft { .. })
}

impl<T> Drop for ResultCell<T> {
    fn drop(&mut self) {
        if let Some(Ok(Err(error))) = lock(&self.outcome).take()
            && !(self.cancel.load(Ordering::Relaxed) && found_no_message(&error))
        {
            self.comm.fail_with(error.kind().clone());
            if let Some(scope) = &self.scope {
                lock(&scope.first_error).get_or_insert(error);
            }
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("is_over", &self.task.is_done()).finish_non_exhaustive()
    }
}
