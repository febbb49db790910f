//! The background thread, which drives nonblocking calls while their callers do something else.
//!
//! A caller that waits soon drives its own calls, and a second thread would only take its core and its
//! locks. So the thread is in one of three states:
//!
//! - *Asleep*, when nothing has been posted for a while. Only then does posting wake it.
//! - *Watching*: it wakes every [`PERIOD`], to see whether there is work that callers have left alone.
//!   While a caller is parked in a long wait it *naps* instead, and the end of that wait wakes it.
//! - *Driving* that work as a waiting caller would, until it is done or the callers are back.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dist_rdzv::guest::spawn_thread;

use super::{Backoff, ProgressEngine, TICK, until};
use crate::util::lock;

const PERIOD: Duration = Duration::from_millis(1);
/// It falls asleep after so many periods in which it found no work.
const IDLE_PERIODS: u32 = 64;
/// It naps once a single wait has lasted so many periods.
const LONG_WAIT: u32 = 16;
/// Callers that poll this often in a period are driving.
const BUSY: u32 = 32;
/// Busy callers may never get round to a call that they are not waiting for. So once in so many periods
/// the thread gives everything one turn.
const TURN_EVERY: u32 = 4;
/// The thread takes its time from the user's computation, so it parks sooner than a caller.
const YIELD_FOR: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Background {
    is_awake: AtomicBool,
    is_napping: AtomicBool,
    /// What callers are doing. Threads update these without synchronization, and may lose an update,
    /// which at worst has the background thread step in when it need not.
    polls: AtomicU32,
    is_caller_waiting: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    has_thread: bool,
    /// A caller has left a call to this thread, so it is to drive now.
    is_urged: bool,
    is_stopped: bool,
}

impl Background {
    /// Returns how many polls callers have made.
    #[inline]
    pub(super) fn count_poll(&self) -> u32 {
        let polls = self.polls.load(Ordering::Relaxed).wrapping_add(1);
        self.polls.store(polls, Ordering::Relaxed);
        polls
    }

    #[inline]
    pub(super) fn set_caller_waiting(&self, is_waiting: bool) {
        self.is_caller_waiting.store(is_waiting, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn on_wait_over(&self) {
        self.set_caller_waiting(false);
        self.count_poll();
        // If this misses a nap that is just beginning, the nap still ends after a tick.
        if self.is_napping.load(Ordering::Relaxed) {
            self.end_nap();
        }
    }

    #[cold]
    fn end_nap(&self) {
        let _state = lock(&self.state);
        self.is_napping.store(false, Ordering::Relaxed);
        self.changed.notify_one();
    }

    /// Sleeps for a period, or naps. Returns whether it has been urged, and whether stopped.
    fn pause(&self, is_nap: bool) -> (bool, bool) {
        self.is_napping.store(is_nap, Ordering::Relaxed);
        let goes_on = |state: &mut State| {
            !state.is_urged && self.is_napping.load(Ordering::Relaxed) == is_nap
        };
        let waited = self.changed.wait_timeout_while(
            lock(&self.state),
            if is_nap { TICK } else { PERIOD },
            goes_on,
        );
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        self.is_napping.store(false, Ordering::Relaxed);
        (std::mem::take(&mut state.is_urged), state.is_stopped)
    }

    fn are_callers_busy(&self, polls_before: u32) -> bool {
        self.is_caller_waiting.load(Ordering::Relaxed)
            || self.polls.load(Ordering::Relaxed).wrapping_sub(polls_before) >= BUSY
    }
}

impl ProgressEngine {
    /// Follows the posting of a nonblocking call. If the thread cannot be started, only waits drive it.
    #[inline]
    pub(crate) fn watch(self: &Arc<Self>) -> io::Result<()> {
        // The thread clears this flag and then takes the lock under which the call was posted. So either
        // it sees the call, or this sees the flag cleared.
        if self.background.is_awake.load(Ordering::Relaxed) { Ok(()) } else { self.rouse(false) }
    }

    /// Has the thread drive at once, for a caller that awaits a call and will not poll until it is woken.
    pub(crate) fn hand_over(self: &Arc<Self>) -> io::Result<()> {
        self.rouse(true)
    }

    /// Lets the thread end once nothing is pending.
    pub(crate) fn stop(&self) {
        lock(&self.background.state).is_stopped = true;
        self.background.changed.notify_one();
    }

    #[cold]
    fn rouse(self: &Arc<Self>, is_urged: bool) -> io::Result<()> {
        let mut state = lock(&self.background.state);
        if !state.has_thread {
            let engine = Arc::clone(self);
            spawn_thread("dist-progress", move || engine.run_background())?;
            state.has_thread = true;
        }
        let was_awake = self.background.is_awake.swap(true, Ordering::Relaxed);
        let is_news = !was_awake || (is_urged && !state.is_urged);
        state.is_urged |= is_urged;
        drop(state);
        if is_news {
            self.background.changed.notify_one();
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        !self.tasks.pending().is_empty() || self.reactor.has_work()
    }

    fn run_background(&self) {
        let Background { is_awake, polls, state, changed, .. } = &self.background;
        let (mut idle_periods, mut busy_periods, mut waiting_periods) = (0, 0u32, 0);
        loop {
            let polls_before = polls.load(Ordering::Relaxed);
            let is_nap = waiting_periods >= LONG_WAIT && self.parker.has_parked();
            let (is_urged, is_stopped) = self.background.pause(is_nap);
            let are_callers_busy = !is_urged && self.background.are_callers_busy(polls_before);
            let is_same_wait = are_callers_busy && polls.load(Ordering::Relaxed) == polls_before;
            waiting_periods = if is_same_wait { LONG_WAIT.min(waiting_periods + 1) } else { 0 };
            if are_callers_busy {
                busy_periods = busy_periods.wrapping_add(1);
                if !busy_periods.is_multiple_of(TURN_EVERY) {
                    continue;
                }
            }
            if !self.has_work() {
                idle_periods += 1;
            } else if !are_callers_busy {
                idle_periods = 0;
                self.drive_for_callers();
            } else {
                idle_periods = 0;
                self.progress_all(false);
                self.wake_if_needed();
            }
            if idle_periods < IDLE_PERIODS && !is_stopped {
                continue;
            }
            (idle_periods, waiting_periods) = (0, 0);
            is_awake.store(false, Ordering::Relaxed);
            if self.has_work() {
                is_awake.store(true, Ordering::Relaxed);
            }
            let is_asleep = |state: &mut State| {
                !(is_awake.load(Ordering::Relaxed) || state.is_urged || state.is_stopped)
            };
            let mut guard =
                changed.wait_while(lock(state), is_asleep).unwrap_or_else(PoisonError::into_inner);
            if !(is_awake.load(Ordering::Relaxed) || guard.is_urged) {
                guard.has_thread = false;
                return;
            }
            is_awake.store(true, Ordering::Relaxed);
        }
    }

    /// Drives until no work is left, or the callers are back.
    fn drive_for_callers(&self) {
        let background = &self.background;
        let snapshot = || (Instant::now(), background.polls.load(Ordering::Relaxed));
        let (mut since, mut polls_before) = snapshot();
        let is_over = until(|| {
            let is_urged = std::mem::take(&mut lock(&background.state).is_urged);
            if is_urged || since.elapsed() > PERIOD {
                (since, polls_before) = snapshot();
            }
            (background.are_callers_busy(polls_before) || !self.has_work()).then_some(())
        });
        self.drive::<false, _>(Backoff::new(0, YIELD_FOR), pin!(is_over));
    }
}
