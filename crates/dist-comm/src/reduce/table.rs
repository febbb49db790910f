//! Which compiled passes serve each pair of element type and operator.
//!
//! Pairs that do the same to their bytes share passes: signed and unsigned
//! sums, bitwise operators at every width, complex and real sums.

use half::{bf16, f16};
use num_complex::Complex;

use super::combine::{Add, And, LogicalAnd, LogicalOr, LogicalXor, Max, Min, Mul, Or, Xor};
use super::format::{Bf16, Bf16Pair, Bool, F16, Format, Scaled, Unwidened};
use super::level::Level;
use super::pass::{Paired, Tree};
use super::{Dtype, Op};

/// A pass compiled for one level; see [`Level::run`].
pub(super) type PassFn = unsafe fn(*const *const u8, *mut u8, *mut u8, usize, f64);

/// One pass to a final result and one to a partial result, in that order.
pub(super) type ByTarget = [PassFn; 2];

/// The passes of one reduction.
pub(super) struct Table {
    /// Whether partial results are `f32` while raw elements are half as wide.
    pub(super) widens: bool,
    /// Whether every order of the operands gives the same bits.
    pub(super) order_free: bool,
    /// From one raw input, and from one partial input.
    pub(super) one: [ByTarget; 2],
    /// From two raw inputs, and from two partial inputs.
    pub(super) two: [ByTarget; 2],
    /// From three raw inputs, and from four. Only float sums are common enough to be worth the
    /// code.
    pub(super) more: Option<[ByTarget; 2]>,
}

/// The passes of `op` on `dtype`, or `None` if `op` is not defined for that type.
pub(super) fn find<L: Level>(dtype: Dtype, op: Op) -> Option<&'static Table> {
    /// `$k` inputs, in blocks of one cache line.
    macro_rules! tree {
        ($k:literal, $in:ty, $op:ty, $out:ty) => {
            Tree<$in, $op, $out, $k, { 64 / size_of::<<$in as Format>::Stored>() }>
        };
    }
    macro_rules! pass {
        ($($tree:tt)*) => { L::run::<tree!($($tree)*)> as PassFn };
    }
    macro_rules! copy {
        () => {
            pass!(1, Unwidened<u8>, Or, Unwidened<u8>)
        };
    }
    /// A reduction whose partial results need no scaling or rounding to become final.
    macro_rules! simple {
        ($ty:ty, $op:ty, order_free: $order_free:literal) => {
            simple!($ty, $op, copy!(), $order_free)
        };
        ($ty:ty, $op:ty, $one:expr, $order_free:literal) => {
            &const {
                Table {
                    widens: false,
                    order_free: $order_free,
                    one: [[$one; 2]; 2],
                    two: [[pass!(2, Unwidened<$ty>, $op, Unwidened<$ty>); 2]; 2],
                    more: None,
                }
            }
        };
    }
    macro_rules! exact {
        ($ty:ty, $op:ty) => { simple!($ty, $op, order_free: true) };
    }
    macro_rules! logical {
        ($op:ty) => {
            simple!(u8, $op, pass!(1, Bool, Or, Bool), true)
        };
    }
    macro_rules! sum {
        ($ty:ty => $final:ty) => {
            &const {
                Table {
                    widens: false,
                    order_free: false,
                    one: [[pass!(1, Unwidened<$ty>, Add, $final), copy!()]; 2],
                    two: [sum!(2, $ty, $final); 2],
                    more: Some([sum!(3, $ty, $final), sum!(4, $ty, $final)]),
                }
            }
        };
        ($k:literal, $ty:ty, $final:ty) => {
            [pass!($k, Unwidened<$ty>, Add, $final), pass!($k, Unwidened<$ty>, Add, Unwidened<$ty>)]
        };
    }
    /// A sum, mean or product of a half type. Only the most common pass, from two raw inputs to a
    /// final result, is compiled for each. Elsewhere, sums and products use a mean's scaling passes
    /// with a factor of 1, which saves code.
    macro_rules! half {
        ($raw:ty, $op:ty, two: $two:expr, more: $more:expr) => {
            &const {
                Table {
                    widens: true,
                    order_free: false,
                    one: [
                        [pass!(1, $raw, Add, Scaled<$raw>), pass!(1, $raw, Add, Unwidened<f32>)],
                        [pass!(1, Unwidened<f32>, Add, Scaled<$raw>), copy!()],
                    ],
                    two: [
                        [$two, pass!(2, $raw, $op, Unwidened<f32>)],
                        [
                            pass!(2, Unwidened<f32>, $op, Scaled<$raw>),
                            pass!(2, Unwidened<f32>, $op, Unwidened<f32>),
                        ],
                    ],
                    more: $more,
                }
            }
        };
    }
    macro_rules! f16_sum {
        ($final:ty) => {
            half!(F16, Add, two: pass!(2, F16, Add, $final), more: Some([
                [pass!(3, F16, Add, Scaled<F16>), pass!(3, F16, Add, Unwidened<f32>)],
                [pass!(4, F16, Add, Scaled<F16>), pass!(4, F16, Add, Unwidened<f32>)],
            ]))
        };
    }
    macro_rules! bf16_sum {
        ($final:ty) => {
            half!(Bf16, Add, two: bf16_sum!(2, $final), more: Some([
                [bf16_sum!(3, Scaled<Bf16Pair>), pass!(3, Bf16, Add, Unwidened<f32>)],
                [bf16_sum!(4, Scaled<Bf16Pair>), pass!(4, Bf16, Add, Unwidened<f32>)],
            ]))
        };
        ($k:literal, $final:ty) => {
            L::run::<
                Paired<tree!($k, Bf16Pair, Add, $final), Tree<Bf16, Add, Scaled<Bf16>, $k, 1>, $k>,
            > as PassFn
        };
    }
    macro_rules! min_max {
        ($ty:ty) => {
            if op == Op::Min { exact!($ty, Min) } else { exact!($ty, Max) }
        };
    }

    use Dtype as D;
    Some(match (dtype, op) {
        (D::F32 | D::ComplexF32, Op::Sum) => sum!(f32 => Unwidened<f32>),
        (D::F64 | D::ComplexF64, Op::Sum) => sum!(f64 => Unwidened<f64>),
        (D::F32 | D::ComplexF32, Op::Mean) => sum!(f32 => Scaled<Unwidened<f32>>),
        (D::F64 | D::ComplexF64, Op::Mean) => sum!(f64 => Scaled<Unwidened<f64>>),
        (D::F16, Op::Sum) => f16_sum!(F16),
        (D::F16, Op::Mean) => f16_sum!(Scaled<F16>),
        (D::Bf16, Op::Sum) => bf16_sum!(Bf16Pair),
        (D::Bf16, Op::Mean) => bf16_sum!(Scaled<Bf16Pair>),
        (_, Op::Mean) => return None,

        (D::Bool, Op::Sum | Op::Max | Op::BitOr) => logical!(LogicalOr),
        (D::Bool, Op::Product | Op::Min | Op::BitAnd) => logical!(LogicalAnd),
        (D::Bool, Op::BitXor) => logical!(LogicalXor),

        (D::U8 | D::I8, Op::Sum) => exact!(u8, Add),
        (D::U16 | D::I16, Op::Sum) => exact!(u16, Add),
        (D::U32 | D::I32, Op::Sum) => exact!(u32, Add),
        (D::U64 | D::I64, Op::Sum) => exact!(u64, Add),

        (D::U8 | D::I8, Op::Product) => exact!(u8, Mul),
        (D::U16 | D::I16, Op::Product) => exact!(u16, Mul),
        (D::U32 | D::I32, Op::Product) => exact!(u32, Mul),
        (D::U64 | D::I64, Op::Product) => exact!(u64, Mul),
        (D::F16, Op::Product) => half!(F16, Mul, two: pass!(2, F16, Mul, F16), more: None),
        (D::Bf16, Op::Product) => half!(Bf16, Mul, two: pass!(2, Bf16, Mul, Bf16), more: None),
        (D::F32, Op::Product) => simple!(f32, Mul, order_free: false),
        (D::F64, Op::Product) => simple!(f64, Mul, order_free: false),
        (D::ComplexF32, Op::Product) => simple!(Complex<f32>, Mul, order_free: false),
        (D::ComplexF64, Op::Product) => simple!(Complex<f64>, Mul, order_free: false),
        (D::ComplexF32 | D::ComplexF64, _) => return None,

        (D::U8, Op::Min | Op::Max) => min_max!(u8),
        (D::I8, Op::Min | Op::Max) => min_max!(i8),
        (D::U16, Op::Min | Op::Max) => min_max!(u16),
        (D::I16, Op::Min | Op::Max) => min_max!(i16),
        (D::U32, Op::Min | Op::Max) => min_max!(u32),
        (D::I32, Op::Min | Op::Max) => min_max!(i32),
        (D::U64, Op::Min | Op::Max) => min_max!(u64),
        (D::I64, Op::Min | Op::Max) => min_max!(i64),
        (D::F16, Op::Min | Op::Max) => min_max!(f16),
        (D::Bf16, Op::Min | Op::Max) => min_max!(bf16),
        (D::F32, Op::Min | Op::Max) => min_max!(f32),
        (D::F64, Op::Min | Op::Max) => min_max!(f64),
        (D::F16 | D::Bf16 | D::F32 | D::F64, _) => return None,

        (_, Op::BitAnd) => exact!(u8, And),
        (_, Op::BitOr) => exact!(u8, Or),
        (_, Op::BitXor) => exact!(u8, Xor),
    })
}
