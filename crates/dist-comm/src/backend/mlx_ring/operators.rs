//! Combines one hop's incoming elements with the local ones, to the same bits as MLX.
//!
//! Sums and the order of integers are our kernels'. MLX's float maximum and minimum are not: they
//! keep the local value unless the incoming one compares strictly better, so a NaN survives only
//! where it is local. Complex numbers compare by real part and then by imaginary part.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::reduce::{Dtype, Kernel, Op, Operand, Order, Reducer, Target};
use crate::types::Fingerprint;

#[derive(Clone, Copy)]
pub(super) struct Fold {
    dtype: Dtype,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    Kernel(Kernel),
    Pick(fn(&mut [u8], &[u8])),
}

impl Fold {
    /// `None` if MLX lacks the type or the operator.
    pub(super) fn new(dtype: Dtype, op: Op) -> Option<Self> {
        fn picker<T: Pod + PartialOrd>(op: Op) -> Way {
            Way::Pick(if op == Op::Max { pick::<T, true> } else { pick::<T, false> })
        }
        let way = match (dtype, op) {
            (Dtype::ComplexF64, _) => return None,
            (Dtype::F16, Op::Max | Op::Min) => picker::<f16>(op),
            (Dtype::Bf16, Op::Max | Op::Min) => picker::<bf16>(op),
            (Dtype::F32, Op::Max | Op::Min) => picker::<f32>(op),
            (Dtype::F64, Op::Max | Op::Min) => picker::<f64>(op),
            (Dtype::ComplexF32, Op::Max | Op::Min) => picker::<[f32; 2]>(op),
            (_, Op::Sum | Op::Max | Op::Min) => Way::Kernel(Kernel::new(dtype, op, 2)?),
            _ => return None,
        };
        Some(Self { dtype, way })
    }

    pub(super) fn element_size(self) -> usize {
        self.dtype.size()
    }

    /// Both hold the same whole number of elements, at any alignment.
    pub(super) fn apply(self, local: &mut [u8], incoming: &[u8]) {
        assert_eq!(local.len(), incoming.len());
        match self.way {
            Way::Pick(pick) => pick(local, incoming),
            Way::Kernel(kernel) => {
                let (count, ptr) = (local.len() / self.element_size(), local.as_mut_ptr());
                let operands = [ptr.cast_const(), incoming.as_ptr()];
                let operand = |index: usize| Operand { ptr: operands[index], partial: false };
                let target = Target { ptr, copy: std::ptr::null_mut(), partial: false };
                // SAFETY: both slices hold `count` raw elements of the kernel's type. The target is
                // exactly the first operand, and the borrows keep the second apart from it.
                unsafe { kernel.fold(count, 2, operand, target) }
            }
        }
    }
}

fn pick<T: Pod + PartialOrd, const IS_MAX: bool>(local: &mut [u8], incoming: &[u8]) {
    let size = size_of::<T>();
    for (place, theirs) in local.chunks_exact_mut(size).zip(incoming.chunks_exact(size)) {
        let (ours, theirs): (T, T) =
            (bytemuck::pod_read_unaligned(place), bytemuck::pod_read_unaligned(theirs));
        let takes_theirs = if IS_MAX { ours < theirs } else { theirs < ours };
        place.copy_from_slice(bytemuck::bytes_of(if takes_theirs { &theirs } else { &ours }));
    }
}

/// Lets a reduction of `bytes` that only MLX defines, the order of complex numbers, past the API's
/// checks. The ring reads the operator from the fingerprint, and never runs this reducer.
#[cold]
pub(crate) fn stand_in(fingerprint: Fingerprint, bytes: usize) -> Option<Reducer<'static>> {
    let (dtype, op) = fingerprint.reduction()?;
    Fold::new(dtype, op).filter(|_| bytes.is_multiple_of(dtype.size()))?;
    Some(Reducer::BuiltIn(Kernel::new(dtype, Op::Sum, 1)?, Order::Any))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded<T: Pod>(dtype: Dtype, op: Op, mut local: Vec<T>, incoming: &[T]) -> Vec<T> {
        let fold = Fold::new(dtype, op).unwrap();
        fold.apply(bytemuck::cast_slice_mut(&mut local), bytemuck::cast_slice(incoming));
        local
    }

    #[test]
    fn the_local_value_stays_unless_the_incoming_one_is_strictly_better() {
        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        let (local, incoming) = (vec![f32::NAN, 1.0, -0.0, 1.0], [1.0, f32::NAN, 0.0, 2.0]);
        let max = folded(Dtype::F32, Op::Max, local.clone(), &incoming);
        assert_eq!(bits(&max), bits(&[f32::NAN, 1.0, -0.0, 2.0]));
        assert_eq!(bits(&folded(Dtype::F32, Op::Min, local.clone(), &incoming)), bits(&local));
    }

    #[test]
    fn complex_numbers_compare_by_real_part_first() {
        let (local, incoming) = (vec![[1.0f32, 9.0], [1.0, 2.0]], [[2.0, 0.0], [1.0, 1.0]]);
        assert_eq!(folded(Dtype::ComplexF32, Op::Max, local, &incoming), [[2.0, 0.0], [1.0, 2.0]]);
    }
}
