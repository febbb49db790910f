//! A region of memory that several processes map, or a process and a device.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use dist_rdzv::guest::Origin;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// Gives only raw pointers and atomics, because the protocol of its user decides who may touch what.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: shared access yields only raw pointers and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes `len` zeroed bytes, and the descriptor by which peers attach to them.
    pub(crate) fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        let fd = super::os::shared_memory(len)?;
        Ok((Self::attach(&fd, len)?, fd))
    }

    /// Makes `len` zeroed bytes, in pages of their own, for this process alone.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, so no existing memory is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        Self::own(base, len)
    }

    /// Maps the first `len` bytes of a region that a peer made.
    pub(crate) fn attach(fd: &OwnedFd, len: usize) -> io::Result<Self> {
        if (rustix::fs::fstat(fd)?.st_size as u64) < len as u64 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the shared region is smaller than agreed",
            ));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, so no existing memory is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0)? };
        Self::own(base, len)
    }

    fn own(base: *mut c_void, len: usize) -> io::Result<Self> {
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { base, len, origin: Origin::here() })
    }

    /// Leaves it out of forked children, which then neither keep the memory alive nor can write to it.
    /// It is for the library's own memory, which no call in a child reaches.
    pub(crate) fn withhold_from_forks(self) -> Self {
        // SAFETY: this is the range that was mapped, and a child does not unmap what it inherits.
        unsafe { super::os::withhold_from_forks(self.base.as_ptr().cast(), self.len) };
        self
    }

    /// Whether this process is a fork of the one that mapped it.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Takes away this process's right to write outside `writable`, whose ends are on page boundaries.
    pub(crate) fn protect_outside(self, writable: Range<usize>) -> io::Result<Self> {
        for (offset, len) in [(0, writable.start), (writable.end, self.len - writable.end)] {
            if len > 0 {
                // SAFETY: the range is mapped, and owning `self` means that nothing borrows it.
                unsafe { mm::mprotect(self.at(offset, len).cast(), len, MprotectFlags::READ)? };
            }
        }
        Ok(self)
    }

    /// The address of `len` bytes at `offset`. Panics if they are not all mapped.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.as_ptr().wrapping_add(offset)
    }

    /// The offset of `address`, if it lies in here.
    pub(crate) fn offset_of(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.base.addr().get()).filter(|&offset| offset < self.len)
    }

    /// The word at `offset`.
    ///
    /// # Safety
    /// No process may access these eight bytes other than atomically.
    #[inline(always)]
    pub(crate) unsafe fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: `at` checked the range, the base is page-aligned, and the borrow keeps it mapped.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // If it was withheld from a child, that child may have other memory at this address.
        if !self.is_inherited() {
            // SAFETY: this is the range that was mapped, and no borrow of it outlives `self`.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}
