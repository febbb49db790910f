//! Memory that an operation lends to the links, so that any thread can move bytes straight to or
//! from the caller's buffer.
//!
//! A loan has no lifetime. Whoever makes one promises to keep the memory until the links report the
//! transfer over, or until [`Links::close`](super::Links::close) has taken every loan back.

use std::slice;
use std::sync::Mutex;

use super::{Closing, Links};
use crate::types::ContextId;
use crate::util::lock;

/// Takes back every loan of a communicator when dropped, so an operation that is dropped halfway
/// leaves no pointer behind. The communicator is of no use afterwards.
pub(crate) struct PostedBuffersGuard<'a>(pub &'a Mutex<Links>, pub ContextId);

impl PostedBuffersGuard<'_> {
    /// The links have reported this operation's transfers over.
    pub(crate) fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for PostedBuffersGuard<'_> {
    fn drop(&mut self) {
        lock(self.0).close(self.1, Closing::AfterFailure);
    }
}

/// Bytes lent for sending.
pub(crate) struct SendBuf {
    ptr: *const u8,
    len: usize,
}

/// Bytes lent for receiving into.
pub(crate) struct RecvBuf {
    ptr: *mut u8,
    len: usize,
}

// SAFETY: these stand for `&[u8]` and `&mut [u8]`, which are `Send`.
unsafe impl Send for SendBuf {}
// SAFETY: as above.
unsafe impl Send for RecvBuf {}

impl SendBuf {
    pub(super) const EMPTY: Self = Self { ptr: std::ptr::dangling(), len: 0 };

    /// # Safety
    /// The bytes must stay valid, and unwritten, for as long as the module's header says.
    pub(crate) unsafe fn new(ptr: *const u8, len: usize) -> Self {
        Self { ptr, len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the lender's promise.
        unsafe { slice::from_raw_parts(self.ptr, self.len) }
    }

    /// Splits off up to `len` bytes from the front.
    pub(super) fn take(&mut self, len: usize) -> Self {
        let front = Self { ptr: self.ptr, len: len.min(self.len) };
        *self = Self { ptr: self.ptr.wrapping_add(front.len), len: self.len - front.len };
        front
    }
}

impl RecvBuf {
    /// # Safety
    /// The bytes must stay valid, and unused by anyone else, for as long as the module's header says.
    pub(crate) unsafe fn new(ptr: *mut u8, len: usize) -> Self {
        Self { ptr, len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Lets `read` fill up to `most` bytes at the front, and gives back those that it filled.
    pub(super) fn fill<E>(
        &mut self,
        most: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let room = most.min(self.len);
        // SAFETY: the lender's promise, and `&mut self` makes this the only view.
        let filled = read(unsafe { slice::from_raw_parts_mut(self.ptr, room) })?.min(room);
        *self = Self { ptr: self.ptr.wrapping_add(filled), len: self.len - filled };
        Ok(filled)
    }

    /// Copies in as much of `bytes` as fits, and returns how much that was.
    pub(super) fn copy_from(&mut self, bytes: &[u8]) -> usize {
        let Ok(copied) = self.fill(bytes.len(), |room| {
            room.copy_from_slice(&bytes[..room.len()]);
            Ok::<_, std::convert::Infallible>(room.len())
        });
        copied
    }
}
