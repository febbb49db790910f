//! Thread-local flags by which a future tells the thread that polls it more than ready or pending.
//!
//! A pending future may have made *progress*, so that its thread should poll again and not back off.
//! It may also have changed something that another thread sleeps on, which then *needs a wake-up*.

use std::cell::Cell;

const PROGRESS: u8 = 1;
const NEEDS_WAKEUP: u8 = 2;

thread_local! {
    static ACTIVITY: Cell<u8> = const { Cell::new(0) };
    static IS_ABOUT_TO_PARK: Cell<bool> = const { Cell::new(false) };
}

/// What happened during a poll.
#[derive(Clone, Copy)]
pub(crate) struct Activity(u8);

impl Activity {
    pub(crate) fn is_none(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn needs_wakeup(self) -> bool {
        self.0 & NEEDS_WAKEUP != 0
    }
}

/// The polled operation has advanced, so more is likely to follow soon.
#[inline]
pub(crate) fn mark_progress() {
    ACTIVITY.set(ACTIVITY.get() | PROGRESS);
}

/// Something has changed that another thread of this process may be asleep on.
#[inline]
pub(crate) fn mark_wakeup() {
    ACTIVITY.set(PROGRESS | NEEDS_WAKEUP);
}

/// Whether this thread will sleep if this poll achieves nothing. A future that stays pending must
/// then arrange to be woken.
#[inline]
pub(crate) fn is_about_to_park() -> bool {
    IS_ABOUT_TO_PARK.get()
}

/// Reads the flags and clears them.
#[inline]
pub(crate) fn take() -> Activity {
    Activity(ACTIVITY.replace(0))
}

/// Polls an operation that another thread may be waiting for, so any progress needs a wake-up.
pub(super) fn on_behalf(poll: impl FnOnce()) {
    let before = ACTIVITY.replace(0);
    poll();
    ACTIVITY.set(if ACTIVITY.get() == 0 { before } else { PROGRESS | NEEDS_WAKEUP });
}

pub(super) fn set_about_to_park(is_about_to_park: bool) {
    IS_ABOUT_TO_PARK.set(is_about_to_park);
}
