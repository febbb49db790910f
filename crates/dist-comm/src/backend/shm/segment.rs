//! Where a communicator's flags, boards and trays lie in its shared memory.

use std::sync::atomic::{AtomicU64, Ordering};

use super::lockstep::{Flag, Flags};
use crate::reduce::MAX_USER_ELEMENT;
use crate::sys::Mapping;
use crate::types::Fingerprint;

/// Two lines, since the prefetcher fetches them in pairs.
const APART: usize = 128;
/// A board begins with its round and its call's fingerprint. This much payload fits in the same line.
pub(super) const INLINE: usize = 32;
const FINGERPRINT: usize = 8;
const HEADER: usize = FINGERPRINT + size_of::<Fingerprint>();
const LINE: usize = HEADER + INLINE;

/// The sizes of the cells. What a rank touches in a round should stay in cache, and what it ever
/// touches must stay a few megabytes however many ranks there are.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub board: usize,
    pub tray: usize,
    sleepers: usize,
    boards: usize,
    trays: usize,
    pub total: usize,
}

impl Layout {
    pub(super) fn new(size: usize) -> Self {
        let cell = |budget: usize, cells: usize| {
            (budget / cells.next_power_of_two()).clamp(MAX_USER_ELEMENT, 128 << 10)
        };
        let (board, tray) = (cell(4 << 20, size), cell(2 << 20, size));
        let sleepers = size.div_ceil(8).next_multiple_of(APART);
        let boards = size * sleepers + APART;
        let trays = boards + 2 * size * (APART + board);
        Self { board, tray, sleepers, boards, trays, total: trays + size * (size - 1) * tray }
    }
}

pub(super) struct Segment {
    pub memory: Mapping,
    pub layout: Layout,
}

impl Segment {
    #[inline]
    fn board_start(&self, board: usize) -> usize {
        self.layout.boards + board * (APART + self.layout.board)
    }

    #[inline]
    pub(super) fn fingerprint(&self, board: usize) -> *mut Fingerprint {
        self.memory.at(self.board_start(board) + FINGERPRINT, size_of::<Fingerprint>()).cast()
    }

    /// Where a payload of `len` bytes lies on a board.
    #[inline]
    pub(super) fn board(&self, board: usize, len: usize) -> *mut u8 {
        assert!(len <= self.layout.board);
        self.memory.at(self.board_start(board) + if len <= INLINE { HEADER } else { LINE }, len)
    }

    #[inline]
    pub(super) fn tray(&self, tray: usize, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.layout.tray);
        self.memory.at(self.layout.trays + tray * self.layout.tray + offset, len)
    }

    /// Zero, or one more than a rank that left a call in which peers were reading its buffer.
    pub(super) fn abandoned(&self) -> &AtomicU64 {
        // SAFETY: the line before the boards holds nothing else.
        unsafe { self.memory.word(self.layout.boards - APART) }
    }

    #[inline]
    fn flag(&self, flag: Flag) -> &AtomicU64 {
        let offset = match flag {
            Flag::Round { board } => self.board_start(board),
            Flag::Sleepers { rank, word } => rank * self.layout.sleepers + 8 * word,
        };
        // SAFETY: no fingerprint, board or tray above overlaps these words.
        unsafe { self.memory.word(offset) }
    }
}

impl Flags for Segment {
    #[inline]
    fn load(&self, flag: Flag, order: Ordering) -> u64 {
        self.flag(flag).load(order)
    }

    #[inline]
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
