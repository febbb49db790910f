//! Two one-way rings in memory that a pair of processes share.
//!
//! A ring is a queue of records. Each record has a cache line of its own, holding its number, its
//! length and, if they fit, its bytes, so a small message costs one cache miss. Longer records put
//! their bytes in a circular data area. Invariant: a record's line and bytes belong to the writer
//! until it stores the record's number, and then to the reader until it publishes having read it.

use std::io;
use std::os::fd::OwnedFd;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use socket2::SockAddr;

use crate::link::Broken;
use crate::progress::Doorbell;
use crate::sys::{Mapping, copy_shared};

const LINE: usize = 64;
const INLINE: usize = LINE - 8;
const RECORDS: u32 = 256;
/// The reader starts on one record while the writer fills the next.
const MAX_RECORD: usize = 16 << 10;

// Offsets in a ring. Words that different sides write are two lines apart, for the prefetcher.
const READ_SO_FAR: usize = 0;
const READER_SLEEPS: usize = 2 * LINE;
const WRITER_SLEEPS: usize = 4 * LINE;
const LINES: usize = 8 * LINE;
const DATA: usize = LINES + RECORDS as usize * LINE;

/// A place in a ring. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Cursor {
    record: u32,
    data: u32,
}

pub(crate) struct Pipe {
    memory: Mapping,
    /// The size of each data area, a power of two.
    capacity: usize,
    outgoing: usize,
    incoming: usize,
    written: Cursor,
    /// How far the peer had read when last asked.
    freed: Cursor,
    read: Cursor,
    /// Bytes already taken from the record at `read`.
    taken: usize,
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
        let ring = DATA + capacity;
        let (outgoing, incoming) = if is_first { (0, ring) } else { (ring, 0) };
        let start = Cursor::default();
        let memory = Mapping::attach(fd, 2 * ring)?;
        Ok(Self {
            memory,
            capacity,
            outgoing,
            incoming,
            written: start,
            freed: start,
            read: start,
            taken: 0,
            doorbell,
            peer_bell,
        })
    }

    pub(super) fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> usize {
        let total = head.len() + body.len();
        while let len @ 1.. = self.room_for(head.len() + body.len()) {
            let place = self.memory.at(self.place(self.outgoing, self.written, len), len);
            // SAFETY: `at` checked the range, and `room_for` saw (with Acquire) that the reader is
            // done with it, so by the invariant it is ours until the store below.
            let record = unsafe { slice::from_raw_parts_mut(place, len) };
            let (for_head, for_body) = record.split_at_mut(head.len().min(len));
            for_head.copy_from_slice(head.split_off(..for_head.len()).unwrap_or_default());
            copy_shared(for_body, body.split_off(..for_body.len()).unwrap_or_default());

            let line = line(self.outgoing, self.written);
            self.written = self.written.after(len);
            self.word(line)
                .store(u64::from(self.written.record) << 32 | len as u64, Ordering::Release);
        }
        let written = total - head.len() - body.len();
        if written > 0 {
            self.wake(self.outgoing + READER_SLEEPS);
        }
        written
    }

    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize, Broken> {
        let word = self.word(line(self.incoming, self.read)).load(Ordering::Acquire);
        if (word >> 32) as u32 != self.read.record.wrapping_add(1) {
            return Ok(0);
        }
        let len = word as u32 as usize;
        if len <= self.taken || len > INLINE.max(self.until_wrap(self.read)) {
            return Err(Broken::Protocol("a record of impossible length"));
        }
        let place = self.memory.at(self.place(self.incoming, self.read, len), len);
        // SAFETY: `at` checked the range. The Acquire load saw the record's number, so by the
        // invariant its bytes are complete, and stay unchanged until the store below.
        let record = unsafe { slice::from_raw_parts(place, len) };
        let count = into.len().min(len - self.taken);
        copy_shared(&mut into[..count], &record[self.taken..][..count]);
        self.taken += count;
        if self.taken == len {
            (self.read, self.taken) = (self.read.after(len), 0);
            let so_far = u64::from(self.read.record) << 32 | u64::from(self.read.data);
            self.word(self.incoming + READ_SO_FAR).store(so_far, Ordering::Release);
            self.wake(self.incoming + WRITER_SLEEPS);
        }
        Ok(count)
    }

    pub(super) fn has_leftovers(&self) -> bool {
        self.taken > 0
    }

    /// Asks the peer to ring when it writes, and, if `wants_room`, when it reads. Look again afterwards.
    pub(crate) fn ask_to_be_woken(&self, wants_room: bool) {
        self.word(self.incoming + READER_SLEEPS).store(1, Ordering::Relaxed);
        if wants_room {
            self.word(self.outgoing + WRITER_SLEEPS).store(1, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }

    fn wake(&self, sleeps: usize) {
        // Pairs with the fence above: we see the request, or the sleeper's last look sees our store.
        fence(Ordering::SeqCst);
        if self.word(sleeps).load(Ordering::Relaxed) != 0
            && self.word(sleeps).swap(0, Ordering::Relaxed) != 0
        {
            self.doorbell.ring(&self.peer_bell);
        }
    }

    /// The length of the next record, given that `wanted` bytes wait; 0 if there is no room for it.
    fn room_for(&mut self, wanted: usize) -> usize {
        let len = if wanted <= INLINE {
            wanted
        } else {
            wanted.min(MAX_RECORD).min(self.until_wrap(self.written))
        };
        let (end, capacity) = (self.written.after(len), self.capacity);
        let fits = |freed: Cursor| {
            end.record.wrapping_sub(freed.record) <= RECORDS
                && end.data.wrapping_sub(freed.data) as usize <= capacity
        };
        if len > 0 && !fits(self.freed) {
            let so_far = self.word(self.outgoing + READ_SO_FAR).load(Ordering::Acquire);
            self.freed = Cursor { record: (so_far >> 32) as u32, data: so_far as u32 };
        }
        if fits(self.freed) { len } else { 0 }
    }

    fn until_wrap(&self, cursor: Cursor) -> usize {
        self.capacity - (cursor.data as usize & (self.capacity - 1))
    }

    /// Where a record of `len` bytes at `cursor` keeps them.
    fn place(&self, ring: usize, cursor: Cursor, len: usize) -> usize {
        if len <= INLINE {
            line(ring, cursor) + 8
        } else {
            ring + DATA + self.capacity - self.until_wrap(cursor)
        }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass a ring's control words or the start of a record's line, and `place`
        // never yields those.
        unsafe { self.memory.word(offset) }
    }
}

fn line(ring: usize, cursor: Cursor) -> usize {
    ring + LINES + (cursor.record % RECORDS) as usize * LINE
}

impl Cursor {
    fn after(self, len: usize) -> Self {
        let data = if len <= INLINE { 0 } else { len.next_multiple_of(LINE) as u32 };
        Self { record: self.record.wrapping_add(1), data: self.data.wrapping_add(data) }
    }
}
