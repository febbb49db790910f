//! Which compiled passes serve each pair of element type and operator.
//!
//! Pairs that do the same to their bytes share passes: signed and unsigned
//! sums, bitwise operators at every width, complex and real sums.

use half::{bf16, f16};
use num_complex::Complex;

use super::combine::{Add, And, Both, Differ, Either, Max, Min, Mul, Or, Xor};
use super::format::{Bf16, Bf16Pair, F16, Format, Plain, Scaled, Truth};
use super::level::Level;
use super::pass::{Paired, Tree};
use super::{Dtype, Op};

/// A pass compiled for one level; see [`Level::run`].
pub(super) type Compiled = unsafe fn(*const *const u8, *mut u8, *mut u8, usize, f64);

/// One pass to a final result and one to a partial result, in that order.
pub(super) type ByTarget = [Compiled; 2];

/// The passes of one reduction.
pub(super) struct Table {
    /// Partial results are `f32`, and raw elements half as wide.
    pub(super) widens: bool,
    pub(super) order_free: bool,
    /// From one raw input, and from one partial input.
    pub(super) one: [ByTarget; 2],
    /// From two raw inputs, and from two partial inputs.
    pub(super) two: [ByTarget; 2],
    /// From three raw inputs, and from four. Only float sums earn the code.
    pub(super) more: Option<[ByTarget; 2]>,
}

/// The passes of `op` on `dtype`, unless that pair makes no sense.
pub(super) fn find<L: Level>(dtype: Dtype, op: Op) -> Option<&'static Table> {
    /// `$k` inputs, in blocks of one cache line.
    macro_rules! tree {
        ($k:literal, $in:ty, $op:ty, $out:ty) => {
            Tree<$in, $op, $out, $k, { 64 / size_of::<<$in as Format>::Stored>() }>
        };
    }
    macro_rules! pass {
        ($($tree:tt)*) => { L::run::<tree!($($tree)*)> as Compiled };
    }
    macro_rules! copy {
        () => {
            pass!(1, Plain<u8>, Or, Plain<u8>)
        };
    }
    /// Partial and final results are the same thing.
    macro_rules! plain {
        ($ty:ty, $op:ty, order_free: $order_free:literal) => {
            plain!($ty, $op, copy!(), $order_free)
        };
        ($ty:ty, $op:ty, $one:expr, $order_free:literal) => {
            &const {
                Table {
                    widens: false,
                    order_free: $order_free,
                    one: [[$one; 2]; 2],
                    two: [[pass!(2, Plain<$ty>, $op, Plain<$ty>); 2]; 2],
                    more: None,
                }
            }
        };
    }
    macro_rules! exact {
        ($ty:ty, $op:ty) => { plain!($ty, $op, order_free: true) };
    }
    macro_rules! logical {
        ($op:ty) => {
            plain!(u8, $op, pass!(1, Truth, Or, Truth), true)
        };
    }
    macro_rules! sum {
        ($ty:ty => $final:ty) => {
            &const {
                Table {
                    widens: false,
                    order_free: false,
                    one: [[pass!(1, Plain<$ty>, Add, $final), copy!()]; 2],
                    two: [sum!(2, $ty, $final); 2],
                    more: Some([sum!(3, $ty, $final), sum!(4, $ty, $final)]),
                }
            }
        };
        ($k:literal, $ty:ty, $final:ty) => {
            [pass!($k, Plain<$ty>, Add, $final), pass!($k, Plain<$ty>, Add, Plain<$ty>)]
        };
    }
    /// Off the hottest pass, sums and products share a mean's passes, at a scale of 1.
    macro_rules! half {
        ($raw:ty, $op:ty, two: $two:expr, more: $more:expr) => {
            &const {
                Table {
                    widens: true,
                    order_free: false,
                    one: [
                        [pass!(1, $raw, Add, Scaled<$raw>), pass!(1, $raw, Add, Plain<f32>)],
                        [pass!(1, Plain<f32>, Add, Scaled<$raw>), copy!()],
                    ],
                    two: [
                        [$two, pass!(2, $raw, $op, Plain<f32>)],
                        [
                            pass!(2, Plain<f32>, $op, Scaled<$raw>),
                            pass!(2, Plain<f32>, $op, Plain<f32>),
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
                [pass!(3, F16, Add, Scaled<F16>), pass!(3, F16, Add, Plain<f32>)],
                [pass!(4, F16, Add, Scaled<F16>), pass!(4, F16, Add, Plain<f32>)],
            ]))
        };
    }
    macro_rules! bf16_sum {
        ($final:ty) => {
            half!(Bf16, Add, two: bf16_sum!(2, $final), more: Some([
                [bf16_sum!(3, Scaled<Bf16Pair>), pass!(3, Bf16, Add, Plain<f32>)],
                [bf16_sum!(4, Scaled<Bf16Pair>), pass!(4, Bf16, Add, Plain<f32>)],
            ]))
        };
        ($k:literal, $final:ty) => {
            L::run::<
                Paired<tree!($k, Bf16Pair, Add, $final), Tree<Bf16, Add, Scaled<Bf16>, $k, 1>, $k>,
            > as Compiled
        };
    }
    macro_rules! extreme {
        ($ty:ty) => {
            if op == Op::Min { exact!($ty, Min) } else { exact!($ty, Max) }
        };
    }

    use Dtype as D;
    Some(match (dtype, op) {
        (D::F32 | D::ComplexF32, Op::Sum) => sum!(f32 => Plain<f32>),
        (D::F64 | D::ComplexF64, Op::Sum) => sum!(f64 => Plain<f64>),
        (D::F32 | D::ComplexF32, Op::Mean) => sum!(f32 => Scaled<Plain<f32>>),
        (D::F64 | D::ComplexF64, Op::Mean) => sum!(f64 => Scaled<Plain<f64>>),
        (D::F16, Op::Sum) => f16_sum!(F16),
        (D::F16, Op::Mean) => f16_sum!(Scaled<F16>),
        (D::Bf16, Op::Sum) => bf16_sum!(Bf16Pair),
        (D::Bf16, Op::Mean) => bf16_sum!(Scaled<Bf16Pair>),
        (_, Op::Mean) => return None,

        (D::Bool, Op::Sum | Op::Max | Op::BitOr) => logical!(Either),
        (D::Bool, Op::Product | Op::Min | Op::BitAnd) => logical!(Both),
        (D::Bool, Op::BitXor) => logical!(Differ),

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
        (D::F32, Op::Product) => plain!(f32, Mul, order_free: false),
        (D::F64, Op::Product) => plain!(f64, Mul, order_free: false),
        (D::ComplexF32, Op::Product) => plain!(Complex<f32>, Mul, order_free: false),
        (D::ComplexF64, Op::Product) => plain!(Complex<f64>, Mul, order_free: false),
        (D::ComplexF32 | D::ComplexF64, _) => return None,

        (D::U8, Op::Min | Op::Max) => extreme!(u8),
        (D::I8, Op::Min | Op::Max) => extreme!(i8),
        (D::U16, Op::Min | Op::Max) => extreme!(u16),
        (D::I16, Op::Min | Op::Max) => extreme!(i16),
        (D::U32, Op::Min | Op::Max) => extreme!(u32),
        (D::I32, Op::Min | Op::Max) => extreme!(i32),
        (D::U64, Op::Min | Op::Max) => extreme!(u64),
        (D::I64, Op::Min | Op::Max) => extreme!(i64),
        (D::F16, Op::Min | Op::Max) => extreme!(f16),
        (D::Bf16, Op::Min | Op::Max) => extreme!(bf16),
        (D::F32, Op::Min | Op::Max) => extreme!(f32),
        (D::F64, Op::Min | Op::Max) => extreme!(f64),
        (D::F16 | D::Bf16 | D::F32 | D::F64, _) => return None,

        (_, Op::BitAnd) => exact!(u8, And),
        (_, Op::BitOr) => exact!(u8, Or),
        (_, Op::BitXor) => exact!(u8, Xor),
    })
}
