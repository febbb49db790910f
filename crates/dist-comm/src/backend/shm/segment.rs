//! A segment is a communicator's shared memory. This says where its flags and cells lie.
//!
//! The sleepers' bit maps come first, then the slots, and then the staging buffers.

use std::sync::atomic::{AtomicU64, Ordering};

use super::lockstep::{Flag, Flags};
use crate::reduce::MAX_USER_ELEMENT;
use crate::sys::Mapping;
use crate::types::Fingerprint;

/// What different ranks write is kept two cache lines apart, since the prefetcher fetches lines in pairs.
const APART: usize = 128;
/// A slot begins with its round and its call's fingerprint. This much payload fits in the same line.
pub(super) const INLINE: usize = 32;
const FINGERPRINT: usize = 8;
const HEADER: usize = FINGERPRINT + size_of::<Fingerprint>();
const LINE: usize = HEADER + INLINE;

/// The sizes of the cells. What a rank touches in a round should stay in cache, and what it ever
/// touches must stay a few megabytes however many ranks there are.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub slot: usize,
    pub staging: usize,
    sleepers: usize,
    slots: usize,
    staging_buffers: usize,
    pub total: usize,
}

impl Layout {
    pub(super) fn new(size: usize) -> Self {
        let cell = |budget: usize, cells: usize| {
            (budget / cells.next_power_of_two()).clamp(MAX_USER_ELEMENT, 128 << 10)
        };
        let (slot, staging) = (cell(4 << 20, size), cell(2 << 20, size));
        let sleepers = size.div_ceil(8).next_multiple_of(APART);
        let slots = size * sleepers + APART;
        let staging_buffers = slots + 2 * size * (APART + slot);
        Self {
            slot,
            staging,
            sleepers,
            slots,
            staging_buffers,
            total: staging_buffers + size * (size - 1) * staging,
        }
    }
}

pub(super) struct Segment {
    pub memory: Mapping,
    pub layout: Layout,
}

impl Segment {
    #[inline]
    fn slot_start(&self, slot: usize) -> usize {
        self.layout.slots + slot * (APART + self.layout.slot)
    }

    #[inline]
    pub(super) fn fingerprint(&self, slot: usize) -> *mut Fingerprint {
        self.memory.at(self.slot_start(slot) + FINGERPRINT, size_of::<Fingerprint>()).cast()
    }

    /// Where a payload of `len` bytes lies on a slot.
    #[inline]
    pub(super) fn slot(&self, slot: usize, len: usize) -> *mut u8 {
        assert!(len <= self.layout.slot);
        self.memory.at(self.slot_start(slot) + if len <= INLINE { HEADER } else { LINE }, len)
    }

    #[inline]
    pub(super) fn staging(&self, staging: usize, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.layout.staging);
        self.memory.at(self.layout.staging_buffers + staging * self.layout.staging + offset, len)
    }

    /// Zero, or one more than the rank that gave up a call while its peers were reading its buffer in place.
    pub(super) fn abandoned(&self) -> &AtomicU64 {
        // SAFETY: the line before the slots holds nothing else.
        unsafe { self.memory.word(self.layout.slots - APART) }
    }

    #[inline(always)]
    pub(super) fn flag(&self, flag: Flag) -> &AtomicU64 {
        let offset = match flag {
            Flag::Round { slot } => self.slot_start(slot),
            Flag::Sleepers { rank, word } => rank * self.layout.sleepers + 8 * word,
        };
        // SAFETY: no fingerprint, payload or staging buffer overlaps these words.
        unsafe { self.memory.word(offset) }
    }
}

impl Flags for Segment {
    #[inline(always)]
    fn load(&self, flag: Flag, order: Ordering) -> u64 {
        self.flag(flag).load(order)
    }

    #[inline(always)]
    fn store(&self, flag: Flag, value: u64, order: Ordering) {
        self.flag(flag).store(value, order);
    }

    fn set_bits(&self, flag: Flag, bits: u64, order: Ordering) {
        self.flag(flag).fetch_or(bits, order);
    }

    fn take(&self, flag: Flag, order: Ordering) -> u64 {
        self.flag(flag).swap(0, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        std::sync::atomic::fence(order);
    }
}
