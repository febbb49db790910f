//! A stream of bytes each way, in memory that a pair of processes share.

#[cfg(test)]
mod model;
mod rings;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{io, slice};

use socket2::SockAddr;

use crate::progress::Doorbell;
use crate::sys::{Mapping, copy_shared};
use rings::{DATA, MAX_RECORD, Rings, Shared};

pub(crate) type Pipe = Rings<Mapped>;

pub(crate) struct Mapped {
    memory: Mapping,
    doorbell: Arc<Doorbell>,
    peer_bell: SockAddr,
}

impl Pipe {
    /// Makes the memory for a pipe between two of a host's `processes`, smaller when they are many.
    pub(crate) fn allocate(processes: usize) -> io::Result<OwnedFd> {
        let capacity = ((4 << 20) / processes.next_power_of_two()).clamp(MAX_RECORD, 256 << 10);
        Ok(Mapping::create(2 * (DATA + capacity))?.1)
    }

    /// Opens one end. The two sides pass opposite values of `is_first`.
    pub(crate) fn open(
        fd: &OwnedFd,
        is_first: bool,
        doorbell: Arc<Doorbell>,
        peer_bell: SockAddr,
    ) -> io::Result<Self> {
        // Some systems round the size up to whole pages.
        let room = (rustix::fs::fstat(fd)?.st_size as usize / 2).saturating_sub(DATA);
        if !(MAX_RECORD..=1 << 30).contains(&room) {
            return Err(io::Error::other("the shared region has an impossible size"));
        }
        let capacity = 1 << room.ilog2();
        let memory = Mapping::attach(fd, 2 * (DATA + capacity))?;
        Ok(Self::new(Mapped { memory, doorbell, peer_bell }, capacity, is_first))
    }
}

impl Mapped {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: only `Rings` passes offsets, and it never uses a word's bytes in another way.
        unsafe { self.memory.word(offset) }
    }
}

impl Shared for Mapped {
    #[inline]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn take(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).swap(0, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn wake_peer(&self) {
        self.doorbell.ring(&self.peer_bell);
    }

    #[inline]
    unsafe fn put(&self, offset: usize, head: &[u8], body: &[u8]) {
        let len = head.len() + body.len();
        // SAFETY: `at` checks the range, and the caller has it to itself.
        let record = unsafe { slice::from_raw_parts_mut(self.memory.at(offset, len), len) };
        let (for_head, for_body) = record.split_at_mut(head.len());
        for_head.copy_from_slice(head);
        copy_shared(for_body, body);
    }

    #[inline]
    unsafe fn get(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checks the range, and the caller knows that nobody writes it.
        let bytes =
            unsafe { slice::from_raw_parts(self.memory.at(offset, into.len()), into.len()) };
        copy_shared(into, bytes);
    }
}
