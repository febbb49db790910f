//! Collectives on the buffers of NVIDIA GPUs.
//!
//! **This module has not yet run on a GPU.** Its tests use a stand-in for the driver and for NCCL.
//!
//! | Feature | Gives | Needs at run time |
//! |---|---|---|
//! | `cuda` | `Gpu`, which reduces the rows of a buffer with the CPU's bits; `RawSlice`; `cudarc` | NVIDIA's driver, 525 or later |
//! | `nccl` | also `DeviceComm`, the collectives | also NCCL 2.27 or later |
//!
//! Neither needs a CUDA toolkit to build.
//!
//! cudarc 0.19 is part of this module's API, so moving to another version is a breaking change. A
//! program that has another version passes its buffers as `RawSlice`s, and its streams through
//! `Gpu::borrow_stream`.
//!
//! # What the safe calls rely on
//!
//! The calls that take device buffers are safe functions, but the compiler checks neither of these
//! two conditions:
//!
//! - **A buffer describes itself truthfully.** cudarc's `DevicePtr` and `DevicePtrMut` are safe to
//!   implement. This module passes the address and length that they report to the GPU unchecked,
//!   and relies on their guards to order later uses of the buffer, as cudarc itself does. cudarc's
//!   own slices and views are correct. An implementation of your own must meet the safety
//!   conditions of `RawSlice::new`, or it can corrupt device memory with no `unsafe` in sight.
//! - **NCCL's abort returns.** A call that fails waits for the abort, which is what stops NCCL from
//!   using the call's buffers, but for at most 10 s. If the abort hangs, the call returns its error
//!   while NCCL may still read or write them. The error does not say whether that happened, so
//!   after a failed call keep its buffers allocated, or exit.

mod driver;
pub use driver::count_gpus;

#[cfg(feature = "cuda")]
mod gpu;
#[cfg(feature = "cuda")]
mod kernel;
#[cfg(feature = "cuda")]
mod raw;
#[cfg(feature = "cuda")]
pub use {cudarc, gpu::Gpu, raw::RawSlice};

#[cfg(feature = "nccl")]
mod communicator;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "nccl")]
pub use communicator::{DeviceComm, DeviceOptions, Transfers};
#[cfg(feature = "nccl")]
#[doc(hidden)]
pub use communicator::{DeviceCommCache, all_reduce_traffic};

/// Whether this process has all that the backend `nccl` needs, or else why not.
#[cfg(feature = "nccl")]
pub(crate) fn probe() -> Result<(), String> {
    driver::check_version().and(driver::count()).and_then(|_| nccl::Library::load().map(drop))
}

/// Returns `None` if another thread holds the lock. Ignores poisoning, as `util::lock` does.
#[cfg(feature = "nccl")]
fn try_lock<T>(mutex: &std::sync::Mutex<T>) -> Option<std::sync::MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}
