//! The stream on which the folds of a pipelined reduction run, beside its next exchange.

use cudarc::driver::{CudaEvent, CudaStream, DriverError};

use super::side_stream::SideStream;
use crate::device::Gpu;

pub(super) struct FoldStream {
    pub side: SideStream,
    /// Recorded after the folds of the even steps, and of the odd ones.
    folded: [CudaEvent; 2],
}

impl FoldStream {
    pub(super) fn new(gpu: &Gpu) -> Result<Self, DriverError> {
        let (side, event) = (SideStream::new(gpu)?, || gpu.context().new_event(None));
        Ok(Self { side, folded: [event()?, event()?] })
    }

    /// Makes `stream` wait for the folds of the step two before `step`.
    pub(super) fn before_exchange(
        &self,
        step: usize,
        stream: &CudaStream,
    ) -> Result<(), DriverError> {
        stream.wait(&self.folded[step % 2])
    }

    pub(super) fn after_folds(&self, step: usize) -> Result<(), DriverError> {
        self.folded[step % 2].record(&self.side.stream)
    }

    /// Makes `stream` wait for every fold that has been queued.
    pub(super) fn join(&self, stream: &CudaStream) -> Result<(), DriverError> {
        self.after_folds(0).and_then(|()| self.before_exchange(0, stream))
    }
}
