//! Buffers whose element type is known only at run time, as an operation of the program's gets them.

use std::ffi::c_void;

use super::DatatypeRef;
use super::traits::*;
use super::typemap::AsTypemap;
use crate::Count;

/// Borrowed elements of some datatype.
#[derive(Clone, Copy, Debug)]
pub struct DynBuffer<'a> {
    start: *const c_void,
    count: Count,
    datatype: DatatypeRef<'a>,
}

/// Exclusively borrowed elements of some datatype.
#[derive(Debug)]
pub struct DynBufferMut<'a>(DynBuffer<'a>);

// SAFETY: it stands for a slice of primitives, or of structs of them.
unsafe impl Send for DynBuffer<'_> {}
// SAFETY: as above.
unsafe impl Sync for DynBuffer<'_> {}

impl<'a> DynBuffer<'a> {
    /// Forgets a slice's type.
    #[track_caller]
    pub fn new<T: Equivalence>(buf: &'a [T]) -> Self {
        Self { start: buf.as_ptr().cast(), count: buf.count(), datatype: interned::<T>() }
    }

    /// # Safety
    /// `len` elements of `datatype` lie at `ptr`, and may be read for `'a`.
    pub unsafe fn from_raw<T>(ptr: *const T, len: Count, datatype: DatatypeRef<'a>) -> Self {
        Self { start: ptr.cast(), count: len, datatype }
    }

    /// Whether its elements have the datatype of `T`.
    pub fn is<T: Equivalence>(&self) -> bool {
        self.datatype.0 == T::equivalent_datatype().typemap()
            && self.datatype.0.extent == size_of::<T>() as isize
            && self.start.cast::<T>().is_aligned()
    }

    /// Its elements, if they are of type `T`.
    pub fn downcast<T: Equivalence>(self) -> Option<&'a [T]> {
        // SAFETY: they have the fields, the size and the alignment of `T`, and are borrowed for `'a`.
        self.is::<T>().then(|| unsafe { std::slice::from_raw_parts(self.start.cast(), self.len()) })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.count.max(0) as usize
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first element's address.
    pub fn as_ptr(&self) -> *const c_void {
        self.start
    }
}

impl<'a> DynBufferMut<'a> {
    /// Forgets a slice's type.
    #[track_caller]
    pub fn new<T: Equivalence>(buf: &'a mut [T]) -> Self {
        let count = buf.count();
        Self(DynBuffer {
            start: buf.as_mut_ptr().cast_const().cast(),
            count,
            datatype: interned::<T>(),
        })
    }

    /// # Safety
    /// `len` elements of `datatype` lie at `ptr`, and nothing else uses them for `'a`.
    pub unsafe fn from_raw<T>(ptr: *mut T, len: Count, datatype: DatatypeRef<'a>) -> Self {
        Self(DynBuffer { start: ptr.cast_const().cast(), count: len, datatype })
    }

    /// Whether its elements have the datatype of `T`.
    pub fn is<T: Equivalence>(&self) -> bool {
        self.0.is::<T>()
    }

    /// Its elements, if they are of type `T`.
    pub fn downcast<T: Equivalence>(mut self) -> Option<&'a mut [T]> {
        let (start, len) = (self.as_mut_ptr().cast(), self.len());
        // SAFETY: they have the fields, the size and the alignment of `T`, and are borrowed exclusively.
        self.is::<T>().then(|| unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first element's address.
    pub fn as_ptr(&self) -> *const c_void {
        self.0.start
    }

    /// The first element's address, for writing.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.start.cast_mut()
    }

    /// Lends the elements for reading.
    pub fn reborrow(&self) -> DynBuffer<'_> {
        self.0
    }

    /// Lends the elements for writing.
    pub fn reborrow_mut(&mut self) -> DynBufferMut<'_> {
        DynBufferMut(self.0)
    }

    /// Gives up the right to write.
    pub fn downgrade(self) -> DynBuffer<'a> {
        self.0
    }
}

/// The datatype of `T`, which may be made anew by each call, as one that lasts. A program has few types.
fn interned<T: Equivalence>() -> DatatypeRef<'static> {
    static ALL: std::sync::Mutex<Vec<DatatypeRef<'static>>> = std::sync::Mutex::new(Vec::new());
    let (datatype, mut all) = (T::equivalent_datatype(), crate::lock(&ALL));
    let known = all.iter().find(|known| known.0 == datatype.typemap()).copied();
    known.unwrap_or_else(|| {
        *all.push_mut(DatatypeRef(Box::leak(Box::new(datatype.typemap().clone()))))
    })
}

macro_rules! readable {
    ($type:ident $(.$inner:tt)?) => {
        // SAFETY: whoever made it has promised these elements.
        unsafe impl<'a> AsDatatype for $type<'a> {
            type Out = DatatypeRef<'a>;

            fn as_datatype(&self) -> DatatypeRef<'a> {
                self$(.$inner)?.datatype
            }
        }

        // SAFETY: as above.
        unsafe impl Collection for $type<'_> {
            fn count(&self) -> Count {
                self$(.$inner)?.count
            }
        }

        // SAFETY: as above.
        unsafe impl Pointer for $type<'_> {
            fn pointer(&self) -> *const c_void {
                self.as_ptr()
            }
        }

        // SAFETY: as above.
        unsafe impl Buffer for $type<'_> {}
    };
}

readable!(DynBuffer);
readable!(DynBufferMut.0);

// SAFETY: whoever made it has promised that the elements are its alone.
unsafe impl PointerMut for DynBufferMut<'_> {
    fn pointer_mut(&mut self) -> *mut c_void {
        self.as_mut_ptr()
    }
}

// SAFETY: as above.
unsafe impl BufferMut for DynBufferMut<'_> {}
