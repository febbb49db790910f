//! The memory of a send or a receive: the caller's, or allocated for a message of unknown length.
//!
//! The caller's has no lifetime here, because the links outlive every borrow. Whoever posts it must keep
//! it valid until the request is over, or has been withdrawn.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::{ptr, slice};

use super::SendBuf;
use crate::reduce::{Plain, Writable};

pub(crate) struct MessageBuf {
    ptr: *mut u8,
    len: usize,
    class: &'static Class,
}

/// What depends on the element type, and on whose memory it is.
struct Class {
    /// Set if the memory is allocated here, with the alignment of this element.
    allocated: Option<Layout>,
    is_writable: bool,
    /// Zeroes the elements whose bytes are no valid value, if a type has such bytes.
    validate: Option<unsafe fn(*mut u8, usize)>,
}

impl Class {
    #[inline(always)]
    fn writable<T: Plain, const IS_ALLOCATED: bool>() -> &'static Self {
        const fn of<T>(is_allocated: bool, validate: Option<unsafe fn(*mut u8, usize)>) -> Class {
            let allocated = if is_allocated { Some(Layout::new::<T>()) } else { None };
            Class { allocated, is_writable: true, validate }
        }
        if Writable::<T>::accepts_any_bytes() {
            const { &of::<T>(IS_ALLOCATED, None) }
        } else {
            const { &of::<T>(IS_ALLOCATED, Some(validate::<T>)) }
        }
    }
}

// SAFETY: it stands for a slice or a `Vec` of `Plain` elements, which are `Send` and `Sync`.
unsafe impl Send for MessageBuf {}

impl MessageBuf {
    /// For a probe. It has no memory, and only keeps the length of the message.
    pub(crate) const NONE: Self = Self {
        ptr: ptr::null_mut(),
        len: 0,
        class: &Class { allocated: None, is_writable: false, validate: None },
    };

    /// # Safety
    /// `data` must stay valid, and unwritten, while it is posted: see the module's header.
    #[inline]
    pub(crate) unsafe fn to_send<T: Plain>(data: *const [T]) -> Self {
        let len = data.len() * size_of::<T>();
        Self { ptr: data.cast_mut().cast(), len, class: Self::NONE.class }
    }

    /// # Safety
    /// `buffer` must stay valid, and unused by anyone else, while it is posted.
    #[inline]
    pub(crate) unsafe fn to_fill<T: Plain>(buffer: *mut [T]) -> Self {
        let class = Class::writable::<T, false>();
        Self { ptr: buffer.cast(), len: buffer.len() * size_of::<T>(), class }
    }

    /// Takes a message of any length, and then becomes a `Vec<T>`.
    #[inline]
    pub(crate) fn to_allocate<T: Plain>() -> Self {
        let class = Class::writable::<T, true>();
        Self { ptr: ptr::dangling_mut::<T>().cast(), len: 0, class }
    }

    /// # Safety
    /// It must come from [`to_allocate`](Self::to_allocate) with the same `T`, and its receive be over.
    pub(crate) unsafe fn into_vec<T: Plain>(self) -> Vec<T> {
        let (count, this) = (self.len.checked_div(size_of::<T>()), ManuallyDrop::new(self));
        let count = count.unwrap_or(0);
        // SAFETY: `resize` allocated a whole number of `T`s, or nothing, with the alignment of `T`.
        // They began as zeros, and `validate` ran when the receive ended.
        unsafe { Vec::from_raw_parts(this.ptr.cast(), count, count) }
    }

    /// Stands for the same memory as `other`, which is as its constructor made it.
    #[inline]
    pub(super) fn point_to(&mut self, other: &Self) {
        assert!(other.len == 0 || !other.is_allocated());
        (self.ptr, self.len, self.class) = (other.ptr, other.len, other.class);
    }

    /// Whether any of its bytes lie at these addresses.
    #[inline]
    pub(crate) fn overlaps(&self, addresses: std::ops::Range<usize>) -> bool {
        self.ptr.addr() < addresses.end && addresses.start < self.ptr.addr() + self.len
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_allocated(&self) -> bool {
        self.class.allocated.is_some()
    }

    /// Makes it hold exactly `len` bytes. Returns false if they cannot be had.
    #[inline]
    pub(super) fn resize(&mut self, len: usize) -> bool {
        if len == self.len {
            return true;
        }
        if len > self.len && !self.ptr.is_null() {
            return self.allocate(len).is_some();
        }
        assert!(self.len == 0 || !self.is_allocated());
        self.len = len;
        true
    }

    fn allocate(&mut self, len: usize) -> Option<()> {
        let element =
            self.class.allocated.filter(|it| self.len == 0 && len.is_multiple_of(it.size()))?;
        let layout = Layout::from_size_align(len, element.align()).ok()?;
        // SAFETY: `len` is not zero, since it exceeds the old length.
        let ptr = ptr::NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        (self.ptr, self.len) = (ptr.as_ptr(), len);
        Some(())
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        assert!(!self.ptr.is_null());
        // SAFETY: the memory is allocated here, or its poster keeps it valid and writes nothing to it.
        unsafe { slice::from_raw_parts(self.ptr, self.len) }
    }

    /// The bytes of a receive. [`validate`](Self::validate) must follow before its caller sees them.
    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.class.is_writable);
        // SAFETY: a writable class is that of `to_fill` or `to_allocate`, whose memory nobody
        // else uses. `&mut self` makes this slice the only reference to it.
        unsafe { slice::from_raw_parts_mut(self.ptr, self.len) }
    }

    #[inline]
    pub(super) fn validate(&mut self) {
        if let Some(validate) = self.class.validate {
            // SAFETY: the function was made for the elements that lie here, as in `bytes_mut`.
            unsafe { validate(self.ptr, self.len) };
        }
    }

    /// The bytes of a send, for the writer, which must let go of them before the request ends.
    pub(super) fn payload(&self) -> SendBuf {
        let bytes = self.bytes();
        // SAFETY: the poster keeps them valid and unwritten until the request ends.
        unsafe { SendBuf::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl Drop for MessageBuf {
    #[inline]
    fn drop(&mut self) {
        if let Some(element) = self.class.allocated.filter(|_| self.len > 0) {
            // SAFETY: `allocate` checked this very layout.
            let layout = unsafe { Layout::from_size_align_unchecked(self.len, element.align()) };
            // SAFETY: `allocate` made the memory with that layout, and its length has not changed since.
            unsafe { alloc::dealloc(self.ptr, layout) };
        }
    }
}

/// # Safety
/// The `T`s that the first `len` bytes at `start` lie in must be the caller's to write.
unsafe fn validate<T: Plain>(start: *mut u8, len: usize) {
    let count = if size_of::<T>() == 0 { 0 } else { len.div_ceil(size_of::<T>()) };
    // SAFETY: the caller's promise.
    unsafe { Writable::<T>::validate(start.cast(), count) };
}
