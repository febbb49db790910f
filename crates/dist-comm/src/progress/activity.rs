//! What a future and the thread that polls it tell each other, beyond ready or pending.

use std::cell::Cell;

const PROGRESS: u8 = 1;
const NEWS: u8 = 2;

thread_local! {
    static ACTIVITY: Cell<u8> = const { Cell::new(0) };
    static IS_DROWSY: Cell<bool> = const { Cell::new(false) };
}

/// What happened during a poll.
#[derive(Clone, Copy)]
pub(crate) struct Activity(u8);

impl Activity {
    pub(crate) fn is_none(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn is_news(self) -> bool {
        self.0 & NEWS != 0
    }
}

/// This operation has advanced, so more is likely to follow soon.
#[inline]
pub(crate) fn progress() {
    ACTIVITY.set(ACTIVITY.get() | PROGRESS);
}

/// Something changed that another thread of this process may be asleep on.
#[inline]
pub(crate) fn news() {
    ACTIVITY.set(PROGRESS | NEWS);
}

/// Whether the thread sleeps if this poll achieves nothing. A future must then arrange to be woken.
#[inline]
pub(crate) fn is_about_to_park() -> bool {
    IS_DROWSY.get()
}

#[inline]
pub(crate) fn take() -> Activity {
    Activity(ACTIVITY.replace(0))
}

/// Runs another thread's operation: any progress that it makes is news to that thread.
pub(super) fn on_behalf(poll: impl FnOnce()) {
    let before = ACTIVITY.replace(0);
    poll();
    ACTIVITY.set(if ACTIVITY.get() == 0 { before } else { PROGRESS | NEWS });
}

pub(super) fn set_drowsy(is_about_to_park: bool) {
    IS_DROWSY.set(is_about_to_park);
}
