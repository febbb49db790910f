//! What each operator does to two values.
//!
//! All of it is branch-free scalar code, which the compiler vectorises. Rust never fuses a multiply
//! and an add, so every instruction set rounds alike.

use half::{bf16, f16};
use num_complex::Complex;

/// An operator on values of type `T`.
pub(super) trait Combine<T> {
    fn combine(left: T, right: T) -> T;
}

pub(super) struct Add;
pub(super) struct Mul;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;
// The logical operators read any nonzero byte as true, and give 0 or 1.
pub(super) struct LogicalAnd;
pub(super) struct LogicalOr;
pub(super) struct LogicalXor;

macro_rules! combine {
    ($op:ty, [$($ty:ty),*], |$a:ident, $b:ident| $body:expr) => {$(
        impl Combine<$ty> for $op {
            #[inline(always)]
            fn combine($a: $ty, $b: $ty) -> $ty {
                $body
            }
        }
    )*};
}

combine!(Add, [u8, u16, u32, u64], |a, b| a.wrapping_add(b));
combine!(Mul, [u8, u16, u32, u64], |a, b| a.wrapping_mul(b));
combine!(Min, [u8, i8, u16, i16, u32, i32, u64, i64], |a, b| a.min(b));
combine!(Max, [u8, i8, u16, i16, u32, i32, u64, i64], |a, b| a.max(b));
combine!(And, [u8], |a, b| a & b);
combine!(Or, [u8], |a, b| a | b);
combine!(Xor, [u8], |a, b| a ^ b);
combine!(LogicalAnd, [u8], |a, b| a.min(b).min(1));
combine!(LogicalOr, [u8], |a, b| (a | b).min(1));
combine!(LogicalXor, [u8], |a, b| a.min(1) ^ b.min(1));
combine!(Add, [f32, f64], |a, b| a + b);
combine!(Add, [[f32; 2]], |a, b| [a[0] + b[0], a[1] + b[1]]);
combine!(Mul, [f32, f64], |a, b| a * b);
combine!(Mul, [Complex<f32>, Complex<f64>], |a, b| Complex {
    re: a.re * b.re - a.im * b.im,
    im: a.re * b.im + a.im * b.re,
});

/// Float min and max, computed on the bits. Read as signed integers, floats compare correctly (with
/// -0 below +0) unless both are negative, when the order is reversed. Every NaN gives the same NaN,
/// so that the result does not depend on the order of the operands.
macro_rules! min_max {
    ($($float:ty as $int:ty),*) => {$(
        min_max!(Min, $float, $int, <);
        min_max!(Max, $float, $int, >);
    )*};
    ($op:ty, $float:ty, $int:ty, $compare:tt) => {
        combine!($op, [$float], |a, b| {
            let (a, b) = (a.to_bits() as $int, b.to_bits() as $int);
            let infinity = <$float>::INFINITY.to_bits() as $int;
            let nan = infinity | infinity >> 1;
            let any_nan = (a & <$int>::MAX > infinity) | (b & <$int>::MAX > infinity);
            let picked = if (a $compare b) != (a & b < 0) { a } else { b };
            <$float>::from_bits(if any_nan { nan } else { picked } as _)
        });
    };
}

min_max!(f16 as i16, bf16 as i16, f32 as i32, f64 as i64);

/// A value that a mean can scale.
pub(super) trait Scale {
    fn scale(self, factor: f64) -> Self;
}

impl Scale for f64 {
    #[inline(always)]
    fn scale(self, factor: f64) -> f64 {
        self * factor
    }
}

impl Scale for f32 {
    #[inline(always)]
    fn scale(self, factor: f64) -> f32 {
        // `factor` is 1/n rounded to f64. Rounding it again to f32 gives the same bits as dividing
        // in f32.
        self * factor as f32
    }
}

impl Scale for [f32; 2] {
    #[inline(always)]
    fn scale(self, factor: f64) -> [f32; 2] {
        [self[0].scale(factor), self[1].scale(factor)]
    }
}
