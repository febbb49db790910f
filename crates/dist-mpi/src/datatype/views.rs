//! Other ways to see a buffer: through a datatype of the program's, or divided among the ranks.

use std::borrow::Borrow;
use std::ffi::c_void;

use super::{AsDatatype, Buffer, BufferMut, Collection, Datatype, Pointer, PointerMut};
use crate::Count;

/// A buffer's memory, read as elements of another datatype.
#[derive(Debug)]
pub struct View<'d, 'b, D: Datatype, B: Pointer + ?Sized> {
    buffer: &'b B,
    count: Count,
    datatype: &'d D,
}

/// A buffer's memory, written as elements of another datatype.
#[derive(Debug)]
pub struct MutView<'d, 'b, D: Datatype, B: PointerMut + ?Sized> {
    buffer: &'b mut B,
    count: Count,
    datatype: &'d D,
}

/// Is divided among the ranks.
pub trait Partitioned {
    /// How many elements each rank's part has.
    fn counts(&self) -> &[Count];
    /// At which element each part begins.
    fn displs(&self) -> &[Count];
    /// How many elements the memory has, if that is known.
    #[doc(hidden)]
    fn capacity(&self) -> Count {
        Count::MAX
    }
}

/// What a variable-count collective can send. Its parts must lie within its memory.
pub trait PartitionedBuffer: Partitioned + Pointer + AsDatatype {}

/// What a variable-count collective can receive into. Its parts must lie within its memory.
pub trait PartitionedBufferMut: Partitioned + PointerMut + AsDatatype {}

/// A buffer to send, with a part for each rank. The parts may overlap.
#[derive(Debug)]
pub struct Partition<'b, B: ?Sized, C, D> {
    buffer: &'b B,
    capacity: Count,
    counts: C,
    displs: D,
}

/// A buffer to receive into, with a part for each rank. What lies between the parts stays as it is.
#[derive(Debug)]
pub struct PartitionMut<'b, B: ?Sized, C, D> {
    buffer: &'b mut B,
    capacity: Count,
    counts: C,
    displs: D,
}

/// The two kinds, for reading and for writing, differ only in their names and in `mut`.
macro_rules! views {
    (
        $view:ident, $partition:ident, $buffer:ident, $partitioned:ident,
        $pointer:ident::$method:ident -> $raw:ty, $($mut:tt)?
    ) => {
        impl<'d, 'b, D: Datatype, B: $pointer + ?Sized> $view<'d, 'b, D, B> {
            /// # Safety
            /// `count` elements of `datatype` lie within `buffer`, on values of the types that it lists.
            pub unsafe fn with_count_and_datatype(buffer: &'b $($mut)? B, count: Count, datatype: &'d D) -> Self {
                Self { buffer, count, datatype }
            }
        }

        // SAFETY: whoever made the view has promised these elements.
        unsafe impl<'d, D: Datatype, B: $pointer + ?Sized> AsDatatype for $view<'d, '_, D, B> {
            type Out = &'d D;

            fn as_datatype(&self) -> &'d D {
                self.datatype
            }
        }

        // SAFETY: as above.
        unsafe impl<D: Datatype, B: $pointer + ?Sized> Collection for $view<'_, '_, D, B> {
            fn count(&self) -> Count {
                self.count
            }
        }

        // SAFETY: it borrows the buffer.
        unsafe impl<D: Datatype, B: $pointer + ?Sized> $pointer for $view<'_, '_, D, B> {
            fn $method(&$($mut)? self) -> $raw {
                self.buffer.$method()
            }
        }

        // SAFETY: whoever made the view has promised these elements.
        unsafe impl<D: Datatype, B: $pointer + ?Sized> $buffer for $view<'_, '_, D, B> {}

        impl<'b, B: $buffer + ?Sized, C: Borrow<[Count]>, D: Borrow<[Count]>> $partition<'b, B, C, D> {
            /// Rank `r` has `counts[r]` elements, from element `displs[r]` on.
            ///
            /// # Panics
            /// If a part does not lie within the buffer.
            #[track_caller]
            pub fn new(buf: &'b $($mut)? B, counts: C, displs: D) -> Self {
                let capacity = buf.count();
                check_parts(capacity, counts.borrow(), displs.borrow());
                Self { buffer: buf, capacity, counts, displs }
            }
        }

        // SAFETY: it is the buffer's.
        unsafe impl<B: AsDatatype + ?Sized, C, D> AsDatatype for $partition<'_, B, C, D> {
            type Out = B::Out;

            fn as_datatype(&self) -> B::Out {
                self.buffer.as_datatype()
            }
        }

        // SAFETY: it borrows the buffer.
        unsafe impl<B: $pointer + ?Sized, C, D> $pointer for $partition<'_, B, C, D> {
            fn $method(&$($mut)? self) -> $raw {
                self.buffer.$method()
            }
        }

        impl<B: ?Sized, C: Borrow<[Count]>, D: Borrow<[Count]>> Partitioned for $partition<'_, B, C, D> {
            fn counts(&self) -> &[Count] {
                self.counts.borrow()
            }

            fn displs(&self) -> &[Count] {
                self.displs.borrow()
            }

            fn capacity(&self) -> Count {
                self.capacity
            }
        }

        impl<B: $pointer + AsDatatype + ?Sized, C: Borrow<[Count]>, D: Borrow<[Count]>> $partitioned
            for $partition<'_, B, C, D>
        {
        }
    };
}

views!(View, Partition, Buffer, PartitionedBuffer, Pointer::pointer -> *const c_void,);
views!(MutView, PartitionMut, BufferMut, PartitionedBufferMut, PointerMut::pointer_mut -> *mut c_void, mut);

#[track_caller]
pub(crate) fn check_parts(len: Count, counts: &[Count], displacements: &[Count]) {
    for (rank, (&count, &start)) in counts.iter().zip(displacements).enumerate() {
        assert!(
            count == 0 || (count > 0 && start >= 0 && count <= len.saturating_sub(start)),
            "rank {rank}'s part, of {count} elements from element {start}, is not within a buffer of {len}"
        );
    }
}
