//! Counts the library's threads, so that those of the program can be told from the system's total.
//!
//! The count must never be too high, or a thread of the program would be overlooked. So a thread is counted
//! only from its first step to its last, and a forked child, which has none of them, starts from zero.

use std::sync::atomic::{AtomicU64, Ordering};

/// The pid in the upper half, then 16 bits that change with every start and end, then the count.
static OWN: AtomicU64 = AtomicU64::new(0);

/// Counts the thread that has it.
pub(super) struct Counted(());

impl Counted {
    pub(super) fn new() -> Self {
        add(1);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        add(-1);
    }
}

fn add(threads: i16) {
    let pid = std::process::id();
    _ = OWN.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |word| {
        let (changes, count) = (((word >> 16) as u16).wrapping_add(1), count(word, pid));
        let count = count.saturating_add_signed(threads);
        Some(u64::from(pid) << 32 | u64::from(changes) << 16 | u64::from(count))
    });
}

fn count(word: u64, pid: u32) -> u16 {
    if (word >> 32) as u32 == pid { word as u16 } else { 0 }
}

/// Runs `look`, and gives a number of the library's threads that were alive throughout.
pub fn with_own_threads<T>(look: impl FnOnce() -> T) -> (T, usize) {
    let (before, seen) = (OWN.load(Ordering::SeqCst), look());
    let is_steady = OWN.load(Ordering::SeqCst) == before;
    (seen, if is_steady { count(before, std::process::id()).into() } else { 0 })
}
