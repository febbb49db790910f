//! Gets at a tensor's elements where they lie. candle allows that only inside an in-place operation.

use std::cell::RefCell;
use std::mem::take;

use bytemuck::cast_slice_mut;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Tensor};
use dist_train::Values;
use distworld::Dtype;

use crate::error::{Error, Result};

pub(crate) fn dtype(tensor: &Tensor) -> Result<Dtype> {
    Ok(match tensor.dtype() {
        DType::U8 => Dtype::U8,
        DType::U32 => Dtype::U32,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::BF16 => Dtype::Bf16,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        other => return Err(Error::invalid(format!("tensors of {other:?} are not supported"))),
    })
}

/// Calls `work` on all of the storage that a CPU tensor is a view of.
fn with_storage<R>(tensor: &Tensor, work: impl FnOnce(&mut CpuStorage) -> R) -> Result<R> {
    struct Visit<F>(RefCell<F>);

    impl<F: FnMut(&mut CpuStorage)> InplaceOp1 for Visit<F> {
        fn name(&self) -> &'static str {
            "distworld"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.0.borrow_mut()(storage);
            Ok(())
        }
    }

    let (mut work, mut result) = (Some(work), None);
    let visit = |storage: &mut CpuStorage| result = work.take().map(|work| work(storage));
    tensor.inplace_op1(&Visit(RefCell::new(visit)))?;
    Ok(result.expect("candle has run the operation"))
}

fn bytes(storage: &mut CpuStorage) -> &mut [u8] {
    match storage {
        CpuStorage::U8(all) => all,
        CpuStorage::U32(all) => cast_slice_mut(all),
        CpuStorage::I16(all) => cast_slice_mut(all),
        CpuStorage::I32(all) => cast_slice_mut(all),
        CpuStorage::I64(all) => cast_slice_mut(all),
        CpuStorage::BF16(all) => cast_slice_mut(all),
        CpuStorage::F16(all) => cast_slice_mut(all),
        CpuStorage::F32(all) => cast_slice_mut(all),
        CpuStorage::F64(all) => cast_slice_mut(all),
        _ => unreachable!("`dtype` refuses the rest"),
    }
}

/// Calls `work` on a tensor's elements in row-major order, and keeps what it writes. That copies nothing
/// for a contiguous tensor on the CPU.
pub(crate) fn with_bytes(
    tensor: &Tensor,
    work: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let size = dtype(tensor)?.size();
    match (tensor.device().is_cpu(), tensor.is_contiguous()) {
        _ if tensor.elem_count() == 0 => work(&mut []),
        (true, true) => with_contiguous(tensor, work),
        (true, false) => with_contiguous(&tensor.detach().contiguous()?, |elements| {
            work(elements)?;
            with_storage(tensor, |storage| {
                let all = bytes(storage);
                for (at, element) in tensor.strided_index().zip(elements.chunks(size)) {
                    all[at * size..][..size].copy_from_slice(element);
                }
            })
        }),
        (false, true) => {
            let copy = tensor.detach().to_device(&Device::Cpu)?;
            with_contiguous(&copy, work)?;
            let copy = copy.flatten_all()?.to_device(tensor.device())?;
            Ok(tensor.flatten_all()?.slice_set(&copy, 0, 0)?)
        }
        (false, false) => {
            Err(Error::invalid("only on the CPU can a strided view be written in place"))
        }
    }
}

fn with_contiguous(tensor: &Tensor, work: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
    let size = tensor.dtype().size_in_bytes();
    let (start, len) = (tensor.layout().start_offset() * size, tensor.elem_count() * size);
    with_storage(tensor, |storage| work(&mut bytes(storage)[start..start + len]))?
}

/// Takes the elements of a gradient that `backward` has just made. Such a tensor shares its storage with
/// no other, so its `Vec` can be moved out.
pub(crate) fn into_values(gradient: Tensor) -> Result<Values> {
    let mut gradient = gradient.detach().to_device(&Device::Cpu)?;
    let len = gradient.elem_count() * dtype(&gradient)?.size();
    if !gradient.is_contiguous() || with_storage(&gradient, |it| bytes(it).len())? != len {
        gradient = gradient.force_contiguous()?;
    }
    with_storage(&gradient, |storage| match storage {
        CpuStorage::BF16(all) => Ok(Values::Bf16(take(all))),
        CpuStorage::F16(all) => Ok(Values::F16(take(all))),
        CpuStorage::F32(all) => Ok(Values::F32(take(all))),
        CpuStorage::F64(all) => Ok(Values::F64(take(all))),
        _ => Err(Error::invalid("a gradient must have a floating-point type")),
    })?
}

/// A tensor with the shape and device of `like`.
pub(crate) fn from_values(values: Values, like: &Tensor) -> Result<Tensor> {
    let (shape, device) = (like.shape(), like.device());
    Ok(match values {
        Values::Bf16(all) => Tensor::from_vec(all, shape, device)?,
        Values::F16(all) => Tensor::from_vec(all, shape, device)?,
        Values::F32(all) => Tensor::from_vec(all, shape, device)?,
        Values::F64(all) => Tensor::from_vec(all, shape, device)?,
        other => return Err(Error::invalid(format!("candle has no {}", other.dtype()))),
    })
}
