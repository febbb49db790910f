//! Datatypes that a program builds from others.

use super::typemap::{AsTypemap, Blocks, Typemap};
use super::{Datatype, DatatypeRef, UncommittedDatatype, UncommittedDatatypeRef};
use crate::{Address, Count, natural};

/// A datatype of the program's own.
#[derive(Clone, Debug)]
pub struct UserDatatype(pub(super) Typemap);

/// A datatype of the program's own, which must be committed before a call can use it.
#[derive(Clone, Debug)]
pub struct UncommittedUserDatatype(Typemap);

/// Both types have the same constructors, since committing has nothing left to do.
macro_rules! constructors {
    ($type:ident, $borrowed:ident) => {
        impl $type {
            /// `count` consecutive elements.
            #[track_caller]
            pub fn contiguous<D: UncommittedDatatype>(count: Count, oldtype: &D) -> Self {
                Self::heterogeneous_vector(1, count, 0, oldtype)
            }

            /// `count` blocks of `blocklength` elements, whose starts are `stride` elements apart.
            #[track_caller]
            pub fn vector<D: UncommittedDatatype>(
                count: Count,
                blocklength: Count,
                stride: Count,
                oldtype: &D,
            ) -> Self {
                Self::heterogeneous_vector(count, blocklength, in_bytes(stride, oldtype), oldtype)
            }

            /// The same, with `stride` in bytes.
            #[track_caller]
            pub fn heterogeneous_vector<D: UncommittedDatatype>(
                count: Count,
                blocklength: Count,
                stride: Address,
                oldtype: &D,
            ) -> Self {
                let block =
                    Blocks::one(0, natural("a block's length", blocklength), oldtype.typemap());
                Self(Typemap::new(vec![Blocks {
                    count: natural("the count", count),
                    stride,
                    ..block
                }]))
            }

            /// Blocks of these lengths, which start so many elements from the first.
            #[track_caller]
            pub fn indexed<D: UncommittedDatatype>(
                blocklengths: &[Count],
                displacements: &[Count],
                oldtype: &D,
            ) -> Self {
                let displacements =
                    Vec::from_iter(displacements.iter().map(|&it| in_bytes(it, oldtype)));
                Self::heterogeneous_indexed(blocklengths, &displacements, oldtype)
            }

            /// The same, with `displacements` in bytes.
            #[track_caller]
            pub fn heterogeneous_indexed<D: UncommittedDatatype>(
                blocklengths: &[Count],
                displacements: &[Address],
                oldtype: &D,
            ) -> Self {
                match (blocklengths, displacements) {
                    ([], []) => Self::contiguous(0, oldtype),
                    _ => Self::structured(
                        blocklengths,
                        displacements,
                        &vec![oldtype; blocklengths.len()],
                    ),
                }
            }

            /// Blocks of one length, which start so many elements from the first.
            #[track_caller]
            pub fn indexed_block<D: UncommittedDatatype>(
                blocklength: Count,
                displacements: &[Count],
                oldtype: &D,
            ) -> Self {
                Self::indexed(&vec![blocklength; displacements.len()], displacements, oldtype)
            }

            /// The same, with `displacements` in bytes.
            #[track_caller]
            pub fn heterogeneous_indexed_block<D: UncommittedDatatype>(
                blocklength: Count,
                displacements: &[Address],
                oldtype: &D,
            ) -> Self {
                Self::heterogeneous_indexed(
                    &vec![blocklength; displacements.len()],
                    displacements,
                    oldtype,
                )
            }

            /// Blocks that each have a length, a displacement in bytes and a type.
            #[track_caller]
            pub fn structured<D: UncommittedDatatype>(
                blocklengths: &[Count],
                displacements: &[Address],
                types: &[D],
            ) -> Self {
                Self(structured(blocklengths, displacements, types))
            }

            /// Borrows it.
            #[allow(clippy::should_implement_trait, reason = "it is rsmpi's name")]
            pub fn as_ref(&self) -> $borrowed<'_> {
                $borrowed(&self.0)
            }
        }

        impl AsTypemap for $type {
            #[inline]
            fn typemap(&self) -> &Typemap {
                &self.0
            }
        }

        impl UncommittedDatatype for $type {
            type DuplicatedDatatype = Self;
        }

        #[doc(hidden)]
        impl From<Typemap> for $type {
            fn from(typemap: Typemap) -> Self {
                Self(typemap)
            }
        }

        impl<'a> From<&'a $type> for UncommittedDatatypeRef<'a> {
            fn from(datatype: &'a $type) -> Self {
                Self(&datatype.0)
            }
        }
    };
}

constructors!(UserDatatype, DatatypeRef);
constructors!(UncommittedUserDatatype, UncommittedDatatypeRef);

impl Datatype for UserDatatype {}

impl<'a> From<&'a UserDatatype> for DatatypeRef<'a> {
    fn from(datatype: &'a UserDatatype) -> Self {
        datatype.as_ref()
    }
}

impl UncommittedUserDatatype {
    /// Makes it fit for calls.
    pub fn commit(self) -> UserDatatype {
        UserDatatype(self.0)
    }
}

/// It saturates, and a datatype that reaches so far is refused.
fn in_bytes(elements: Count, of: &impl AsTypemap) -> Address {
    (elements as Address).saturating_mul(of.typemap().extent)
}

#[track_caller]
fn structured(lengths: &[Count], displacements: &[Address], types: &[impl AsTypemap]) -> Typemap {
    assert!(
        lengths.len() == displacements.len() && lengths.len() == types.len(),
        "there are {} block lengths, {} displacements and {} types",
        lengths.len(),
        displacements.len(),
        types.len()
    );
    let mut blocks = Vec::with_capacity(lengths.len());
    for ((&len, &offset), of) in lengths.iter().zip(displacements).zip(types) {
        blocks.push(Blocks::one(offset, natural("a block's length", len), of.typemap()));
    }
    Typemap::new(blocks)
}
