//! Tells Python's threads that calls have ended. The threads that drive calls never take the GIL, so one
//! thread of Python's reads a queue of the calls that have futures, and completes those.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::Duration;

use pyo3::prelude::*;

use crate::call::Call;
use crate::errors::contain;

/// The end of one call. It is the waker of the call's last request.
#[derive(Default)]
pub struct End {
    state: Mutex<EndState>,
    changed: Condvar,
}

#[derive(Default)]
struct EndState {
    has_come: bool,
    /// The queue that is to get a key.
    subscriber: Option<(Sender<Option<u64>>, u64)>,
}

impl End {
    fn lock(&self) -> MutexGuard<'_, EndState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait(&self, limit: Duration) {
        drop(self.changed.wait_timeout_while(self.lock(), limit, |state| !state.has_come));
    }

    fn update(&self, change: impl FnOnce(&mut EndState)) {
        let mut state = self.lock();
        change(&mut state);
        if state.has_come {
            // A queue that has been dropped has no reader to tell.
            _ = state.subscriber.take().map(|(queue, key)| queue.send(Some(key)));
            self.changed.notify_all();
        }
    }
}

impl Wake for End {
    fn wake(self: Arc<Self>) {
        self.update(|state| state.has_come = true);
    }
}

/// A queue of the keys of calls that are over. `None` marks its end.
#[pyclass(frozen)]
pub struct Completions {
    sender: Sender<Option<u64>>,
    receiver: Mutex<Receiver<Option<u64>>>,
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }

    /// Queues `key` when `call` is over. A call can be watched only once.
    fn watch(&self, py: Python<'_>, call: &Call, key: u64) -> PyResult<()> {
        let end = contain(|| Ok(call.watch(py)))?;
        end.update(|state| state.subscriber = Some((self.sender.clone(), key)));
        Ok(())
    }

    fn next(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.receiver.lock().ok()?.recv().ok()?)
    }

    fn stop(&self) {
        _ = self.sender.send(None);
    }
}
