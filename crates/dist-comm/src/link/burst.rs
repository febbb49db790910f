//! Decides when a short frame may wait for those that follow it, on a transport where each write is a
//! system call.
//!
//! Only the tail of a *burst* waits: frames that are posted in quick succession, with no wait between
//! them. A lone message, and the few of a halo exchange, leave at once, so they travel while their sender
//! computes. What is held leaves at the sender's next wait, or else with the background thread.

use std::time::{Duration, Instant};

use super::frame::HEADER_LEN;
use super::writer::{BATCH, SHORT_PAYLOAD};

/// How many frames of a burst leave at once.
const LEADING: u32 = 2;
/// A frame that comes this long after the last write is not held.
const GAP: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Burst {
    writes: u32,
    last_write: Option<Instant>,
    held_bytes: usize,
}

impl Burst {
    /// Whether a frame with a payload of `len` bytes may wait. If not, the caller writes it with all
    /// that is held, and calls [`on_written`](Self::on_written).
    pub(super) fn holds(&mut self, len: usize) -> bool {
        if self.last_write.is_none_or(|time| time.elapsed() > GAP) {
            self.writes = if self.is_holding() { LEADING } else { 0 };
            return false;
        }
        let holds = self.writes >= LEADING && len <= SHORT_PAYLOAD && self.held_bytes + len < BATCH;
        self.held_bytes += if holds { HEADER_LEN + len } else { 0 };
        holds
    }

    pub(super) fn is_holding(&self) -> bool {
        self.held_bytes > 0
    }

    pub(super) fn on_written(&mut self) {
        let writes = self.writes.saturating_add(1);
        *self = Self { writes, last_write: Some(Instant::now()), held_bytes: 0 };
    }

    /// The sender waits, so the burst is over.
    #[inline]
    pub(super) fn end(&mut self) {
        (self.writes, self.held_bytes) = (0, 0);
    }
}
