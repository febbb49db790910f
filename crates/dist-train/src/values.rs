//! A tensor's elements, in whichever floating-point type it has.

use bytemuck::Pod;
use dist_comm::{Dtype, OutputBuffer, bf16, f16};
use num_traits::AsPrimitive;

/// The elements of one gradient, in row-major order. A framework can usually give its `Vec` up and take
/// it back without a copy.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is its type")]
pub enum Values {
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    F32(Vec<f32>),
    F64(Vec<f64>),
}

/// Evaluates `$body` with `$vec` bound to the `Vec` of whichever type.
macro_rules! each_type {
    ($values:expr, $vec:ident => $body:expr) => {
        match $values {
            $crate::values::Values::F16($vec) => $body,
            $crate::values::Values::Bf16($vec) => $body,
            $crate::values::Values::F32($vec) => $body,
            $crate::values::Values::F64($vec) => $body,
        }
    };
}
pub(crate) use each_type;

/// An element type, and the one in which its arithmetic is done.
pub(crate) trait Float: Pod + AsPrimitive<Self::Wide> + AsPrimitive<f64> {
    type Wide: Pod + num_traits::Float + AsPrimitive<Self>;

    fn constant(value: f64) -> Self::Wide;

    fn widen(self) -> Self::Wide {
        self.as_()
    }
}

macro_rules! floats {
    ($($narrow:ty => $wide:ty),*) => {$(
        impl Float for $narrow {
            type Wide = $wide;

            fn constant(value: f64) -> $wide {
                value as $wide
            }
        }
    )*};
}
floats!(f16 => f32, bf16 => f32, f32 => f32, f64 => f64);

/// The type in which arithmetic on `dtype` is done, if it is one of those of [`Values`].
pub(crate) fn wide(dtype: Dtype) -> Option<Dtype> {
    match dtype {
        Dtype::F16 | Dtype::Bf16 | Dtype::F32 => Some(Dtype::F32),
        Dtype::F64 => Some(Dtype::F64),
        _ => None,
    }
}

impl Values {
    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::F16(_) => Dtype::F16,
            Self::Bf16(_) => Dtype::Bf16,
            Self::F32(_) => Dtype::F32,
            Self::F64(_) => Dtype::F64,
        }
    }

    /// `dtype` must have a [`wide`] type.
    pub(crate) fn zeros(dtype: Dtype, len: usize) -> Self {
        match dtype {
            Dtype::F16 => Self::F16(vec![f16::ZERO; len]),
            Dtype::Bf16 => Self::Bf16(vec![bf16::ZERO; len]),
            Dtype::F32 => Self::F32(vec![0.0; len]),
            Dtype::F64 => Self::F64(vec![0.0; len]),
            other => unreachable!("{other} has no gradients"),
        }
    }

    pub(crate) fn len(&self) -> usize {
        each_type!(self, values => values.len())
    }

    pub(crate) fn scale(&mut self, factor: f64) {
        fn scale<T: Float>(values: &mut [T], factor: f64) {
            let factor = T::constant(factor);
            values.iter_mut().for_each(|value| *value = (value.widen() * factor).as_());
        }
        each_type!(self, values => scale(values, factor))
    }

    /// Adds `other` to a running sum of values of its type. A sum of half types is kept in f32.
    pub(crate) fn add(&mut self, other: &Self) {
        fn add<T: Float>(sums: &mut [u8], values: &[T]) {
            let sums = bytemuck::cast_slice_mut::<_, T::Wide>(sums);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = *sum + value.widen());
        }
        self.convert(wide(other.dtype()).expect("values are floats"));
        each_type!(other, values => add(self.as_mut(), values))
    }

    pub(crate) fn convert(&mut self, dtype: Dtype) {
        if dtype != self.dtype() {
            let mut converted = Self::zeros(dtype, self.len());
            each_type!(&mut converted, into => each_type!(&*self, from => {
                into.iter_mut().zip(from).for_each(|(into, from)| *into = from.as_())
            }));
            *self = converted;
        }
    }
}

impl AsRef<[u8]> for Values {
    fn as_ref(&self) -> &[u8] {
        each_type!(self, values => bytemuck::cast_slice(values))
    }
}

impl AsMut<[u8]> for Values {
    fn as_mut(&mut self) -> &mut [u8] {
        each_type!(self, values => bytemuck::cast_slice_mut(values))
    }
}

impl OutputBuffer<u8> for Values {}
