//! The clock of all timeouts. It leaves out the time for which this process was paused.
//!
//! The control thread advances it and skips its own long gaps, so suspending a whole job trips no
//! timeout. Reading it is one load, cheap enough for a spinning wait.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The control thread runs at least this often, so a reading is at most this old.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A waiting thread runs more often than this, so a longer gap was a pause of the process.
pub(crate) const LONGEST_STEP: Duration = Duration::from_millis(200);

pub(crate) struct Clock {
    micros: AtomicU64,
    /// Set when no thread advances the clock, which then follows real time.
    origin: Option<Instant>,
}

impl Clock {
    pub(crate) fn new(is_driven: bool) -> Self {
        Self { micros: AtomicU64::new(0), origin: (!is_driven).then(Instant::now) }
    }

    #[inline]
    pub(crate) fn now(&self) -> Duration {
        self.origin.map_or_else(
            || Duration::from_micros(self.micros.load(Ordering::Relaxed)),
            |origin| origin.elapsed(),
        )
    }

    pub(crate) fn advance(&self, real: Duration) {
        self.micros.fetch_add(real.min(LONGEST_STEP).as_micros() as u64, Ordering::Relaxed);
    }
}
