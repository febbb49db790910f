//! The protocol of the shared-memory transport: two one-way ring buffers, in any memory.
//!
//! A ring is a queue of records. Each record has a cache line of its own, holding its number, its
//! length and, if they fit, its bytes, so a small message costs one cache miss. Longer records put
//! their bytes in a circular data area. Invariant: a record's line and bytes belong to the writer
//! until it stores the record's number, and then to the reader until it publishes having read it.

use std::sync::atomic::Ordering;

use crate::sys::copy_shared;
use crate::transport::LinkError;

pub(super) const LINE: usize = 64;
const INLINE: usize = LINE - 8;
const RECORDS: u32 = 256;
/// A longer write is cut into several records, so that the reader can copy one while the next is filled.
pub(super) const MAX_RECORD: usize = 16 << 10;
/// So much of a record's data is fetched ahead of time. The processor finds a longer run by itself.
const PREPARED: usize = 17 * LINE;
/// After a record of up to this length, a waiting reader watches the data of the next too.
const EXPECTED: usize = 4 * LINE;

// Offsets in a ring. The prefetcher fetches cache lines in pairs, so words that different sides write
// are two lines apart.
const READ_SO_FAR: usize = 0;
const READER_SLEEPS: usize = 2 * LINE;
const WRITER_SLEEPS: usize = 4 * LINE;
/// Four words that the rings leave to `loans`.
pub(super) const LOAN: usize = 6 * LINE;
const LINES: usize = 8 * LINE;
pub(super) const DATA: usize = LINES + RECORDS as usize * LINE;

/// A place in a ring. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Cursor {
    record: u32,
    data: u32,
}

/// What the two ends share, by offset. The model checker supplies its own.
pub(super) trait Shared {
    /// How many of a ring's lines are used.
    const RECORDS: u32 = RECORDS;

    fn load(&self, word: usize, order: Ordering) -> u64;
    fn store(&self, word: usize, value: u64, order: Ordering);
    fn take(&self, word: usize, order: Ordering) -> u64;
    fn fence(&self, order: Ordering);
    fn wake_peer(&self);

    /// Writes `head` and then `body`.
    ///
    /// # Safety
    /// The peer must not use those bytes meanwhile.
    unsafe fn put(&self, offset: usize, head: &[u8], body: &[u8]);

    /// # Safety
    /// The peer must not write those bytes while they are borrowed.
    unsafe fn get(&self, offset: usize, len: usize) -> &[u8];

    /// A hint that these bytes will soon be written.
    fn prepare(&self, _offset: usize, _len: usize) {}

    /// A hint that these bytes will soon be read.
    fn prefetch(&self, _offset: usize, _len: usize) {}
}

/// One end. It accesses control words and the first word of each line only atomically, and other
/// bytes never so.
pub(super) struct Rings<M> {
    pub memory: M,
    /// The size of each data area, a power of two.
    capacity: usize,
    pub outgoing: usize,
    pub incoming: usize,
    written: Cursor,
    /// How far the peer had read when last asked.
    freed: Cursor,
    read: Cursor,
    /// The length of the record at `read`, once it has been seen, and how much of it has been taken.
    record_len: usize,
    taken: usize,
}

impl<M: Shared> Rings<M> {
    /// `memory` has `2 * (DATA + capacity)` bytes. The two ends pass opposite values of `is_first`.
    pub(super) fn new(memory: M, capacity: usize, is_first: bool) -> Self {
        let ring = DATA + capacity;
        let (outgoing, incoming) = if is_first { (0, ring) } else { (ring, 0) };
        let start = Cursor::default();
        Self {
            memory,
            capacity,
            outgoing,
            incoming,
            written: start,
            freed: start,
            read: start,
            record_len: 0,
            taken: 0,
        }
    }

    pub(super) fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> usize {
        let total = head.len() + body.len();
        while let len @ 1.. = self.room_for(head.len() + body.len()) {
            let from_head = head.split_off(..head.len().min(len)).unwrap_or_default();
            let from_body = body.split_off(..len - from_head.len()).unwrap_or_default();
            // SAFETY: `room_for` gave that length.
            unsafe { self.write_record(from_head, from_body) };
        }
        let written = total - head.len() - body.len();
        if written > 0 {
            self.wake(self.outgoing + READER_SLEEPS);
        }
        written
    }

    /// Writes the bytes as one record, if there is room for that.
    #[inline]
    pub(super) fn write_whole(&mut self, head: &[u64], body: &[u8]) -> bool {
        let head: &[u8] = bytemuck::cast_slice(head);
        let len = head.len() + body.len();
        if len == 0 || self.room_for(len) != len {
            return false;
        }
        // SAFETY: `room_for` gave that length.
        unsafe { self.write_record(head, body) };
        // The fence in `wake` waits until this core owns the lines that it has written. Asking early for
        // those of a later record spares that record the wait. The next one's first line is left alone,
        // since the reader is watching it.
        let later = Cursor { record: self.written.record.wrapping_add(4), ..self.written };
        self.memory.prepare(Self::line(self.outgoing, later), LINE);
        if (INLINE + 1..=PREPARED).contains(&len) && len <= self.until_wrap(self.written) {
            self.memory.prepare(self.place(self.outgoing, self.written, len), len);
        }
        self.wake(self.outgoing + READER_SLEEPS);
        true
    }

    /// # Safety
    /// `room_for` must just have found room for exactly these bytes.
    #[inline(always)]
    unsafe fn write_record(&mut self, head: &[u8], body: &[u8]) {
        let len = head.len() + body.len();
        // SAFETY: `room_for` saw (with Acquire) that the reader is done with the place, so by the
        // invariant it is ours until the store below.
        unsafe { self.memory.put(self.place(self.outgoing, self.written, len), head, body) };
        let line = Self::line(self.outgoing, self.written);
        self.written = self.written.after(len);
        self.memory.store(
            line,
            u64::from(self.written.record) << 32 | len as u64,
            Ordering::Release,
        );
    }

    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let bytes = self.peek()?;
        let len = bytes.len().min(into.len());
        if len > 0 {
            copy_shared(&mut into[..len], &bytes[..len]);
            self.consume(len);
        }
        Ok(len)
    }

    /// What is left of the next record, or nothing if none has come.
    #[inline(always)]
    pub(super) fn peek(&mut self) -> Result<&[u8], LinkError> {
        if self.taken == 0 {
            let word = self.memory.load(Self::line(self.incoming, self.read), Ordering::Acquire);
            if (word >> 32) as u32 != self.read.record.wrapping_add(1) {
                // The next record is often like the last. If so, its bytes then arrive with its number.
                if self.record_len <= EXPECTED {
                    self.prefetch_data();
                }
                return Ok(&[]);
            }
            self.record_len = word as u32 as usize;
            if self.record_len == 0 || self.record_len > INLINE.max(self.until_wrap(self.read)) {
                return Err(LinkError::Protocol("a record of impossible length"));
            }
            self.prefetch_data();
        }
        let place = self.place(self.incoming, self.read, self.record_len);
        // SAFETY: an Acquire load saw the record's number, so by the invariant its bytes are complete.
        // They stay unchanged until `consume`, which ends this borrow.
        Ok(unsafe { self.memory.get(place + self.taken, self.record_len - self.taken) })
    }

    /// Starts to fetch all the first lines of a record's data at once, and not as each is needed.
    #[inline(always)]
    fn prefetch_data(&self) {
        if self.record_len > INLINE {
            let len = self.record_len.min(PREPARED).min(self.until_wrap(self.read));
            self.memory.prefetch(self.place(self.incoming, self.read, self.record_len), len);
        }
    }

    /// Takes the first `len` of the bytes that `peek` has just shown.
    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        self.taken += len;
        if self.taken < self.record_len {
            return;
        }
        (self.read, self.taken) = (self.read.after(self.record_len), 0);
        // A writer that is out of lines has a whole ring of records to be read, so it can be told of
        // several at once. That keeps the two cores from passing this word to and fro for each.
        if self.record_len > INLINE || self.read.record.is_multiple_of(M::RECORDS.div_ceil(8)) {
            let so_far = u64::from(self.read.record) << 32 | u64::from(self.read.data);
            self.memory.store(self.incoming + READ_SO_FAR, so_far, Ordering::Release);
            self.wake(self.incoming + WRITER_SLEEPS);
        }
    }

    pub(super) fn has_buffered(&self) -> bool {
        self.taken > 0
    }

    /// Asks the peer to ring the doorbell when it writes, and, if `wants_room`, when it reads. The peer
    /// may have done so just before, so the caller must look again before it parks.
    pub(super) fn arm_wakeup(&self, wants_room: bool) {
        self.memory.store(self.incoming + READER_SLEEPS, 1, Ordering::Relaxed);
        if wants_room {
            self.memory.store(self.outgoing + WRITER_SLEEPS, 1, Ordering::Relaxed);
        }
        self.memory.fence(Ordering::SeqCst);
    }

    /// Follows a change that a sleeping peer must see, as the reader of the outgoing ring.
    pub(super) fn wake_reader(&self) {
        self.wake(self.outgoing + READER_SLEEPS);
    }

    /// The same, as the writer of the incoming one.
    pub(super) fn wake_writer(&self) {
        self.wake(self.incoming + WRITER_SLEEPS);
    }

    #[inline]
    fn wake(&self, sleeps: usize) {
        // Pairs with the fence in `arm_wakeup`: either this sees the peer's request, or the peer's last
        // look before it parks sees our store.
        self.memory.fence(Ordering::SeqCst);
        if self.memory.load(sleeps, Ordering::Relaxed) != 0
            && self.memory.take(sleeps, Ordering::Relaxed) != 0
        {
            self.memory.wake_peer();
        }
    }

    /// The length of the next record, given that `wanted` bytes wait; 0 if there is no room for it.
    #[inline]
    fn room_for(&mut self, wanted: usize) -> usize {
        let len = if wanted <= INLINE {
            wanted
        } else {
            wanted.min(MAX_RECORD).min(self.until_wrap(self.written))
        };
        let (end, capacity) = (self.written.after(len), self.capacity);
        let fits = |freed: Cursor| {
            end.record.wrapping_sub(freed.record) <= M::RECORDS
                && end.data.wrapping_sub(freed.data) as usize <= capacity
        };
        if len > 0 && !fits(self.freed) {
            let so_far = self.memory.load(self.outgoing + READ_SO_FAR, Ordering::Acquire);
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
            Self::line(ring, cursor) + 8
        } else {
            ring + DATA + self.capacity - self.until_wrap(cursor)
        }
    }

    fn line(ring: usize, cursor: Cursor) -> usize {
        ring + LINES + (cursor.record % M::RECORDS) as usize * LINE
    }
}

impl Cursor {
    fn after(self, len: usize) -> Self {
        let data = if len <= INLINE { 0 } else { len.next_multiple_of(LINE) as u32 };
        Self { record: self.record.wrapping_add(1), data: self.data.wrapping_add(data) }
    }
}
