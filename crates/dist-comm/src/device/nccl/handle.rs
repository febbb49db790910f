//! Owns a nonblocking `ncclComm_t`.
//!
//! NCCL lets one thread at a time use it, and aborting frees it. So every use holds one lock, and
//! ending takes the pointer out from under that lock: nothing can reach a freed handle.

use std::ffi::c_int;
use std::sync::Mutex;

use cudarc::driver::CudaStream;

use super::abi::{self, ncclComm_t};
use super::{Failure, Library, Operation, UniqueId};
use crate::device::try_lock;
use crate::util::lock;

pub(crate) struct Handle {
    library: Library,
    state: Mutex<State>,
}

enum State {
    Unborn,
    Live(ncclComm_t),
    Ended,
}

// SAFETY: NCCL lets a communicator move between threads.
unsafe impl Send for State {}

/// What NCCL has done with the last call.
pub(crate) enum Progress {
    /// It is on its stream, and the next call may come.
    Ready,
    /// A thread of NCCL's is still at it. Nothing else may go to the communicator or to that stream.
    Pending,
    Failed(Failure),
    Ended,
}

impl Handle {
    pub(crate) fn new(library: Library) -> Self {
        Self { library, state: Mutex::new(State::Unborn) }
    }

    /// Begins to join the other ranks, on the GPU whose context is current.
    pub(crate) fn start(&self, id: UniqueId, rank: usize, size: usize) -> Progress {
        let mut state = lock(&self.state);
        let State::Unborn = *state else { return Progress::Ended };
        let (mut comm, mut config) = (std::ptr::null_mut(), abi::NONBLOCKING);
        let (id, init) =
            (abi::ncclUniqueId { internal: id }, self.library.functions.ncclCommInitRankConfig);
        // SAFETY: NCCL writes `comm` and copies `config` before it returns.
        let code = unsafe { init(&mut comm, size as c_int, id, rank as c_int, &mut config) };
        // Even one that failed must be aborted.
        *state = if comm.is_null() { State::Ended } else { State::Live(comm) };
        self.judge_call(code)
    }

    /// # Safety
    /// The last call was [`Progress::Ready`]. The ranks are this communicator's. The stream and the
    /// memory are its GPU's, and stay valid until the operation has run or [`abort`](Self::abort)
    /// has returned.
    pub(crate) unsafe fn queue(&self, operation: &Operation, stream: &CudaStream) -> Progress {
        let state = lock(&self.state);
        let State::Live(comm) = *state else { return Progress::Ended };
        // SAFETY: the lock keeps `comm` live and ours, and the caller vouched for the rest.
        let code =
            unsafe { operation.call(&self.library.functions, comm, stream.cu_stream().cast()) };
        self.judge_call(code)
    }

    /// Also finds the errors of work that is running. `None` if another thread is inside NCCL, so
    /// that a call that blocks there never blocks the asker.
    pub(crate) fn poll(&self) -> Option<Progress> {
        let state = try_lock(&self.state)?;
        let State::Live(comm) = *state else { return Some(Progress::Ended) };
        // SAFETY: the lock keeps `comm` live and ours.
        Some(match unsafe { self.status(comm) } {
            abi::ncclSuccess => Progress::Ready,
            abi::ncclInProgress => Progress::Pending,
            code => Progress::Failed(self.library.explain(code)),
        })
    }

    /// Stops its work on the GPU and frees it, which may take long. Returns false, having done
    /// nothing, if another thread is inside NCCL.
    pub(crate) fn abort(&self) -> bool {
        let Some(comm) = self.take() else { return false };
        if let State::Live(comm) = comm {
            // SAFETY: it was live, and no other thread can reach it any more.
            let code = unsafe { (self.library.functions.ncclCommAbort)(comm) };
            tracing::debug!(code, "aborted NCCL");
        }
        true
    }

    /// Lets what was sent drain and frees it, or aborts it once `keep_waiting` says no. Returns false
    /// as [`abort`](Self::abort) does.
    pub(crate) fn finish(&self, mut keep_waiting: impl FnMut() -> bool) -> bool {
        let Some(comm) = self.take() else { return false };
        let (State::Live(comm), nccl) = (comm, &self.library.functions) else { return true };
        // SAFETY: it was live, no other thread can reach it any more, and it is freed last.
        unsafe {
            let state = || self.status(comm);
            let mut is_clean = state() == abi::ncclSuccess
                && matches!((nccl.ncclCommFinalize)(comm), abi::ncclSuccess | abi::ncclInProgress);
            while is_clean && state() == abi::ncclInProgress {
                is_clean = keep_waiting();
            }
            let is_clean = is_clean && state() == abi::ncclSuccess;
            let code = if is_clean { nccl.ncclCommDestroy } else { nccl.ncclCommAbort }(comm);
            tracing::debug!(is_clean, code, "closed NCCL");
        }
        true
    }

    /// # Safety
    /// `comm` is live, and no other thread is using it.
    unsafe fn status(&self, comm: ncclComm_t) -> abi::ncclResult_t {
        let mut answer = abi::ncclSuccess;
        // SAFETY: the caller's promise, and `answer` outlives the call.
        let code = unsafe { (self.library.functions.ncclCommGetAsyncError)(comm, &mut answer) };
        if code == abi::ncclSuccess { answer } else { code }
    }

    fn take(&self) -> Option<State> {
        try_lock(&self.state).map(|mut state| std::mem::replace(&mut *state, State::Ended))
    }

    /// Only [`poll`](Self::poll) is taken at its word that a call is ready.
    fn judge_call(&self, code: abi::ncclResult_t) -> Progress {
        match code {
            abi::ncclSuccess | abi::ncclInProgress => Progress::Pending,
            code => Progress::Failed(self.library.explain(code)),
        }
    }
}
