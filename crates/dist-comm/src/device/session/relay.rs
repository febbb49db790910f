//! A stream of ours that stands in for a caller's per-thread stream, which is candle's default.
//!
//! A nonblocking NCCL launches from a thread of its own, where that handle means another stream.

use std::sync::Arc;

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaEvent, CudaStream, DriverError};

use crate::device::Gpu;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

pub(super) struct Relay {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    handover: CudaEvent,
}

impl Relay {
    pub(super) fn is_needed_for(stream: &CudaStream) -> bool {
        stream.cu_stream().addr() == PER_THREAD
    }

    /// Not by cudarc's `new_stream`, which waits for the whole GPU.
    pub(super) fn new(gpu: &Gpu) -> Result<Self, DriverError> {
        gpu.make_current()?;
        let handover = gpu.context().new_event(None)?;
        let handle = stream::create(StreamKind::NonBlocking)?;
        // SAFETY: it is a stream of this GPU's context, and lives until this relay drops.
        let stream = unsafe { gpu.borrow_stream(handle.cast()) };
        Ok(Self { gpu: gpu.clone(), stream, handover })
    }

    /// Makes its stream wait for all that `caller` has now.
    pub(super) fn follow(&self, caller: &CudaStream) -> Result<(), DriverError> {
        self.handover.record(caller)?;
        self.stream.wait(&self.handover)
    }

    pub(super) fn stream(&self) -> &CudaStream {
        &self.stream
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SAFETY: `new` made it, and nothing borrows it now. The driver keeps it until its work has
        // run, without waiting for that.
        let destroy = |()| unsafe { stream::destroy(self.stream.cu_stream()) };
        if let Err(error) = self.gpu.make_current().and_then(destroy) {
            tracing::debug!(%error, "the relay stream could not be destroyed");
        }
    }
}
