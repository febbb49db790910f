//! Ways to keep to a deadline: backing off between polls, and abandoning a call that has no timeout
//! of its own.

use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::guest::spawn_thread;

/// The least time that a request gets if it waits for no other rank. A caller whose deadline has
/// passed can then still ask the store what went wrong.
const GRACE: Duration = Duration::from_secs(2);
/// The longest that dropping an exchange waits for the other ranks to finish with it.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// A rank that has waited this long to join says whom it waits for.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(20);

/// `deadline`, or [`GRACE`] from now if that is later.
pub(crate) fn with_grace(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + GRACE)
}

pub(crate) fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Exponential backoff. The first pauses are short, since the peer is usually about to arrive;
/// later ones grow to 100 ms.
pub struct Backoff(Duration);

impl Backoff {
    /// Starts with the shortest pause.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self(Duration::from_micros(200))
    }

    /// Sleeps and returns true, or returns false if the deadline has already passed.
    pub fn pause(&mut self, deadline: Instant) -> bool {
        let left = time_left(deadline);
        thread::sleep(self.0.min(left));
        self.0 = (self.0 * 3 / 2).min(Duration::from_millis(100));
        !left.is_zero()
    }
}

/// Runs a blocking call on a thread of its own, and abandons it at the deadline. The call must start no
/// process, since that would inherit the thread's blocked signals.
pub(crate) fn run_until<T: Send + 'static>(
    deadline: Instant,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    spawn_thread("dist-rdzv", move || sender.send(call()).is_ok())?;
    receiver.recv_timeout(time_left(deadline)).map_err(|_| io::ErrorKind::TimedOut.into())
}
