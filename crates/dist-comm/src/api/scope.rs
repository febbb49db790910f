//! Nonblocking calls on borrowed buffers. A scope ends, by returning or by unwinding, only when all its
//! tasks are done, because until then any thread may read or write those buffers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::{Communicator, Nonblocking};
use crate::progress::Task;
use crate::types::{Error, Result};
use crate::util::lock;

/// What a scope knows of the calls that were started in it.
#[derive(Default)]
pub(super) struct ScopeState {
    /// Each with the flag that cancels it, if it is a receive.
    tasks: Mutex<Vec<(Arc<Task>, Arc<AtomicBool>)>>,
    /// The first error that nobody waited for.
    pub first_error: Mutex<Option<Error>>,
}

impl ScopeState {
    pub(super) fn add(&self, task: &Arc<Task>, cancel: &Arc<AtomicBool>) {
        let mut tasks = lock(&self.tasks);
        // A scope may span a whole run, so finished tasks must not pile up.
        if tasks.len() == tasks.capacity() {
            tasks.retain(|(task, _)| !task.is_done());
        }
        tasks.push((Arc::clone(task), Arc::clone(cancel)));
    }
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
        let state = Arc::new(ScopeState::default());
        // SAFETY: `WaitForAll` waits for every task before this returns, and `work` only borrows it.
        let scope = unsafe { Nonblocking::new(self, Some(Arc::clone(&state))) };
        let result = {
            let _wait = WaitForAll(self, &state);
            work(&scope).inspect_err(|_| {
                let tasks = lock(&state.tasks);
                tasks.iter().for_each(|(_, cancel)| cancel.store(true, Ordering::Relaxed));
            })
        };
        let first_error = lock(&state.first_error).take();
        result.and_then(|value| first_error.map_or(Ok(value), Err))
    }
}

/// Ends a scope, however it is left.
struct WaitForAll<'a>(&'a Communicator, &'a ScopeState);

impl Drop for WaitForAll<'_> {
    fn drop(&mut self) {
        // Tasks contain the panics of the user's code, so only a bug in this crate could unwind from
        // here. That would free buffers which are still posted.
        let guard = AbortOnUnwind;
        let mut tasks = std::mem::take(&mut *lock(&self.1.tasks));
        tasks.retain(|(task, _)| !task.is_done());
        if std::thread::panicking() && !tasks.is_empty() {
            self.0.comm().fail_by_panic();
        }
        tasks.iter().for_each(|(task, _)| self.0.block_on(task.finish()));
        std::mem::forget(guard);
    }
}

struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
