//! Buffers that the library allocates, so that ranks of one host can read each other's directly.

use std::alloc::{Layout, handle_alloc_error};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Communicator;
use crate::backend::{Collective, SegmentSlice};
use crate::reduce::Plain;
use crate::sys::Mapping;
use crate::types::{ErrorKind, Fingerprint, Kind, Result};

/// The smallest usual page, to which every mapping is aligned.
const MAX_ALIGNMENT: usize = 4096;

/// A slice from [`Communicator::allocate`]. It can be used wherever any slice can, and outlives its
/// communicator.
///
/// A forked child may see the parent's later writes, until it first borrows the buffer mutably. That
/// gives it a copy of its own.
pub struct SharedBuffer<T> {
    slice: SegmentSlice,
    len: usize,
    element: PhantomData<T>,
}

impl Communicator {
    /// Gives each rank `len` zeroed elements, in memory that the others can read if all share a host.
    /// Collective. The memory is freed when every rank has dropped its buffer.
    ///
    /// An [`all_reduce`](Self::all_reduce) with an [`Op`](crate::Op) on this communicator copies less when
    /// every rank passes a part of its buffer from one call. The result is the same either way. The
    /// peers map it read-only.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let mut gradients = world.allocate::<f32>(1 << 20)?;
    /// gradients.fill(1.0);
    /// world.all_reduce(&mut gradients, dist_comm::Op::Sum)?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::System`] if the memory is not to be had: on every rank if all share a host, and
    /// otherwise on those that lack it. The communicator stays usable.
    #[track_caller]
    pub fn allocate<T: Plain>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let (caller, element) = (self.caller(), self.settings.element::<T>());
        let fingerprint = Fingerprint::new(Kind::Allocate).element(element).count(len);
        let fits =
            |bytes: &usize| *bytes <= isize::MAX as usize / 2 && align_of::<T>() <= MAX_ALIGNMENT;
        let bytes = len.checked_mul(element.size).filter(fits);
        let mut shared = None;
        let work = bytes.map(|len| Collective::Allocate { len, slice: &mut shared });
        let refusal = || format!("no buffer can hold {len} elements of {} bytes", element.size);
        self.block_on(caller.run(fingerprint, work.ok_or_else(refusal)))?;
        let private = || match Mapping::private(bytes.unwrap_or(0).max(1)) {
            Ok(memory) => Ok(SegmentSlice { memory: Arc::new(memory), offset: 0 }),
            Err(cause) => Err(ErrorKind::system("allocate a buffer", cause)),
        };
        let call = caller.call(Kind::Allocate);
        let slice =
            shared.unwrap_or_else(private).map_err(|kind| self.comm().error(kind, Some(call)))?;
        Ok(SharedBuffer { slice, len: element.slice_len::<T>(len), element: PhantomData })
    }
}

impl<T> SharedBuffer<T> {
    fn start(&self) -> *mut T {
        self.slice.memory.at(self.slice.offset, self.len * size_of::<T>()).cast()
    }
}

/// Keeps a forked child's writes from reaching the memory that its parent's job shares.
#[cold]
fn copy_privately(slice: &mut SegmentSlice, bytes: usize) {
    let memory = Mapping::private(bytes.max(1))
        .unwrap_or_else(|_| handle_alloc_error(Layout::array::<u8>(bytes).expect("it is mapped")));
    // SAFETY: both ranges are mapped, and the new one is apart from every other.
    unsafe {
        memory.at(0, bytes).copy_from_nonoverlapping(slice.memory.at(slice.offset, bytes), bytes)
    };
    *slice = SegmentSlice { memory: Arc::new(memory), offset: 0 };
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the slice is mapped and aligned, and began as zeros, which are a valid `T`. Nothing
        // writes to it but through `deref_mut`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        if self.slice.memory.is_inherited() {
            copy_privately(&mut self.slice, self.len * size_of::<T>());
        }
        // SAFETY: as in `deref`. Peers read it only for a call to which it was lent; if that call
        // failed they may still be reading, which `backend::shm::buffers` explains.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
