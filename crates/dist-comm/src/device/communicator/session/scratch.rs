//! The device memory into which a reduction receives the other ranks' data.

use cudarc::driver::{DriverError, result};

use crate::device::Gpu;

/// Dropping this frees the memory, which may wait for the GPU. Its owner must not drop it until all
/// queued work that uses it has run.
pub(crate) struct Scratch {
    gpu: Gpu,
    pub address: u64,
    pub bytes: u64,
}

impl Scratch {
    /// Allocates raw memory, because a `CudaSlice` belongs to one stream and calls use many.
    pub(crate) fn new(gpu: &Gpu, bytes: usize) -> Result<Self, DriverError> {
        gpu.make_current()?;
        // SAFETY: the context is current, and no step reads a byte that an earlier one did not write.
        let address = unsafe { result::malloc_sync(bytes) }?;
        Ok(Self { gpu: gpu.clone(), address, bytes: bytes as u64 })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the address came from `malloc_sync`, and no queued work uses it any more.
        let free = |()| unsafe { result::free_sync(self.address) };
        if let Err(error) = self.gpu.make_current().and_then(free) {
            tracing::debug!(%error, "the scratch memory could not be freed");
        }
    }
}
