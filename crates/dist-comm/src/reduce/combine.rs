//! What each operator does to two values.
//!
//! All of it is branch-free scalar code that the compiler turns into vectors.
//! Rust never contracts a multiply and an add, so every level rounds alike.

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
/// Truth of both bytes.
pub(super) struct Both;
/// Truth of either byte.
pub(super) struct Either;
/// Truth of exactly one byte.
pub(super) struct Differ;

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
combine!(Both, [u8], |a, b| a.min(b).min(1));
combine!(Either, [u8], |a, b| (a | b).min(1));
combine!(Differ, [u8], |a, b| a.min(1) ^ b.min(1));
combine!(Add, [f32, f64], |a, b| a + b);
combine!(Add, [[f32; 2]], |a, b| [a[0] + b[0], a[1] + b[1]]);
combine!(Mul, [f32, f64], |a, b| a * b);
combine!(Mul, [Complex<f32>, Complex<f64>], |a, b| Complex {
    re: a.re * b.re - a.im * b.im,
    im: a.re * b.im + a.im * b.re,
});

/// Float min and max, on the bits. As signed integers, floats are in order
/// (-0 below +0) unless both are negative, when the order is reversed. Every
/// NaN becomes the same one, so that the order of operands cannot show.
macro_rules! extremes {
    ($($float:ty as $int:ty),*) => {$(
        extremes!(Min, $float, $int, <);
        extremes!(Max, $float, $int, >);
    )*};
    ($op:ty, $float:ty, $int:ty, $beats:tt) => {
        combine!($op, [$float], |a, b| {
            let (a, b) = (a.to_bits() as $int, b.to_bits() as $int);
            let infinity = <$float>::INFINITY.to_bits() as $int;
            let nan = infinity | infinity >> 1;
            let any_nan = (a & <$int>::MAX > infinity) | (b & <$int>::MAX > infinity);
            let picked = if (a $beats b) != (a & b < 0) { a } else { b };
            <$float>::from_bits(if any_nan { nan } else { picked } as _)
        });
    };
}

extremes!(f16 as i16, bf16 as i16, f32 as i32, f64 as i64);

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
        // A quotient rounded to f64 and then to f32 equals the f32 quotient.
        self * factor as f32
    }
}

impl Scale for [f32; 2] {
    #[inline(always)]
    fn scale(self, factor: f64) -> [f32; 2] {
        [self[0].scale(factor), self[1].scale(factor)]
    }
}
