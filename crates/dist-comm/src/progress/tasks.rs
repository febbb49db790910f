//! Tasks, which are the nonblocking calls that run as futures: collectives, and messages on MLX's ring.
//!
//! A task runs code of the user's: operators, the destructors of buffers, and wakers. Any thread may
//! poll any task, and a scope that unwound out of its wait would free buffers that are still posted.
//! So all such code runs under [`contain`].

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use crate::types::ContextId;
use crate::util::lock;

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub(crate) trait Task: Send + Sync {
    /// Polls the operation, unless another thread is doing so now. Returns whether it is done. It never
    /// unwinds.
    fn poll(&self) -> bool;

    /// Once this is true the task owns nothing of the user's but its result, which makes it harmless to
    /// drop anywhere.
    fn is_done(&self) -> bool;

    /// Whether it is on this communicator, and peers wait for it, as they do for a send or a collective
    /// but not for a receive.
    fn is_owed_on(&self, context: ContextId) -> bool;
}

/// Runs the user's code on behalf of a call, and stops its panic, which the panic hook has reported
/// already. The payload is leaked, because its destructor could panic again.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let was_in_callback = IS_IN_CALLBACK.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok();
    IS_IN_CALLBACK.set(was_in_callback);
    result
}

/// Whether this thread is inside [`contain`]. An operator or a buffer's destructor can call back into
/// this crate from there, and must not wait for the call that runs it.
pub(crate) fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// The tasks that can advance. A collective that waits for earlier ones is not here but in its
/// communicator's queue, so it costs nothing meanwhile.
#[derive(Default)]
pub(crate) struct Tasks(Mutex<Vec<Arc<dyn Task>>>);

impl Tasks {
    pub(crate) fn add(&self, task: Arc<dyn Task>) {
        lock(&self.0).push(task);
    }

    /// Polls every task once.
    pub(crate) fn poll_all(&self) {
        self.pending().iter().for_each(|task| _ = task.poll());
    }

    pub(crate) fn pending(&self) -> SmallVec<[Arc<dyn Task>; 4]> {
        let mut tasks = lock(&self.0);
        tasks.retain(|task| !task.is_done());
        tasks.iter().cloned().collect()
    }
}
