//! The progress engine: drives operations, which are futures, without an async runtime.
//!
//! The calling thread polls its own operation: it spins briefly, then yields, then parks (sleeps). No
//! waker is used; a pending future is simply polled again. The compiler makes each `async fn` a
//! resumable state machine, so an algorithm is written once for blocking and nonblocking calls.
//!
//! A peer may be stuck until this process reads or writes something that the waiting operation does
//! not itself need. So a long wait also advances every other task and connection of the process.

pub(crate) mod activity;
mod clock;
mod doorbell;
mod parker;
mod tasks;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) use clock::{Clock, LONGEST_STEP, TICK};
pub(crate) use doorbell::Doorbell;
pub(crate) use parker::Interest;
use parker::Parker;
pub(crate) use tasks::Task;
use tasks::TaskQueue;

use crate::types::Member;

/// Polls before the first yield: a few microseconds, about the cost of the yield that it may save.
const SPINS: u32 = 128;
/// How long to go on yielding. Waking costs tens of microseconds, little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Yields between two looks at the other tasks and connections.
const PROGRESS_ALL_EVERY: u32 = 16;

/// All the data connections of a process.
pub(crate) trait Reactor: Send + Sync {
    /// Moves what can be moved without waiting. If the thread `will_park`, also arranges that new
    /// traffic wakes it, and returns the descriptors that it must watch for that.
    fn progress_all(&self, will_park: bool) -> Vec<Interest>;
}

/// What the waiting threads of one process share.
pub(crate) struct ProgressEngine {
    pub clock: Clock,
    pub tasks: TaskQueue,
    parker: Parker,
    reactor: Arc<dyn Reactor>,
    spins: u32,
}

impl ProgressEngine {
    /// A process that can have no peers has no `doorbell`.
    pub(crate) fn new(
        me: &Member,
        doorbell: Option<Arc<Doorbell>>,
        reactor: Arc<dyn Reactor>,
    ) -> Self {
        let (clock, parker) = (Clock::new(!me.addresses.is_empty()), Parker::new(doorbell));
        let spins = if me.is_oversubscribed { 0 } else { SPINS };
        Self { clock, tasks: TaskQueue::default(), parker, reactor, spins }
    }

    /// Runs an operation to its end on this thread.
    #[inline]
    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.drive(Backoff::new(self.spins, YIELD_FOR), pin!(future))
    }

    /// Makes every thread that is parked, or about to park, poll again.
    pub(crate) fn wake_all(&self) {
        self.parker.wake_all();
    }

    /// Follows any work on tasks or links that was done outside [`block_on`](Self::block_on).
    #[inline]
    pub(crate) fn wake_if_needed(&self) {
        if activity::take().needs_wakeup() {
            self.wake_all();
        }
    }

    #[inline]
    fn drive<T>(&self, mut backoff: Backoff, mut future: Pin<&mut impl Future<Output = T>>) -> T {
        loop {
            // The intent to park is declared before the last poll, so that no wake-up is lost.
            let parking = backoff.is_spent.then(|| self.parker.prepare());
            let result = poll_once(future.as_mut());
            let mut interests = Vec::new();
            if result.is_pending() && (parking.is_some() || backoff.is_progress_all_due()) {
                self.tasks.poll_all();
                interests = self.reactor.progress_all(parking.is_some());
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
            std::hint::spin_loop();
        } else {
            self.is_spent =
                self.yielding_since.get_or_insert_with(Instant::now).elapsed() >= self.yield_for;
            std::thread::yield_now();
        }
    }
}
