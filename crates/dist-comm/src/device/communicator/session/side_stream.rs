//! A stream of our own, which events order with the caller's.

use std::sync::Arc;

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaEvent, CudaStream, DriverError};

use crate::device::Gpu;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

pub(super) struct SideStream {
    gpu: Gpu,
    pub stream: Arc<CudaStream>,
    event: CudaEvent,
}

impl SideStream {
    /// Whether `stream` is the per-thread default stream, which candle uses. Its handle means a
    /// different stream on each thread, and in nonblocking mode NCCL launches from a thread of its own.
    pub(super) fn is_needed_for(stream: &CudaStream) -> bool {
        stream.cu_stream().addr() == PER_THREAD
    }

    /// Creates the stream through the driver, because cudarc's `new_stream` waits for the whole
    /// GPU.
    pub(super) fn new(gpu: &Gpu) -> Result<Self, DriverError> {
        gpu.make_current()?;
        let event = gpu.context().new_event(None)?;
        let handle = stream::create(StreamKind::NonBlocking)?;
        // SAFETY: `handle` is a stream of this GPU's context, and lives until `self` drops.
        let stream = unsafe { gpu.borrow_stream(handle.cast()) };
        Ok(Self { gpu: gpu.clone(), stream, event })
    }

    /// Makes the side stream wait for all the work that is on `caller` now.
    pub(super) fn wait_for(&self, caller: &CudaStream) -> Result<(), DriverError> {
        self.event.record(caller)?;
        self.stream.wait(&self.event)
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: `new` made the stream, and nothing borrows it now. If it still has work, the
        // driver returns at once and frees the stream after that work.
        let destroy = |()| unsafe { stream::destroy(self.stream.cu_stream()) };
        if let Err(error) = self.gpu.make_current().and_then(destroy) {
            tracing::debug!(%error, "the side stream could not be destroyed");
        }
    }
}
