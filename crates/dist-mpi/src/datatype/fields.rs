//! The datatypes of a struct's fields, for `#[derive(Equivalence)]`.

use super::typemap::{AsTypemap, Blocks, Typemap};
use super::{Equivalence, UserDatatype};

/// A type that a field may have: one with a datatype, or an array or a tuple of such types.
///
/// # Safety
/// As for [`Equivalence`].
pub unsafe trait Field {
    /// Its datatype.
    fn datatype() -> UserDatatype;
}

/// The datatype of a `T` that has these fields, each at its offset.
pub fn record<T>(fields: &[(usize, UserDatatype)]) -> UserDatatype {
    let blocks =
        fields.iter().map(|(offset, field)| Blocks::one(*offset as isize, 1, field.typemap()));
    UserDatatype(Typemap::new(blocks.collect()).resized(size_of::<T>()))
}

// SAFETY: `Equivalence` promises it.
unsafe impl<T: Equivalence> Field for T {
    fn datatype() -> UserDatatype {
        UserDatatype(T::equivalent_datatype().typemap().clone().resized(size_of::<T>()))
    }
}

// SAFETY: an array's values follow each other, as the elements of a block do.
unsafe impl<T: Field, const N: usize> Field for [T; N] {
    fn datatype() -> UserDatatype {
        UserDatatype(
            Typemap::new(vec![Blocks::one(0, N, &T::datatype().0)]).resized(size_of::<Self>()),
        )
    }
}

/// Implements it for the tuple of the types in brackets, and of those with each further type in turn.
macro_rules! tuples {
    ([$($name:ident $index:tt)*]) => {
        // SAFETY: each field is listed at its offset.
        unsafe impl<$($name: Field),*> Field for ($($name,)*) {
            fn datatype() -> UserDatatype {
                record::<Self>(&[$((std::mem::offset_of!(Self, $index), $name::datatype())),*])
            }
        }
    };
    ([$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        tuples!([$($done)*]);
        tuples!([$($done)* $name $index] $($rest)*);
    };
}

tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11);
