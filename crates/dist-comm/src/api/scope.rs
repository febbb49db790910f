//! Nonblocking calls on borrowed buffers. A scope ends, by returning or by unwinding, only when all its
//! calls are over, because until then any thread may read or write those buffers.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::communicator::Handle;
use super::request::{Innermost, ScopeTasks};
use super::{Communicator, Nonblocking};
use crate::link::{Failure, ScopeId};
use crate::runtime::Awaited;
use crate::types::Result;
use crate::util::lock;

/// What a scope knows of the calls that were started in it. The links count its sends and receives.
#[derive(Default)]
pub(super) struct ScopeState {
    pub id: ScopeId,
    pub tasks: OnceLock<Arc<ScopeTasks>>,
}

impl Communicator {
    /// Starts calls on borrowed buffers, and returns when all of them are over. A panic in `work` fails
    /// the communicator, so that unwinding waits for no peer. An error from `work` cancels the receives
    /// that no message has matched, since their senders may be waiting for what it left undone.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let (right, left) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    /// let (edge, mut halo) = ([1.0f64; 8], [0.0f64; 8]);
    /// world.scope(|scope| {
    ///     scope.recv(&mut halo, left, 0);
    ///     scope.send(&edge, right, 0);
    ///     // ... update the interior ...
    ///     Ok(())
    /// })?;
    /// # assert_eq!(halo, edge);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// For an error of your own, return `Ok(Err(..))` and end in `??`. That cancels no receive.
    ///
    /// # Errors
    /// That of `work`, or else that of a call whose request was dropped.
    pub fn scope<'env, R>(&self, work: impl FnOnce(&Nonblocking<'env>) -> Result<R>) -> Result<R> {
        // SAFETY: the copy is never dropped, and `self` is borrowed for as long as it exists.
        let communicator = unsafe { std::ptr::read(self) };
        // SAFETY: `WaitForAll` waits for every call before this returns, and `work` only borrows it.
        let scope = unsafe { Nonblocking::new(communicator, Some(ScopeState::default())) };
        let scope = Borrowed(ManuallyDrop::new(scope));
        let (handle, state) =
            (&**self.handle(), scope.0.scope.as_ref().expect("it was just given one"));
        let mut unclaimed = None;
        let value = {
            let _wait = WaitForAll {
                handle,
                state,
                outer: Innermost::enter(&state.id),
                unclaimed: &mut unclaimed,
            };
            work(&scope.0).inspect_err(|_| state.cancel_receives(handle))
        }?;
        if self.is_inherited() {
            return Err(handle.forked_error());
        }
        if let Some(failure) = unclaimed {
            let error = handle.comm.request_error(*failure);
            // The thread that found the failure does this too, but may not have got to it yet.
            handle.comm.on_unclaimed(&error, None);
            return Err(error);
        }
        state.tasks.get().and_then(|tasks| lock(&tasks.first_error).take()).map_or(Ok(value), Err)
    }
}

/// A scope's calls, whose handle to the communicator is a copy that counts as no reference. Counting it
/// would be a noticeable part of a small halo exchange.
struct Borrowed<'env>(ManuallyDrop<Nonblocking<'env>>);

impl Drop for Borrowed<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.scope = None;
    }
}

impl ScopeState {
    #[cold]
    fn cancel_receives(&self, handle: &Handle) {
        if handle.is_inherited() {
            return;
        }
        if let number @ 1.. = self.id.get() {
            handle.comm.process.with_links(|links| links.cancel_scope(number));
        }
        if let Some(tasks) = self.tasks.get() {
            lock(&tasks.cancels).iter().for_each(|cancel| cancel.store(true, Ordering::Relaxed));
        }
    }
}

/// Ends a scope, however it is left.
struct WaitForAll<'a> {
    handle: &'a Handle,
    state: &'a ScopeState,
    outer: Innermost,
    /// Gets the first failure of a send or receive that nobody waited for.
    unclaimed: &'a mut Option<Box<Failure>>,
}

impl Drop for WaitForAll<'_> {
    #[inline]
    fn drop(&mut self) {
        let dropped = self.outer.leave();
        // If `work` has forked, then in the child no thread is left that could touch the buffers.
        if self.handle.is_inherited() {
            return;
        }
        // The panics of the user's code are contained, so only a bug in this crate could unwind from
        // here. That would free buffers which are still posted.
        let guard = AbortOnUnwind;
        let (comm, tasks) = (&self.handle.comm, self.state.tasks.get());
        let (process, number) = (&comm.process, Cell::new(self.state.id.get()));
        let mut unreleased = dropped.as_ref().map(|(_, request)| *request);
        let mut is_over = || {
            if number.get() != 0 {
                let polled = process.with_links(|links| {
                    unreleased.take().inspect(|&request| links.release(request, false, || None));
                    links.poll_scope(number.get()).ok_or_else(|| links.take_released())
                });
                match polled {
                    Ok(unclaimed) => {
                        *self.unclaimed = unclaimed;
                        number.set(0);
                    }
                    Err(released) if released.is_empty() => {}
                    Err(released) => process.drop_released(released),
                }
            }
            let has_tasks = || tasks.is_some_and(|tasks| tasks.pending.load(Ordering::Acquire) > 0);
            if has_tasks() {
                process.progress.tasks.poll_all();
            }
            number.get() == 0 && !has_tasks()
        };
        if is_over() {
            process.progress.wake_if_needed();
            process.progress.after_poll(false);
        } else {
            if std::thread::panicking() {
                comm.fail_by_panic();
            }
            let awaited = || {
                let last = tasks.map(|tasks| tasks.last_seq.load(Ordering::Relaxed));
                let collectives = Vec::from_iter(last.map(|seq| (comm.group.context, seq)));
                Awaited { scope: number.get(), collectives, ..Awaited::default() }
            };
            process.wait_for(awaited, || is_over().then_some(()));
        }
        std::mem::forget(guard);
    }
}

struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
