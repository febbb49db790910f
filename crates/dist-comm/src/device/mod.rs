//! Collectives on the buffers of NVIDIA GPUs.
//!
//! **This module has not yet run on a GPU.** Its tests use a stand-in for the driver and for NCCL.
//!
//! | Feature | Gives | Needs at run time |
//! |---|---|---|
//! | `cuda` | `Gpu`, which folds buffers with the CPU's bits; `RawSlice`; `cudarc` | NVIDIA's driver, 525 or later |
//! | `nccl` | also `DeviceComm`, the collectives | also NCCL 2.27 or later |
//!
//! Neither needs a CUDA toolkit to build.
//!
//! cudarc 0.19 is part of this module's API, so moving to another version is a breaking change. A
//! program that has another passes its buffers as `RawSlice`s, and its streams by `Gpu::borrow_stream`.

mod driver;
pub use driver::count_gpus;

#[cfg(feature = "cuda")]
mod fold;
#[cfg(feature = "cuda")]
mod gpu;
#[cfg(feature = "cuda")]
mod raw;
#[cfg(feature = "cuda")]
pub use {cudarc, gpu::Gpu, raw::RawSlice};

#[cfg(feature = "nccl")]
mod audit;
#[cfg(feature = "nccl")]
mod collectives;
#[cfg(feature = "nccl")]
mod communicator;
#[cfg(feature = "nccl")]
mod completion;
#[cfg(feature = "nccl")]
mod form;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "nccl")]
pub(crate) mod plan;
#[cfg(feature = "nccl")]
mod post;
#[cfg(feature = "nccl")]
mod session;
#[cfg(feature = "nccl")]
mod slot;
#[cfg(feature = "nccl")]
mod transfers;
#[cfg(feature = "nccl")]
pub use {communicator::DeviceComm, form::DeviceOptions, transfers::Transfers};

#[cfg(feature = "nccl")]
#[doc(hidden)]
pub use slot::Slot;

/// Whether this process has all that the backend `nccl` needs, or else why not.
pub(crate) fn probe() -> Result<(), String> {
    #[cfg(feature = "nccl")]
    return driver::check_version()
        .and(driver::count())
        .and_then(|_| nccl::Library::load().map(drop));
    #[cfg(not(feature = "nccl"))]
    Err("this build lacks the feature `nccl`".to_owned())
}

/// `None` if another thread has the lock. Ignores poison, as [`lock`](crate::lock) does.
#[cfg(feature = "nccl")]
fn try_lock<T>(mutex: &std::sync::Mutex<T>) -> Option<std::sync::MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

pub(crate) const PROBE: Option<crate::runtime::availability::Probe> = Some(probe);
