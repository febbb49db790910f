//! The progress engine: drives operations, which are futures, without an async runtime.
//!
//! The calling thread polls its own operation: it spins briefly, then yields, then parks (sleeps). No
//! waker is used; a pending future is simply polled again. The compiler makes each `async fn` a
//! resumable state machine, so an algorithm is written once for blocking and nonblocking calls.
//!
//! A peer may be stuck until this process reads or writes something that the waiting operation does
//! not itself need. So a long wait also advances every other task and connection of the process, and
//! `background` does so while nobody waits.

pub(crate) mod activity;
mod background;
mod clock;
mod doorbell;
mod parker;
mod tasks;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use background::Background;
pub(crate) use clock::{Clock, LONGEST_STEP, TICK};
pub(crate) use doorbell::Doorbell;
pub(crate) use parker::Interest;
use parker::Parker;
use tasks::Tasks;
pub(crate) use tasks::{Task, contain, is_in_callback};

use crate::types::Member;

/// Polls before the first yield: a few microseconds, about the cost of the yield that it may save.
const SPINS: u32 = 128;
/// How long to go on yielding. Waking costs tens of microseconds, little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Polls between two looks at the other tasks and connections, once a wait has begun to yield.
const PROGRESS_ALL_EVERY: u32 = 16;
/// The same for a wait that keeps making progress, and so never yields.
const PROGRESS_ALL_AT_LEAST_EVERY: u32 = 256;

/// All the data connections of a process, and the requests that wait on them.
pub(crate) trait Reactor: Send + Sync {
    /// Moves what can be moved without waiting. If the thread `will_park`, also arranges that new
    /// traffic wakes it, and returns the descriptors that it must watch for that.
    fn progress_all(&self, will_park: bool) -> Vec<Interest>;

    /// Whether any request is under way.
    fn has_work(&self) -> bool;
}

/// What the waiting threads of one process share.
pub(crate) struct ProgressEngine {
    pub clock: Clock,
    pub tasks: Tasks,
    background: Background,
    parker: Parker,
    reactor: Box<dyn Reactor>,
    spins: u32,
}

impl ProgressEngine {
    /// A process that can have no peers has no `doorbell`.
    pub(crate) fn new(
        me: &Member,
        doorbell: Option<Arc<Doorbell>>,
        reactor: Box<dyn Reactor>,
    ) -> Self {
        let (clock, parker) = (Clock::new(!me.addresses.is_empty()), Parker::new(doorbell));
        let (spins, (tasks, background)) =
            (if me.is_oversubscribed { 0 } else { SPINS }, Default::default());
        Self { clock, tasks, background, parker, reactor, spins }
    }

    /// Runs an operation to its end on this thread.
    #[inline]
    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.drive::<true, _>(Backoff::new(self.spins, YIELD_FOR), pin!(future))
    }

    /// Follows a poll that a caller has made outside any wait, as in `test`. A caller that polls in a loop
    /// is waiting in all but name, so now and then this does what a long wait would.
    #[inline]
    pub(crate) fn after_poll(&self, is_pending: bool) {
        if self.background.count_poll().is_multiple_of(PROGRESS_ALL_EVERY) && is_pending {
            self.progress_all(false);
            self.wake_if_needed();
            if self.spins == 0 {
                std::thread::yield_now();
            }
        }
    }

    /// Gives every task and connection one turn. See [`Reactor::progress_all`].
    pub(crate) fn progress_all(&self, will_park: bool) -> Vec<Interest> {
        self.tasks.poll_all();
        self.reactor.progress_all(will_park)
    }

    /// Makes every thread that is parked, or about to park, poll again.
    pub(crate) fn wake_all(&self) {
        self.parker.wake_all();
    }

    /// Follows any work on tasks or links that was done outside [`block_on`](Self::block_on).
    #[inline]
    pub(crate) fn wake_if_needed(&self) {
        if activity::take_wakeup() {
            self.wake_all();
        }
    }

    /// Runs `work`, which takes a lock that every thread takes in its last poll before it parks, and
    /// wakes those threads if it must. That lock orders the two, so this needs no fence of its own.
    #[inline(always)]
    pub(crate) fn under_lock<T>(&self, work: impl FnOnce() -> T) -> T {
        let earlier = activity::take();
        let result = work();
        if activity::take_wakeup() && self.parker.has_parked() {
            self.wake_all();
        }
        activity::restore(earlier);
        result
    }

    /// The background thread, which is no caller, has no operation of its own and so gives everything a
    /// turn at each poll.
    #[inline]
    fn drive<const IS_CALLER: bool, T>(
        &self,
        mut backoff: Backoff,
        mut future: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let _waiting = IS_CALLER.then(|| CallerWaiting(&self.background));
        let mut polls = 0u32;
        loop {
            if IS_CALLER {
                self.background.set_caller_waiting(true);
            }
            polls = polls.wrapping_add(1);
            if backoff.is_spent {
                activity::run_deferred();
            }
            // The intent to park is declared before the last poll, so that no wake-up is lost.
            let parking = backoff.is_spent.then(|| self.parker.prepare());
            let result = poll_once(future.as_mut());
            let is_all_due = !IS_CALLER
                || parking.is_some()
                || backoff.is_progress_all_due()
                || polls.is_multiple_of(PROGRESS_ALL_AT_LEAST_EVERY);
            let mut interests = Vec::new();
            if result.is_pending() && is_all_due {
                interests = self.progress_all(parking.is_some());
            }
            let activity = activity::take();
            if result.is_pending() && activity.is_none() {
                match parking {
                    Some(parking) => parking.park(&interests),
                    None => backoff.pause(),
                }
                continue;
            }
            drop(parking);
            if activity.needs_wakeup() {
                self.wake_all();
            }
            match result {
                Poll::Ready(value) => return value,
                Poll::Pending => backoff = Backoff::new(backoff.spins, backoff.yield_for),
            }
        }
    }
}

/// Tells the background thread when a caller's wait ends, however it does.
struct CallerWaiting<'a>(&'a Background);

impl Drop for CallerWaiting<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.on_wait_over();
    }
}

#[inline]
pub(crate) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Waits until `check` gives a value.
pub(crate) fn until<T>(mut check: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
    std::future::poll_fn(move |_| check().map_or(Poll::Pending, Poll::Ready))
}

/// Hands control back to the poller once.
pub(crate) async fn yield_now() {
    let mut is_back = false;
    activity::mark_progress();
    until(|| std::mem::replace(&mut is_back, true).then_some(())).await;
}

/// How long a wait has gone without progress.
struct Backoff {
    spins: u32,
    yield_for: Duration,
    pauses: u32,
    yielding_since: Option<Instant>,
    /// Set once it is time to park.
    is_spent: bool,
}

impl Backoff {
    fn new(spins: u32, yield_for: Duration) -> Self {
        Self { spins, yield_for, pauses: 0, yielding_since: None, is_spent: false }
    }

    fn is_progress_all_due(&self) -> bool {
        self.pauses > self.spins && self.pauses.is_multiple_of(PROGRESS_ALL_EVERY)
    }

    #[inline]
    fn pause(&mut self) {
        self.pauses += 1;
        if self.pauses <= self.spins {
            // A pause can take as long as a short message does, so the first polls go without.
            if self.pauses > SPINS / 4 {
                std::hint::spin_loop();
            }
        } else {
            self.is_spent =
                self.yielding_since.get_or_insert_with(Instant::now).elapsed() >= self.yield_for;
            std::thread::yield_now();
        }
    }
}
