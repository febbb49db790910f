//! What a call takes as a buffer. A value, a slice, an array and a `Vec` are all buffers.

use std::ffi::c_void;

use super::{Datatype, Equivalence};
use crate::{Count, to_count};

/// Has elements of one datatype.
///
/// # Safety
/// The datatype describes them.
pub unsafe trait AsDatatype {
    /// The type of the datatype.
    type Out: Datatype;

    /// The datatype of one element.
    fn as_datatype(&self) -> Self::Out;
}

/// Has a number of elements.
///
/// # Safety
/// It has at least so many.
pub unsafe trait Collection {
    /// How many.
    fn count(&self) -> Count;
}

/// Has elements that can be read.
///
/// # Safety
/// They stay at the address, unchanged, for as long as it is borrowed.
pub unsafe trait Pointer {
    /// The first one's address.
    fn pointer(&self) -> *const c_void;
}

/// Has elements that can be written.
///
/// # Safety
/// They stay at the address, and nothing else uses them, for as long as it is borrowed exclusively.
pub unsafe trait PointerMut {
    /// The first one's address.
    fn pointer_mut(&mut self) -> *mut c_void;
}

/// What a call can send.
///
/// # Safety
/// Its address, count and datatype together describe memory that may be read.
pub unsafe trait Buffer: Pointer + Collection + AsDatatype {}

/// What a call can receive into.
///
/// # Safety
/// Its address, count and datatype together describe memory that may be written.
pub unsafe trait BufferMut: PointerMut + Collection + AsDatatype {}

/// Makes a buffer of a type that holds a slice of `T`.
macro_rules! buffer {
    ([$($parameters:tt)*] $type:ty, $slice:path, $slice_mut:path) => {
        // SAFETY: `Equivalence` promises that its datatype describes a `T`.
        unsafe impl<T: Equivalence, $($parameters)*> AsDatatype for $type {
            type Out = T::Out;

            #[inline]
            fn as_datatype(&self) -> T::Out {
                T::equivalent_datatype()
            }
        }

        // SAFETY: it is the slice's length.
        unsafe impl<T: Equivalence, $($parameters)*> Collection for $type {
            #[inline]
            #[track_caller]
            fn count(&self) -> Count {
                let elements: &[T] = $slice(self);
                to_count(elements.len())
            }
        }

        // SAFETY: the slice is borrowed from `self`.
        unsafe impl<T: Equivalence, $($parameters)*> Pointer for $type {
            #[inline]
            fn pointer(&self) -> *const c_void {
                let elements: &[T] = $slice(self);
                elements.as_ptr().cast()
            }
        }

        // SAFETY: as above.
        unsafe impl<T: Equivalence, $($parameters)*> PointerMut for $type {
            #[inline]
            fn pointer_mut(&mut self) -> *mut c_void {
                let elements: &mut [T] = $slice_mut(self);
                elements.as_mut_ptr().cast()
            }
        }

        // SAFETY: the three describe the slice.
        unsafe impl<T: Equivalence, $($parameters)*> Buffer for $type {}
        // SAFETY: as above.
        unsafe impl<T: Equivalence, $($parameters)*> BufferMut for $type {}
    };
}

buffer!([] T, std::slice::from_ref, std::slice::from_mut);
buffer!([][T], AsRef::as_ref, AsMut::as_mut);
buffer!([] Vec<T>, AsRef::as_ref, AsMut::as_mut);
buffer!([const D: usize] [T; D], AsRef::as_ref, AsMut::as_mut);
