//! Ways to keep to a deadline: pausing between polls, and leaving behind a call that cannot time out.

use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// What a request that waits for nobody is still allowed once its deadline has passed.
const GRACE: Duration = Duration::from_secs(2);
/// The longest that dropping an exchange waits for others to finish with it.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

pub(crate) fn with_grace(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + GRACE)
}

pub(crate) fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Pauses that start short, for a peer that is nearly there, and grow, for one that is not.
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

/// Runs a blocking call on a thread of its own, and abandons it at the deadline.
pub(crate) fn run_until<T: Send + 'static>(
    deadline: Instant,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("dist-rdzv".into()).spawn(move || sender.send(call()).is_ok())?;
    receiver.recv_timeout(time_left(deadline)).map_err(|_| io::ErrorKind::TimedOut.into())
}
