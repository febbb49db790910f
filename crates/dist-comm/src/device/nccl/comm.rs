//! Owns an `ncclComm_t`. In nonblocking mode a call may return while one of NCCL's threads is still
//! putting its work on the stream. Blocking mode differs only in that it never does.
//!
//! NCCL lets one thread at a time use a communicator, and an abort frees it. So every use holds one
//! lock, and aborting or finalizing first removes the pointer under that lock. No thread can then
//! reach a freed communicator.

use std::ffi::c_int;
use std::sync::Mutex;

use cudarc::driver::CudaStream;

use super::abi::{self, ncclComm_t};
use super::{Failure, Library, Operation, UniqueId};
use crate::device::try_lock;
use crate::util::lock;

pub(crate) struct NcclComm {
    library: Library,
    state: Mutex<Lifecycle>,
}

enum Lifecycle {
    Uninitialized,
    Live(ncclComm_t),
    Ended,
}

// SAFETY: NCCL lets a communicator move between threads.
unsafe impl Send for Lifecycle {}

/// How far NCCL has got with the last call on a communicator.
pub(crate) enum AsyncState {
    /// The call's work is on its stream, and the next call may be made.
    Ready,
    /// One of NCCL's threads is still queueing the call. Until it is done, nothing else may use the
    /// communicator or that stream.
    InProgress,
    Failed(Failure),
    /// The communicator has been aborted or destroyed.
    Ended,
}

impl NcclComm {
    pub(crate) fn new(library: Library) -> Self {
        Self { library, state: Mutex::new(Lifecycle::Uninitialized) }
    }

    /// Starts to connect to the other ranks, on the GPU whose context is current.
    pub(crate) fn init(
        &self,
        id: UniqueId,
        rank: usize,
        size: usize,
        is_blocking: bool,
    ) -> AsyncState {
        let mut state = lock(&self.state);
        let Lifecycle::Uninitialized = *state else { return AsyncState::Ended };
        let (mut comm, mut config) = (std::ptr::null_mut(), abi::NONBLOCKING);
        config.blocking = is_blocking.into();
        let id = abi::ncclUniqueId { internal: id };
        let init = self.library.functions.ncclCommInitRankConfig;
        // SAFETY: NCCL writes `comm` and copies `config` before it returns.
        let code = unsafe { init(&mut comm, size as c_int, id, rank as c_int, &mut config) };
        // NCCL may return a communicator together with an error, and it must still be aborted.
        *state = if comm.is_null() { Lifecycle::Ended } else { Lifecycle::Live(comm) };
        self.state_after(code)
    }

    /// # Safety
    /// The last call reached [`AsyncState::Ready`]. The operation names only ranks of this
    /// communicator. The stream and the memory are on its GPU, and stay valid until the operation
    /// has run or [`abort`](Self::abort) has returned.
    pub(crate) unsafe fn enqueue(&self, operation: &Operation, stream: &CudaStream) -> AsyncState {
        let state = lock(&self.state);
        let Lifecycle::Live(comm) = *state else { return AsyncState::Ended };
        // SAFETY: the lock keeps `comm` live and exclusive, and the caller guarantees the rest.
        let code =
            unsafe { operation.call(&self.library.functions, comm, stream.cu_stream().cast()) };
        self.state_after(code)
    }

    /// The state of the last call, or an error from work that is running. Returns `None` if another
    /// thread is inside NCCL, so that a call which blocks there does not block this thread too.
    pub(crate) fn poll(&self) -> Option<AsyncState> {
        let state = try_lock(&self.state)?;
        let Lifecycle::Live(comm) = *state else { return Some(AsyncState::Ended) };
        // SAFETY: the lock keeps `comm` live and exclusive.
        Some(match unsafe { self.async_error(comm) } {
            abi::ncclSuccess => AsyncState::Ready,
            abi::ncclInProgress => AsyncState::InProgress,
            code => AsyncState::Failed(self.library.describe(code)),
        })
    }

    /// Stops the communicator's work on the GPU and frees it, which may take long. Returns false,
    /// having done nothing, if another thread is inside NCCL.
    pub(crate) fn abort(&self) -> bool {
        let Some(comm) = self.take() else { return false };
        if let Lifecycle::Live(comm) = comm {
            // SAFETY: `comm` was live, and `take` has put it out of every other thread's reach.
            let code = unsafe { (self.library.functions.ncclCommAbort)(comm) };
            tracing::debug!(code, "aborted NCCL");
        }
        true
    }

    /// Lets outstanding sends drain and then destroys the communicator, or aborts it once
    /// `keep_waiting` returns false. Returns false in the same case as [`abort`](Self::abort).
    pub(crate) fn finalize(&self, mut keep_waiting: impl FnMut() -> bool) -> bool {
        let Some(comm) = self.take() else { return false };
        let (Lifecycle::Live(comm), nccl) = (comm, &self.library.functions) else { return true };
        // SAFETY: `comm` was live, no other thread can reach it any more, and it is freed last.
        unsafe {
            let state = || self.async_error(comm);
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
    unsafe fn async_error(&self, comm: ncclComm_t) -> abi::ncclResult_t {
        let mut answer = abi::ncclSuccess;
        // SAFETY: the caller's promise, and `answer` outlives the call.
        let code = unsafe { (self.library.functions.ncclCommGetAsyncError)(comm, &mut answer) };
        if code == abi::ncclSuccess { answer } else { code }
    }

    fn take(&self) -> Option<Lifecycle> {
        try_lock(&self.state).map(|mut state| std::mem::replace(&mut *state, Lifecycle::Ended))
    }

    /// Maps the return code of a call. Even success counts as in progress, until
    /// [`poll`](Self::poll) confirms that the call is ready.
    fn state_after(&self, code: abi::ncclResult_t) -> AsyncState {
        match code {
            abi::ncclSuccess | abi::ncclInProgress => AsyncState::InProgress,
            code => AsyncState::Failed(self.library.describe(code)),
        }
    }
}
