//! One of PyTorch's calls while it is under way, and the wait for it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use distworld::{Request, Status};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::completions::End;
use crate::errors::{TIMEOUT_ADVICE, contain, convert, failure, refusal};
use crate::group::Shared;
use crate::options::duration;
use crate::tensors::Copies;
use crate::torch::Torch;

/// How long a wait goes on before Python may handle signals.
pub const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// A request of any type. Its result is the source, if it is a receive.
trait AnyRequest: Send {
    fn wait_timeout(&self, timeout: Duration) -> bool;
    fn poll(&mut self, waker: &Waker) -> Poll<distworld::Result<Option<usize>>>;
}

impl<T: Send> AnyRequest for (Request<T>, fn(&T) -> Option<usize>) {
    fn wait_timeout(&self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.0.test() } else { self.0.wait_timeout(timeout) }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<distworld::Result<Option<usize>>> {
        Pin::new(&mut self.0).poll(&mut Context::from_waker(waker)).map_ok(|value| self.1(&value))
    }
}

/// The unfinished requests of a call, in the order in which they end.
#[derive(Default)]
pub struct Requests(VecDeque<Box<dyn AnyRequest>>);

impl Requests {
    pub fn push<T: Send + 'static>(&mut self, request: Request<T>) {
        self.0.push_back(Box::new((request, (|_| None) as fn(&T) -> _)));
    }

    pub fn push_receive<B: Send + 'static>(&mut self, request: Request<(B, Status)>) {
        let source: fn(&(B, Status)) -> _ = |(_, status)| Some(status.source);
        self.0.push_back(Box::new((request, source)));
    }
}

enum Failure {
    OfRequest(distworld::Error),
    Other(String),
}

#[derive(Default)]
pub struct Pending {
    pub requests: Requests,
    pub copies: Copies,
    source: Option<usize>,
    /// It is no exception, since one that was raised would keep its frames, and through them this, alive.
    failure: Option<Failure>,
    /// Whether a wait for it has been interrupted, or has timed out.
    is_abandoned: bool,
    /// Made once a wait has lasted, or a future wants to know.
    end: Option<Arc<End>>,
}

impl Pending {
    /// Takes the results if the last request is over, and returns whether it is.
    ///
    /// Otherwise, if it has an `end`, distworld learns that somebody waits for it. Its own thread then drives
    /// the request, and the search for deadlocks counts it.
    fn settle(&mut self, py: Python<'_>) -> bool {
        let requests = &mut self.requests.0;
        let Some(last) = requests.back_mut() else { return true };
        if self.end.is_none() && !last.wait_timeout(Duration::ZERO) {
            return false;
        }
        let waker = self.end.clone().map(Waker::from);
        let Poll::Ready(last) = last.poll(waker.as_ref().unwrap_or(Waker::noop())) else {
            return false;
        };
        requests.pop_back();
        // A communicator's collectives end in order, unless it fails, and then they all end promptly.
        let earlier = requests.drain(..).map(|mut request| {
            loop {
                if let Poll::Ready(result) = request.poll(Waker::noop()) {
                    return result;
                }
                request.wait_timeout(SIGNAL_PERIOD);
            }
        });
        match earlier.fold(Ok(None), Result::and).and(last) {
            Ok(source) => {
                self.source = source;
                self.failure =
                    self.copies.copy_back(py).err().map(|it| Failure::Other(it.to_string()));
            }
            Err(error) => self.failure = Some(Failure::OfRequest(error)),
        }
        self.end.iter().for_each(Wake::wake_by_ref);
        true
    }

    /// Withdraws a receive. Its message is then left for a later one.
    fn cancel(&mut self, reason: String) {
        (self.requests, self.failure) = (Requests::default(), Some(Failure::Other(reason)));
        self.end.iter().for_each(Wake::wake_by_ref);
    }
}

/// The calls that a group must keep track of, whatever the program does with them. One with copies must have
/// put them back when a later barrier returns, and an abandoned one must not hold up the group's end.
#[derive(Default)]
pub struct Unsettled(Mutex<Vec<Arc<Mutex<Pending>>>>);

impl Unsettled {
    fn add(&self, py: Python<'_>, call: &Arc<Mutex<Pending>>) {
        lock(py, &self.0).push(Arc::clone(call));
    }

    /// Settles those that are over. Returns whether an abandoned one is left.
    pub fn settle(&self, py: Python<'_>) -> bool {
        let mut has_abandoned = false;
        lock(py, &self.0).retain(|call| {
            let mut call = lock(py, call);
            let is_pending = !call.settle(py);
            has_abandoned |= is_pending && call.is_abandoned;
            is_pending
        });
        has_abandoned
    }
}

fn lock<'a, T>(py: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
}

/// What a call is, as far as its wait must know.
#[derive(Clone, Copy)]
pub enum Kind {
    Collective,
    Send { dest: usize, tag: u32 },
    Receive { source: Option<usize>, tag: u32 },
}

/// Dropping it lets a collective or a send finish, which keeps the tensors' memory until then, and
/// withdraws a receive.
#[pyclass(frozen)]
pub struct Call {
    group: Arc<Shared>,
    kind: Kind,
    pending: Arc<Mutex<Pending>>,
    outputs: Vec<Py<PyAny>>,
    #[pyo3(get)]
    has_copies: bool,
}

impl Call {
    pub fn new(
        py: Python<'_>,
        group: Arc<Shared>,
        kind: Kind,
        pending: Pending,
        outputs: Vec<Py<PyAny>>,
    ) -> Self {
        let (has_copies, pending) = (!pending.copies.is_empty(), Arc::new(Mutex::new(pending)));
        if has_copies && matches!(kind, Kind::Collective) {
            group.unsettled.add(py, &pending);
        }
        Self { group, kind, pending, outputs, has_copies }
    }

    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, Pending> {
        lock(py, &self.pending)
    }

    /// Hands the call to distworld's thread, and gives what tells of its end.
    pub fn watch(&self, py: Python<'_>) -> Arc<End> {
        let mut pending = self.lock(py);
        let end = Arc::clone(pending.end.get_or_insert_default());
        if pending.settle(py) {
            end.wake_by_ref();
        }
        end
    }

    /// Waits with the GIL released. A collective's own timeout runs in distworld, from when it was made. As
    /// in Gloo, a message's runs only while somebody waits for it.
    pub fn wait_for(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<()> {
        if !self.lock(py).settle(py) {
            let limit = limit.or_else(|| (!self.is_collective()).then(|| self.group.timeout()));
            self.wait_in_slices(py, limit).inspect_err(|error| match self.kind {
                Kind::Receive { .. } => {
                    let reason = format!("this receive was withdrawn when its wait ended: {error}");
                    self.lock(py).cancel(reason);
                }
                _ if std::mem::replace(&mut self.lock(py).is_abandoned, true) => {}
                _ => self.group.unsettled.add(py, &self.pending),
            })?;
        }
        self.group.unsettled.settle(py);
        match &self.lock(py).failure {
            Some(Failure::OfRequest(error)) => Err(convert(py, error)),
            Some(Failure::Other(reason)) => Err(failure(py, reason)),
            None => Ok(()),
        }
    }

    /// This thread drives the call for the first slice, which is quickest, and then sleeps. The error is
    /// that of a signal's handler, or of the time being up.
    fn wait_in_slices(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<()> {
        let start = Instant::now();
        let left = || limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
        py.detach(|| {
            let pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
            pending.requests.0.back().map(|last| last.wait_timeout(left().min(SIGNAL_PERIOD)))
        });
        while !self.lock(py).settle(py) {
            py.check_signals()?;
            if let Some(limit) = limit.filter(|_| left().is_zero()) {
                return Err(failure(py, self.describe_timeout(py, limit)?));
            }
            let end = self.watch(py);
            py.detach(|| end.wait(left().min(SIGNAL_PERIOD)));
        }
        Ok(())
    }

    fn describe_timeout(&self, py: Python<'_>, limit: Duration) -> PyResult<String> {
        let (comm, line) = (&self.group.comm, Torch::get(py)?.user_line(py)?);
        let cause = match self.kind {
            Kind::Collective => "the collective has not finished, and goes on".to_owned(),
            Kind::Send { dest, tag } => {
                format!("{} did not receive tag {tag}", self.group.name(dest))
            }
            Kind::Receive { source: Some(source), tag } => {
                format!("{} did not send tag {tag}", self.group.name(source))
            }
            Kind::Receive { source: None, tag } => format!("no rank sent tag {tag}"),
        };
        let deadlock =
            comm.likely_deadlock().map(|waits| format!(" (a deadlock is likely: {waits})"));
        let (deadlock, rank, size) = (deadlock.unwrap_or_default(), comm.rank(), comm.size());
        Ok(format!(
            "timed out after {limit:.1?}: {cause}{deadlock} [wait at {line}, on rank {rank} of {size}]; \
             {TIMEOUT_ADVICE}"
        ))
    }
}

#[pymethods]
impl Call {
    #[getter]
    fn is_collective(&self) -> bool {
        matches!(self.kind, Kind::Collective)
    }

    fn wait(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        contain(|| self.wait_for(py, timeout.map_or(Ok(None), duration)?))
    }

    /// A thread that holds the lock is waiting, so the call is not over.
    fn is_over(&self, py: Python<'_>) -> PyResult<bool> {
        contain(|| Ok(self.pending.try_lock().is_ok_and(|mut pending| pending.settle(py))))
    }

    /// Waits, and gives the tensors that the call has written.
    fn outputs(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.wait(py, None)?;
        Ok(self.outputs.iter().map(|tensor| tensor.clone_ref(py)).collect())
    }

    fn source(&self, py: Python<'_>) -> PyResult<usize> {
        self.lock(py).source.ok_or_else(|| refusal("only a receive that is over has a source"))
    }
}
