//! The device memory in which other ranks' stripes arrive.

use cudarc::driver::{DriverError, result};

use crate::device::Gpu;

/// Dropping it frees it, which may wait for the GPU. Whoever has queued work on it drops it only
/// after that work.
pub(crate) struct Scratch {
    gpu: Gpu,
    address: u64,
    bytes: usize,
}

impl Scratch {
    /// Not a `CudaSlice`, which belongs to one stream.
    pub(crate) fn new(gpu: &Gpu, bytes: usize) -> Result<Self, DriverError> {
        gpu.make_current()?;
        // SAFETY: the context is current, and no step reads a byte that an earlier one did not write.
        let address = unsafe { result::malloc_sync(bytes) }?;
        Ok(Self { gpu: gpu.clone(), address, bytes })
    }

    pub(super) fn address(&self) -> u64 {
        self.address
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes as u64
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc_sync`, and no work that uses it is left.
        let free = |()| unsafe { result::free_sync(self.address) };
        if let Err(error) = self.gpu.make_current().and_then(free) {
            tracing::debug!(%error, "the scratch memory could not be freed");
        }
    }
}
