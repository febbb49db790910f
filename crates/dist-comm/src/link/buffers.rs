//! Posted buffers: an operation's memory, which the links point to so that any thread can move
//! bytes straight between it and a transport.
//!
//! A posted buffer has no lifetime, because the links outlive every borrow. Instead, whoever posts
//! one must keep the memory valid until the links report that the transfer is complete, or until
//! [`Links::close`](super::Links::close) has released all the buffers of its communicator.

use std::slice;

use super::{Closing, Links};
use crate::types::ContextId;
use crate::util::SpinLock;

/// Drop guard. If an operation is dropped halfway, this closes its communicator's channels, so that
/// the links keep no pointer to its buffers. The communicator cannot be used afterwards.
pub(crate) struct PostedBuffersGuard<'a>(pub &'a SpinLock<Links>, pub ContextId);

impl PostedBuffersGuard<'_> {
    /// To be called once the links have reported that all the operation's transfers are complete.
    pub(crate) fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for PostedBuffersGuard<'_> {
    fn drop(&mut self) {
        self.0.lock().close(self.1, Closing::AfterFailure);
    }
}

/// The part of a posted send buffer that has yet to be sent.
pub(crate) struct SendBuf {
    ptr: *const u8,
    len: usize,
}

/// The part of a posted receive buffer that has yet to be filled.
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
    /// The bytes must stay valid, and unwritten, while they are posted: see the module's header.
    pub(crate) unsafe fn new(ptr: *const u8, len: usize) -> Self {
        Self { ptr, len }
    }

    pub(super) fn of_static(bytes: &'static [u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len() }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is part of the one given to `new`, whose caller keeps it valid and
        // unwritten while it is posted.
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
    /// The bytes must stay valid, and unused by anyone else, while they are posted.
    pub(crate) unsafe fn new(ptr: *mut u8, len: usize) -> Self {
        Self { ptr, len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Lets `read` fill up to `most` bytes at the front, and advances past those that it filled.
    pub(super) fn fill<E>(
        &mut self,
        most: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let room = most.min(self.len);
        // SAFETY: the range is part of the one given to `new`, whose caller keeps it valid and
        // unused while it is posted. `&mut self` makes this slice the only reference to it.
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
