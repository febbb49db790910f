//! The handle of a nonblocking call. A send or a receive is a slot in the links' table (`message`), and
//! any other call is a task (`task`).

mod dropped;
mod many;
mod message;
mod task;

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub(super) use dropped::Innermost;
pub use many::{AnyRequest, wait_some};
use message::PostedMessage;
use task::RunningTask;
pub(super) use task::{Background, ScopeTasks};

use super::communicator::Handle;
use crate::types::{Error, ErrorKind, LONGEST_TIMEOUT, Result};

/// A call that is under way. It progresses in the background, and gives its buffers back when it is over.
///
/// Wait for it, test it, or `.await` it under any executor. Dropping it lets a send or a collective
/// finish by itself, and the error of such a call fails its communicator, so that it is not lost.
///
/// Outside a [`scope`](super::Communicator::scope), dropping a receive takes it back. If it had matched a
/// message, the next receive gets that message, so a receive is safe in a `select!`.
///
/// In a forked child, a request that the parent started is over, and fails with [`ErrorKind::Forked`]
/// unless it was complete from the start.
pub struct Request<T>(State<T>);

enum State<T> {
    /// The call was complete when it was made. `None` once the result has been taken.
    Ready(Option<T>),
    Message(PostedMessage<T>),
    Task(RunningTask<T>),
}

// SAFETY: a shared reference gives no access to the `T`, only to whether the call is over.
unsafe impl<T> Sync for Request<T> where T: Send {}
impl<T> Unpin for Request<T> {}

impl<T> Request<T> {
    /// Whether the call is over, so that [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn test(&self) -> bool {
        match &self.0 {
            State::Ready(_) => true,
            _ if self.is_inherited() => true,
            State::Message(message) => message.test(),
            State::Task(task) => task.test(),
        }
    }

    /// Waits until the call is over. If its operator panicked, the panic goes on from here.
    ///
    /// # Errors
    /// Those of the blocking call.
    #[inline]
    pub fn wait(self) -> Result<T> {
        match self.into_state() {
            State::Ready(value) => value.ok_or_else(|| ErrorKind::Cancelled.into()),
            State::Message(message) if message.handle.is_inherited() => {
                Err(message.handle.forked_error())
            }
            State::Task(task) if task.handle.is_inherited() => Err(task.handle.forked_error()),
            State::Message(message) => message.wait(),
            State::Task(task) => task.wait(),
        }
    }

    /// Waits until the call is over, for at most `timeout`, and returns whether it is. The call goes on
    /// either way, and nothing fails.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let (handle, end) = (self.handle(), Instant::now() + timeout.min(LONGEST_TIMEOUT));
        let is_over = || match &self.0 {
            State::Ready(_) => true,
            State::Message(message) => message.advance(),
            State::Task(task) => task.advance(),
        };
        self.test() || handle.is_some_and(|handle| handle.comm.process.wait_until(end, is_over))
    }

    /// Waits for all of `requests`, and returns their results in order.
    ///
    /// # Errors
    /// The first error, once all are over.
    pub fn wait_all(requests: impl IntoIterator<Item = Self>) -> Result<Vec<T>> {
        let requests: Vec<_> = requests.into_iter().collect();
        let (mut values, mut first_error) = (Vec::with_capacity(requests.len()), None);
        for request in requests {
            match request.wait() {
                Ok(value) => values.push(value),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error.map_or(Ok(values), Err)
    }

    /// Waits for one of `requests`, removes it, and returns the index that it had and its result.
    /// Returns `None` if there are none. [`wait_some`] takes requests of different types.
    pub fn wait_any(requests: &mut Vec<Self>) -> Option<(usize, Result<T>)> {
        let index = many::wait_first(requests)?;
        Some((index, requests.remove(index).wait()))
    }

    /// Takes back a receive that no message has matched, and returns `None`. Any other call is waited for.
    ///
    /// # Errors
    /// Those of the blocking call.
    pub fn cancel(self) -> Result<Option<T>> {
        let is_receive = match &self.0 {
            State::Ready(_) => false,
            _ if self.is_inherited() => false,
            State::Message(message) => message.cancel(),
            State::Task(task) => task.cancel(),
        };
        match self.wait() {
            Err(error) if is_receive && found_no_message(&error) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Lets the call finish by itself, and throws its result away. Unlike a dropped receive, a discarded
    /// one still takes its message. So this is how to give up on a reply whose sender would otherwise wait
    /// for it to be received. It is no error if the peer leaves first.
    pub fn discard(self) {
        match self.into_state() {
            State::Ready(_) => {}
            State::Message(message) => message.discard(),
            State::Task(task) => task.discard(),
        }
    }

    #[inline]
    fn into_state(self) -> State<T> {
        // SAFETY: `self` is never dropped or used again.
        unsafe { std::ptr::read(&ManuallyDrop::new(self).0) }
    }

    /// Whether it is under way in the process that this one was forked from.
    #[inline]
    fn is_inherited(&self) -> bool {
        self.handle().is_some_and(|handle| handle.is_inherited())
    }

    #[inline]
    fn handle(&self) -> Option<&Arc<Handle>> {
        match &self.0 {
            State::Ready(_) => None,
            State::Message(message) => Some(&*message.handle),
            State::Task(task) => Some(&task.handle),
        }
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let is_over = match &self.0 {
            State::Ready(_) => true,
            _ if self.is_inherited() => true,
            State::Message(message) => message.is_over_or_wake(context.waker()),
            State::Task(task) => task.is_over_or_wake(context.waker()),
        };
        if is_over {
            return Poll::Ready(std::mem::replace(&mut *self, Self(State::Ready(None))).wait());
        }
        if let Some(Handle { comm, .. }) = self.handle().map(|handle| &**handle) {
            comm.check_background(comm.process.progress.hand_over());
        }
        Poll::Pending
    }
}

/// Each kind of state has a destructor of its own. This one is part of the released interface.
impl<T> Drop for Request<T> {
    #[inline]
    fn drop(&mut self) {}
}

/// A receive that is cancelled before a match may also end with `PeerLeft`, if its sender exits first.
fn found_no_message(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLeft { .. })
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_over = !many::over(std::slice::from_ref(self), 1).is_empty();
        f.debug_struct("Request").field("is_over", &is_over).finish_non_exhaustive()
    }
}
