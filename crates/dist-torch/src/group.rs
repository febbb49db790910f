//! One of PyTorch's groups: how it forms and closes, and where its calls begin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use distworld::rendezvous::StoreExchange;
use distworld::{Comm, Communicator, Config};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::{Call, Kind, Pending, SIGNAL_PERIOD, Unsettled};
use crate::collectives::Starter;
use crate::errors::{contain, convert, refusal};
use crate::options::{Options, duration};
use crate::store::TorchStore;
use crate::tensors::Tensor;
use crate::torch::Torch;

/// What stands for no timeout.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// What a group shares with its calls.
pub struct Shared {
    pub comm: Communicator,
    /// All the processes that joined together. No call of the program's runs on it, so a mismatch or a
    /// timeout does not fail it, and new groups can still be formed.
    world: Comm,
    timeout_ms: AtomicU64,
    pub unsettled: Unsettled,
}

impl Shared {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.load(Ordering::Relaxed))
    }

    /// A rank, worded as distworld's own errors do.
    pub fn name(&self, rank: usize) -> String {
        let host = self.comm.host_name(rank).unwrap_or("an unknown host");
        match self.comm.translate_rank(rank, &self.world).filter(|&in_world| in_world != rank) {
            Some(in_world) => format!("rank {rank} on {host} (world rank {in_world})"),
            None => format!("rank {rank} on {host}"),
        }
    }
}

#[pyclass(frozen)]
pub struct Group {
    shared: Arc<Shared>,
    has_joined: bool,
}

impl Group {
    fn new(comm: &Communicator, world: Comm, timeout: Duration, has_joined: bool) -> Self {
        let (timeout_ms, unsettled) = (milliseconds(timeout).into(), Unsettled::default());
        let shared = Shared { comm: comm.clone(), world, timeout_ms, unsettled };
        Self { shared: Arc::new(shared), has_joined }
    }

    /// Has `start` make the calls, at the user's line. A message has no `timeout` until it is waited for.
    fn start<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Duration>,
        start: impl FnOnce(&mut Starter<'_, 'py>) -> PyResult<()>,
    ) -> PyResult<Pending> {
        let comm = Torch::get(py)?.user_line(py)?.apply(&self.shared.comm);
        let comm = timeout.map(|timeout| comm.with_timeout(timeout)).unwrap_or(comm);
        let mut pending = Pending::default();
        start(&mut Starter { py, comm, pending: &mut pending })?;
        Ok(pending)
    }

    fn call(&self, py: Python<'_>, kind: Kind, pending: Pending, outputs: Vec<Py<PyAny>>) -> Call {
        Call::new(py, Arc::clone(&self.shared), kind, pending, outputs)
    }
}

#[pymethods]
impl Group {
    /// Meets the other ranks through one of PyTorch's stores.
    #[staticmethod]
    fn join(
        store: Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        timeout: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (py, timeout) = (store.py(), limit(timeout)?);
        let line = Torch::get(py)?.user_line(py)?;
        let (file, number) = (line.file.to_string_lossy(), line.number);
        let mut store = TorchStore::new(store);
        let joined = contain(|| {
            Ok(py.detach(|| {
                // The store may hold the keys of a group that was destroyed, or of an earlier attempt.
                let deadline = Instant::now() + timeout;
                let mut exchange =
                    StoreExchange::fresh(&mut store, "distworld", rank, size, deadline)?;
                let world =
                    distworld::init_through(&mut exchange, Config::new().init_timeout(timeout))?;
                let comm = world.with_location(&file, number).with_timeout(timeout).duplicate()?;
                Ok(Self::new(&comm, world, timeout, true))
            }))
        });
        joined?.map_err(|error| store.into_exception().unwrap_or_else(|| convert(py, &error)))
    }

    /// The group of some `ranks` of those that joined with this one. Only they call it.
    fn subgroup(&self, ranks: Vec<usize>, timeout: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, timeout, world) = (timeout.py(), limit(timeout)?, self.shared.world.clone());
        let parent = Torch::get(py)?.user_line(py)?.apply(&world).with_timeout(timeout);
        // There is no nonblocking form, so another thread waits, and this one can be interrupted.
        let (sender, mut receiver) = channel();
        std::thread::Builder::new().spawn(move || sender.send(parent.subgroup(&ranks, 0)))?;
        loop {
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SIGNAL_PERIOD)) {
                Ok(Ok(comm)) => return Ok(Self::new(&comm, world, timeout, false)),
                Ok(Err(error)) => return Err(convert(py, &error)),
                Err(RecvTimeoutError::Timeout) => py.check_signals().inspect_err(|_| {
                    world.revoke("it was interrupted while it formed a group");
                })?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(refusal("forming a group panicked"));
                }
            }
        }
    }

    /// Starts a collective. If its options say that it is not asynchronous, waits for it, and gives `None`.
    fn collective<'py>(
        &self,
        name: &str,
        outputs: &Bound<'py, PyAny>,
        inputs: &Bound<'py, PyAny>,
        options: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyDict>,
    ) -> PyResult<Option<Call>> {
        contain(|| {
            let (py, options) = (outputs.py(), Options::new(options, named)?);
            let (outputs, inputs) = (Tensor::all(outputs)?, Tensor::all(inputs)?);
            let is_async = options.is_async()?;
            let results = if is_async { objects(&outputs) } else { Vec::new() };
            let timeout = options.timeout()?.unwrap_or(self.shared.timeout());
            let pending =
                self.start(py, Some(timeout), |it| it.collective(name, outputs, inputs, &options))?;
            let call = self.call(py, Kind::Collective, pending, results);
            if is_async { Ok(Some(call)) } else { call.wait_for(py, None).map(|()| None) }
        })
    }

    fn send(&self, tensors: &Bound<'_, PyAny>, dest: i64, tag: i64) -> PyResult<Call> {
        contain(|| {
            let (py, dest, tag) = (tensors.py(), natural("rank", dest)?, natural("tag", tag)?);
            let tensors = Tensor::all(tensors)?;
            let pending = self.start(py, None, |it| it.send(tensors, dest, tag))?;
            Ok(self.call(py, Kind::Send { dest, tag }, pending, Vec::new()))
        })
    }

    fn recv(&self, tensors: &Bound<'_, PyAny>, source: Option<i64>, tag: i64) -> PyResult<Call> {
        contain(|| {
            let source = source.map(|source| natural("rank", source)).transpose()?;
            let (py, tag, tensors) = (tensors.py(), natural("tag", tag)?, Tensor::all(tensors)?);
            let results = objects(&tensors);
            let pending = self.start(py, None, |it| it.recv(tensors, source, tag))?;
            Ok(self.call(py, Kind::Receive { source, tag }, pending, results))
        })
    }

    fn set_timeout(&self, timeout: &Bound<'_, PyAny>) -> PyResult<()> {
        self.shared.timeout_ms.store(milliseconds(limit(timeout)?), Ordering::Relaxed);
        Ok(())
    }

    fn abort(&self) {
        self.shared.comm.revoke("the group was aborted");
    }

    /// Lets pending sends and collectives finish, unless the program has given up on one.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Shared { comm, world, unsettled, .. } = &*self.shared;
        if unsettled.settle(py) {
            comm.revoke("it closed the group after a wait was interrupted or timed out");
        }
        contain(|| {
            py.detach(|| {
                comm.close();
                if self.has_joined {
                    world.close();
                }
            });
            Ok(())
        })
    }
}

fn limit(timeout: &Bound<'_, PyAny>) -> PyResult<Duration> {
    Ok(duration(timeout)?.map_or(A_YEAR, |timeout| timeout.min(A_YEAR)))
}

fn milliseconds(timeout: Duration) -> u64 {
    timeout.as_millis().max(1) as u64
}

fn natural<T: TryFrom<i64>>(name: &str, number: i64) -> PyResult<T> {
    number.try_into().map_err(|_| refusal(format!("{name} {number} is out of range")))
}

fn objects(tensors: &[Tensor<'_>]) -> Vec<Py<PyAny>> {
    tensors.iter().map(|tensor| tensor.object.clone().unbind()).collect()
}
