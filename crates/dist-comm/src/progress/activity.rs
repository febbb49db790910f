//! Thread-local flags by which a future tells the thread that polls it more than ready or pending.
//!
//! A pending future may have made *progress*, so that its thread should poll again and not back off.
//! It may also have changed something that another thread sleeps on, which then *needs a wake-up*, or
//! have a deadline by which its thread must wake.

use std::cell::Cell;
use std::time::Instant;

const PROGRESS: u8 = 1;
const NEEDS_WAKEUP: u8 = 2;

thread_local! {
    static ACTIVITY: Cell<u8> = const { Cell::new(0) };
    static IS_ABOUT_TO_PARK: Cell<bool> = const { Cell::new(false) };
    static ALARM: Cell<Option<Instant>> = const { Cell::new(None) };
    static DEFERRED: Cell<Option<fn()>> = const { Cell::new(None) };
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

/// Whether a wake-up is needed, which the caller then owes. The mark of progress stays.
#[inline]
pub(super) fn take_wakeup() -> bool {
    Activity(ACTIVITY.replace(ACTIVITY.get() & PROGRESS)).needs_wakeup()
}

/// Sets the flags that were taken again.
#[inline]
pub(super) fn restore(taken: Activity) {
    ACTIVITY.set(ACTIVITY.get() | taken.0);
}

/// If this thread parks after this poll, it is to wake by `deadline`.
pub(crate) fn wake_by(deadline: Instant) {
    ALARM.set(Some(ALARM.get().map_or(deadline, |other| other.min(deadline))));
}

/// The earliest deadline since the thread declared that it was about to park.
pub(super) fn alarm() -> Option<Instant> {
    ALARM.get()
}

/// Has this thread call `work` before it next parks, in place of what it deferred earlier.
#[inline]
pub(crate) fn defer(work: fn()) {
    DEFERRED.set(Some(work));
}

/// Does the deferred work now. The caller must hold no lock.
#[cold]
pub(crate) fn run_deferred() {
    DEFERRED.take().inspect(|work| work());
}

/// Polls an operation that another thread may be waiting for, so any progress needs a wake-up.
pub(crate) fn on_behalf(poll: impl FnOnce()) {
    let before = ACTIVITY.replace(0);
    poll();
    ACTIVITY.set(if ACTIVITY.get() == 0 { before } else { PROGRESS | NEEDS_WAKEUP });
}

/// Does `work`, whose progress no operation waits for.
pub(crate) fn unnoticed(work: impl FnOnce()) {
    let before = ACTIVITY.get();
    work();
    ACTIVITY.set(before);
}

pub(super) fn set_about_to_park(is_about_to_park: bool) {
    IS_ABOUT_TO_PARK.set(is_about_to_park);
    ALARM.set(None);
}
