//! Collectives on CUDA tensors, through the world's `DeviceComm` and on candle's own stream.

use std::cell::Cell;
use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaDType;
use candle_core::{CpuStorage, CudaStorage, DType, InplaceOp1, Layout, Storage, Tensor};
use distworld::device::DeviceComm;
use distworld::{Comm, Element, bf16, f16};

use crate::collectives::Call;
use crate::error::{Error, Result};

/// It waits for the call, since only then is it known that all ranks made the same one.
pub(crate) fn run(call: Call<'_>, world: &Comm, output: &Tensor) -> Result<()> {
    let operation = Operation { call, gpus: world.device_comm()?, result: Cell::new(Ok(())) };
    output.inplace_op1(&operation)?;
    operation.result.into_inner()?;
    Ok(operation.gpus.wait()?)
}

struct Operation<'a> {
    call: Call<'a>,
    gpus: DeviceComm,
    /// candle's error has no room for ours.
    result: Cell<Result<()>>,
}

/// A storage may hold more than the tensor that is a view of it, and the rest must stay out of the call.
fn elements(layout: &Layout) -> Result<Range<usize>> {
    let refusal = || Error::invalid("only on the CPU can a strided view be written in place");
    layout.contiguous_offsets().map(|(start, end)| start..end).ok_or_else(refusal)
}

impl Operation<'_> {
    fn issue<T: CudaDType + Element>(
        &self,
        storage: &mut CudaStorage,
        layout: &Layout,
    ) -> Result<()> {
        let (gpus, stream) = (&self.gpus, &storage.device().cuda_stream());
        let into = &mut storage.as_cuda_slice_mut::<T>()?.slice_mut(elements(layout)?);
        let input = match self.call {
            Call::AllReduce(op) => return Ok(gpus.all_reduce(into, op, stream)?),
            Call::Broadcast(root) => return Ok(gpus.broadcast(into, root, stream)?),
            Call::AllGather(input) | Call::ReduceScatter(input, _) | Call::AllToAll(input) => input,
        };
        let (storage, layout) = input.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            unreachable!("an output is on its input's device")
        };
        let from = &storage.as_cuda_slice::<T>()?.slice(elements(layout)?);
        Ok(match self.call {
            Call::AllGather(_) => gpus.all_gather(from, into, stream),
            Call::ReduceScatter(_, op) => gpus.reduce_scatter(from, into, op, stream),
            _ => gpus.all_to_all(from, into, stream),
        }?)
    }
}

impl InplaceOp1 for Operation<'_> {
    fn name(&self) -> &'static str {
        "distworld"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        unreachable!("it is given only CUDA tensors")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        self.result.set(match storage.dtype() {
            DType::U8 => self.issue::<u8>(storage, layout),
            DType::U32 => self.issue::<u32>(storage, layout),
            DType::I16 => self.issue::<i16>(storage, layout),
            DType::I32 => self.issue::<i32>(storage, layout),
            DType::I64 => self.issue::<i64>(storage, layout),
            DType::BF16 => self.issue::<bf16>(storage, layout),
            DType::F16 => self.issue::<f16>(storage, layout),
            DType::F32 => self.issue::<f32>(storage, layout),
            DType::F64 => self.issue::<f64>(storage, layout),
            other => Err(Error::invalid(format!("tensors of {other:?} are not supported"))),
        });
        Ok(())
    }
}
