//! The element types that collectives carry, at compile time and at run time.

use std::any::TypeId;
use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

/// An element type chosen at run time, for callers that hold bytes. The variants' numbers are no
/// part of the API.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// [`u8`]
    U8 = 1,
    /// [`i8`]
    I8,
    /// [`u16`]
    U16,
    /// [`i16`]
    I16,
    /// [`u32`]
    U32,
    /// [`i32`]
    I32,
    /// [`u64`]
    U64,
    /// [`i64`]
    I64,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// [`f32`]
    F32,
    /// [`f64`]
    F64,
    /// One byte. A reduction over two or more ranks reads any nonzero byte as true, and writes 0 or 1.
    Bool,
    /// Two `f32`: the real part, then the imaginary part.
    ComplexF32,
    /// Two `f64`: the real part, then the imaginary part.
    ComplexF64,
}

impl Dtype {
    /// Every type, in the order of the variants' numbers.
    pub(super) const ALL: [Dtype; 15] = {
        use Dtype::*;
        [U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64, Bool, ComplexF32, ComplexF64]
    };

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Dtype::U8 | Dtype::I8 | Dtype::Bool => 1,
            Dtype::U16 | Dtype::I16 | Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::U32 | Dtype::I32 | Dtype::F32 => 4,
            Dtype::U64 | Dtype::I64 | Dtype::F64 | Dtype::ComplexF32 => 8,
            Dtype::ComplexF64 => 16,
        }
    }

    /// Whether it is a float or a complex number, whose sums depend on their order.
    pub(crate) fn is_floating(self) -> bool {
        use Dtype::*;
        matches!(self, F16 | Bf16 | F32 | F64 | ComplexF32 | ComplexF64)
    }

    /// The inverse of `as u8`.
    pub(crate) fn from_code(code: u8) -> Option<Dtype> {
        Self::ALL.get(usize::from(code).checked_sub(1)?).copied()
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Dtype::U8 => "u8",
            Dtype::I8 => "i8",
            Dtype::U16 => "u16",
            Dtype::I16 => "i16",
            Dtype::U32 => "u32",
            Dtype::I32 => "i32",
            Dtype::U64 => "u64",
            Dtype::I64 => "i64",
            Dtype::F16 => "f16",
            Dtype::Bf16 => "bf16",
            Dtype::F32 => "f32",
            Dtype::F64 => "f64",
            Dtype::Bool => "bool",
            Dtype::ComplexF32 => "complex-f32",
            Dtype::ComplexF64 => "complex-f64",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that reductions understand: the integers of 8 to 64 bits, `f16`,
/// `bf16`, `f32`, `f64`, `bool`, and `Complex` of `f32` or `f64`.
///
/// The trait is sealed. No element has padding.
pub trait Element: sealed::Sealed + crate::reduce::Plain {
    /// This type at run time. `usize` and `isize` are the integers of their width.
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($ty:ty => $dtype:expr,)*) => {
        $(
            impl sealed::Sealed for $ty {}
            impl Element for $ty {
                const DTYPE: Dtype = $dtype;
            }
            const _: () = assert!(size_of::<$ty>() == <$ty>::DTYPE.size());
        )*

        impl Dtype {
            /// `T`'s type at run time, if it is an [`Element`].
            #[inline]
            pub(crate) fn of<T: 'static>() -> Option<Dtype> {
                $(if TypeId::of::<T>() == TypeId::of::<$ty>() {
                    return Some(<$ty>::DTYPE);
                })*
                None
            }
        }
    };
}

elements! {
    u8 => Dtype::U8,
    i8 => Dtype::I8,
    u16 => Dtype::U16,
    i16 => Dtype::I16,
    u32 => Dtype::U32,
    i32 => Dtype::I32,
    u64 => Dtype::U64,
    i64 => Dtype::I64,
    usize => if usize::BITS == 64 { Dtype::U64 } else { Dtype::U32 },
    isize => if isize::BITS == 64 { Dtype::I64 } else { Dtype::I32 },
    f16 => Dtype::F16,
    bf16 => Dtype::Bf16,
    f32 => Dtype::F32,
    f64 => Dtype::F64,
    bool => Dtype::Bool,
    Complex<f32> => Dtype::ComplexF32,
    Complex<f64> => Dtype::ComplexF64,
}
