//! Drives operations, which are futures, without an async runtime.
//!
//! The calling thread polls its own operation: it spins briefly, yields, then sleeps. No waker is
//! used; a pending future is simply polled again. The compiler makes each `async fn` a resumable
//! state machine, so an algorithm is written once and serves blocking and nonblocking calls alike.

pub(crate) mod activity;
mod clock;
mod doorbell;
mod parker;
mod tasks;

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) use clock::{Clock, TICK};
pub(crate) use doorbell::Doorbell;
pub(crate) use parker::{Interest, Parker};
pub(crate) use tasks::{Task, TaskQueue};

use crate::runtime::ProcessState;

/// Polls before the first yield: a few microseconds, about the cost of the yield that it may save.
const SPINS: u32 = 128;
/// How long to go on yielding. Waking costs tens of microseconds, little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// The background thread takes its time from the user's computation, so it gives up sooner.
const BACKGROUND_YIELD_FOR: Duration = Duration::from_micros(50);
/// Yields between looks at the traffic that this operation does not itself need.
const SWEEP_EVERY: u32 = 16;

/// Polls a future once.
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

/// Runs an operation to its end on this thread.
#[inline]
pub(crate) fn block_on<T>(process: &ProcessState, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let spins = if process.me.is_oversubscribed { 0 } else { SPINS };
    drive(process, Backoff::new(spins, YIELD_FOR), || poll_once(future.as_mut()))
}

#[inline]
fn drive<T>(process: &ProcessState, mut backoff: Backoff, mut poll: impl FnMut() -> Poll<T>) -> T {
    loop {
        let nap = backoff.is_spent.then(|| process.sleep.prepare());
        let result = poll();
        let mut interests = Vec::new();
        if result.is_pending() && (nap.is_some() || backoff.is_sweep_due()) {
            process.tasks.help();
            interests = process.links().progress_all(nap.is_some());
            interests.extend(process.mlx_ring.iter().flat_map(|ring| ring.interests()));
        }
        let activity = activity::take();
        if result.is_pending() && activity.is_none() {
            match nap {
                Some(nap) => nap.sleep(&interests),
                None => backoff.pause(),
            }
            continue;
        }
        drop(nap);
        if activity.is_news() {
            process.sleep.wake_all();
        }
        match result {
            Poll::Ready(value) => return value,
            Poll::Pending => backoff.reset(),
        }
    }
}

/// How long a wait has gone without progress.
struct Backoff {
    spins: u32,
    yield_for: Duration,
    pauses: u32,
    yielding_since: Option<Instant>,
    is_spent: bool,
}

impl Backoff {
    fn new(spins: u32, yield_for: Duration) -> Self {
        Self { spins, yield_for, pauses: 0, yielding_since: None, is_spent: false }
    }

    fn reset(&mut self) {
        *self = Self::new(self.spins, self.yield_for);
    }

    fn is_sweep_due(&self) -> bool {
        self.pauses > self.spins && self.pauses.is_multiple_of(SWEEP_EVERY)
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
