//! Decides whether a reader takes loans, by timing both ways to copy.
//!
//! Which is faster depends on the processor and on where the two ranks run. Between cores that share no
//! cache a loan is nearly three times as fast as the ring, and where the kernel copies slowly it is half as
//! fast. So a reader keeps to the faster way, and now and then tries the other.

use std::time::Duration;

/// A shorter copy says more about the clock than about the copying.
const SHORTEST_SAMPLE: usize = 8 << 10;
/// The ring's cost is the median of this many reads.
const SAMPLES: usize = 15;
/// A loan may take this many times as long as a read of the ring, since it also spares the writer a copy.
const ALLOWANCE: f32 = 1.5;
/// Loans count as slow after so many slow copies in a row, since one may only have been interrupted.
const SLOW_COPIES: u8 = 4;
/// Then so many are declined. Each sends some megabytes through the ring.
const DECLINES: u8 = 32;
/// The bytes that are taken as loans before the ring is timed again. They grow, since early samples
/// include page faults.
const LENT_BETWEEN_SAMPLES: [usize; 5] = [2 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20];

#[derive(Default)]
pub(super) struct CopyCosts {
    /// In seconds per byte.
    ring: Option<f32>,
    samples: Vec<f32>,
    is_sampling: bool,
    /// An index of [`LENT_BETWEEN_SAMPLES`].
    stage: usize,
    lent: usize,
    slow_copies: u8,
    declines_left: u8,
}

impl CopyCosts {
    /// Whether to decline the loan that is open.
    pub(super) fn declines(&mut self) -> bool {
        let is_ring_due = self.lent >= LENT_BETWEEN_SAMPLES[self.stage];
        if self.declines_left == 0 && !is_ring_due {
            return false;
        }
        self.stage = (self.stage + usize::from(is_ring_due)).min(LENT_BETWEEN_SAMPLES.len() - 1);
        self.declines_left = self.declines_left.saturating_sub(1);
        (self.lent, self.is_sampling) = (0, self.declines_left == 0);
        true
    }

    /// Whether [`on_ring_read`](Self::on_ring_read) wants to know of the next read.
    #[inline]
    pub(super) fn is_sampling(&self) -> bool {
        self.is_sampling
    }

    pub(super) fn on_ring_read(&mut self, bytes: usize, time: Duration) {
        self.samples.extend(cost(bytes, time));
        if self.samples.len() == SAMPLES {
            self.samples.sort_by(f32::total_cmp);
            (self.ring, self.is_sampling) = (Some(self.samples[SAMPLES / 2]), false);
            self.samples.clear();
        }
    }

    pub(super) fn on_loan_copy(&mut self, bytes: usize, time: Duration) {
        self.lent += bytes;
        let Some((loan, ring)) = cost(bytes, time).zip(self.ring) else { return };
        self.slow_copies = if loan > ALLOWANCE * ring { self.slow_copies + 1 } else { 0 };
        if self.slow_copies == SLOW_COPIES {
            (self.slow_copies, self.declines_left) = (0, DECLINES);
        }
    }
}

fn cost(bytes: usize, time: Duration) -> Option<f32> {
    (bytes >= SHORTEST_SAMPLE).then(|| time.as_secs_f32() / bytes as f32)
}

#[test]
fn most_bytes_go_the_faster_way_also_after_that_changes() {
    const PIECE: usize = 64 << 10;
    let mut costs = CopyCosts::default();
    for (ring, loan, is_loan_faster) in [(10, 7, true), (4, 10, false), (10, 7, true)] {
        let (mut by_ring, mut by_loan) = (0, 0);
        while by_ring + by_loan < 100_000 {
            if !costs.declines() {
                by_loan += 1;
                // One copy in ten is interrupted.
                let micros = if by_loan % 10 == 0 { 1000 } else { loan };
                costs.on_loan_copy(PIECE, Duration::from_micros(micros));
                continue;
            }
            for _ in 0..super::loans::PAUSE / PIECE {
                by_ring += 1;
                if costs.is_sampling() {
                    costs.on_ring_read(PIECE, Duration::from_micros(ring));
                }
            }
        }
        assert!(if is_loan_faster { by_ring } else { by_loan } < 5000, "{by_ring}, {by_loan}");
    }
}
