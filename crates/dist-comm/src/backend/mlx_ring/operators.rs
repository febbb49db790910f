//! The operators that MLX defines otherwise than distworld, so that the ring gives MLX's bits.
//!
//! MLX's float maximum and minimum keep the local value unless the incoming one compares strictly
//! better, so a NaN survives only where it is local. MLX also orders complex numbers, which distworld
//! does not: by real part, and then by imaginary part.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::reduce::{Dtype, Op, UserOp};

/// MLX's maximum or minimum, for the types on which it is not our kernel's. The local value is the
/// left operand. It is boxed so that it [returns in a register](crate::reduce::Reducer).
pub(crate) fn comparison(dtype: Dtype, op: Op) -> Option<Box<UserOp<'static>>> {
    fn of<T: Pod + PartialOrd>(op: Op) -> Option<UserOp<'static>> {
        match op {
            Op::Max => {
                Some(UserOp::new(&|ours: T, theirs| if ours < theirs { theirs } else { ours }))
            }
            Op::Min => {
                Some(UserOp::new(&|ours: T, theirs| if theirs < ours { theirs } else { ours }))
            }
            _ => None,
        }
    }
    let operator = match dtype {
        Dtype::F16 => of::<f16>(op),
        Dtype::Bf16 => of::<bf16>(op),
        Dtype::F32 => of::<f32>(op),
        Dtype::F64 => of::<f64>(op),
        Dtype::ComplexF32 => of::<[f32; 2]>(op),
        _ => None,
    };
    operator.map(Box::new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reduce::Reducer;

    fn combined<T: Pod>(dtype: Dtype, op: Op, mut local: Vec<T>, incoming: &[T]) -> Vec<T> {
        let reducer = Reducer::User(*comparison(dtype, op).unwrap());
        reducer.combine(bytemuck::cast_slice_mut(&mut local), bytemuck::cast_slice(incoming));
        local
    }

    #[test]
    fn the_local_value_stays_unless_the_incoming_one_is_strictly_better() {
        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        let (local, incoming) = (vec![f32::NAN, 1.0, -0.0, 1.0], [1.0, f32::NAN, 0.0, 2.0]);
        let max = combined(Dtype::F32, Op::Max, local.clone(), &incoming);
        assert_eq!(bits(&max), bits(&[f32::NAN, 1.0, -0.0, 2.0]));
        assert_eq!(bits(&combined(Dtype::F32, Op::Min, local.clone(), &incoming)), bits(&local));
    }

    #[test]
    fn complex_numbers_compare_by_real_part_first() {
        let (local, incoming) = (vec![[1.0f32, 9.0], [1.0, 2.0]], [[2.0, 0.0], [1.0, 1.0]]);
        assert_eq!(
            combined(Dtype::ComplexF32, Op::Max, local, &incoming),
            [[2.0, 0.0], [1.0, 2.0]]
        );
    }
}
