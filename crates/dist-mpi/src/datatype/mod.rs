//! Describes data: a *datatype* says where the values of one element lie, and a *buffer* is an address, a
//! count and a datatype.
//!
//! Two ranks' datatypes may differ, as long as they list the same primitive types in the same order.

mod buffers;
mod dynamic;
pub(crate) mod fields;
pub(crate) mod signature;
pub(crate) mod typemap;
mod user;
pub(crate) mod views;

use distworld::Dtype;

pub use self::buffers::{AsDatatype, Buffer, BufferMut, Collection, Pointer, PointerMut};
pub use self::dynamic::{DynBuffer, DynBufferMut};
use self::typemap::{AsTypemap, Typemap};
pub use self::user::{UncommittedUserDatatype, UserDatatype};
pub use self::views::{
    MutView, Partition, PartitionMut, Partitioned, PartitionedBuffer, PartitionedBufferMut, View,
};
use crate::Address;

/// This module's traits.
pub mod traits {
    pub use super::{
        AsDatatype, Buffer, BufferMut, Collection, Datatype, Equivalence, Partitioned,
        PartitionedBuffer, PartitionedBufferMut, Pointer, PointerMut, UncommittedDatatype,
    };
}

/// A datatype from which others can be built.
pub trait UncommittedDatatype: AsTypemap {
    /// What [`dup`](Self::dup) gives.
    type DuplicatedDatatype: From<Typemap>;

    /// An equal datatype that borrows nothing.
    fn dup(&self) -> Self::DuplicatedDatatype {
        self.typemap().clone().into()
    }
}

/// A datatype that calls can use.
pub trait Datatype: UncommittedDatatype {}

impl<D: AsTypemap> AsTypemap for &D {
    #[inline]
    fn typemap(&self) -> &Typemap {
        (**self).typemap()
    }
}

impl<D: UncommittedDatatype> UncommittedDatatype for &D {
    type DuplicatedDatatype = D::DuplicatedDatatype;
}

impl<D: Datatype> Datatype for &D {}

/// A borrowed datatype.
#[derive(Clone, Copy, Debug)]
pub struct DatatypeRef<'a>(pub(crate) &'a Typemap);

/// A borrowed datatype, from which others can be built.
#[derive(Clone, Copy, Debug)]
pub struct UncommittedDatatypeRef<'a>(&'a Typemap);

/// The datatype of a primitive type.
pub type SystemDatatype = DatatypeRef<'static>;

impl AsTypemap for DatatypeRef<'_> {
    #[inline]
    fn typemap(&self) -> &Typemap {
        self.0
    }
}

impl AsTypemap for UncommittedDatatypeRef<'_> {
    fn typemap(&self) -> &Typemap {
        self.0
    }
}

impl UncommittedDatatype for DatatypeRef<'_> {
    type DuplicatedDatatype = UserDatatype;
}

impl UncommittedDatatype for UncommittedDatatypeRef<'_> {
    type DuplicatedDatatype = UncommittedUserDatatype;
}

impl Datatype for DatatypeRef<'_> {}

impl<'a> From<DatatypeRef<'a>> for UncommittedDatatypeRef<'a> {
    fn from(datatype: DatatypeRef<'a>) -> Self {
        Self(datatype.0)
    }
}

/// A Rust type that has a datatype. With the feature `derive`, a struct can derive it.
///
/// # Safety
/// The datatype lists each field of the type at its offset, and nothing else. Its extent is the type's size.
pub unsafe trait Equivalence {
    /// The type of the datatype.
    type Out: Datatype;

    /// The datatype of one value.
    fn equivalent_datatype() -> Self::Out;
}

macro_rules! primitives {
    ($($type:ty),*) => {$(
        // SAFETY: distworld's type for it has the same size, and the same values.
        unsafe impl Equivalence for $type {
            type Out = SystemDatatype;

            #[inline]
            fn equivalent_datatype() -> SystemDatatype {
                const DTYPE: Dtype = <$type as distworld::Element>::DTYPE;
                const TYPEMAP: &Typemap = &Typemap::primitive(DTYPE);
                DatatypeRef(TYPEMAP)
            }
        }
    )*};
}

primitives!(bool, f32, f64, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

/// Gives num-complex's `Complex32` and `Complex64` their datatypes.
#[cfg(feature = "complex")]
pub mod complex_datatype {
    use super::{DatatypeRef, Dtype, Equivalence, SystemDatatype, Typemap};

    primitives!(distworld::Complex<f32>, distworld::Complex<f64>);
}

/// A value's address. The difference of two is a displacement.
pub fn address_of<T>(x: &T) -> Address {
    std::ptr::from_ref(x).expose_provenance() as Address
}
