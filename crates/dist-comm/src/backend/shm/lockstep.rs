//! The protocol that decides which rank may touch which cell of a segment. It touches only flags.
//!
//! Ranks move in rounds: each works on the cells that it holds, publishes its round number, and waits
//! until all have published theirs. A rank publishes only when it has finished reading the round before,
//! so two cells of each kind are enough:
//!
//! - A **slot** is for data that every rank reads. Each rank has two, and writes them in turn. While it
//!   writes one, all may read the other.
//! - A **staging buffer** is for data that goes to one peer. Each pair of ranks has two, and swaps them
//!   every round. A rank reads what its partner left there and writes over it, while those lines are
//!   still in its own cache.

use std::sync::atomic::Ordering;

/// The atomics of the protocol. The model checker supplies its own.
pub(super) trait Flags {
    fn load(&self, flag: Flag, order: Ordering) -> u64;
    fn store(&self, flag: Flag, value: u64, order: Ordering);
    fn set_bits(&self, flag: Flag, bits: u64, order: Ordering);
    fn take(&self, flag: Flag, order: Ordering) -> u64;
    fn fence(&self, order: Ordering);
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Flag {
    /// The last round that was published on this slot.
    Round { slot: usize },
    /// One bit for each rank that sleeps until `rank` publishes.
    Sleepers { rank: usize, word: usize },
}

pub(super) struct Lockstep {
    pub rank: usize,
    pub size: usize,
    /// How many rounds this rank has published.
    round: u64,
    /// All ranks below this one are known to have published it too.
    seen: usize,
}

impl Lockstep {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, round: 0, seen: size }
    }

    /// The slot that this rank may write now.
    #[inline]
    pub(super) fn own_slot(&self) -> usize {
        slot(self.rank, self.round + 1)
    }

    /// The slot that `rank` wrote for the last round, which all may read now.
    #[inline]
    pub(super) fn slot_of(&self, rank: usize) -> usize {
        slot(rank, self.round)
    }

    /// The staging buffer shared with `peer` that is this rank's alone now.
    #[inline]
    pub(super) fn staging(&self, peer: usize) -> usize {
        let (low, high) = (self.rank.min(peer), self.rank.max(peer));
        let pair = high * (high - 1) / 2 + low;
        2 * pair + (self.round as usize + usize::from(self.rank == low)) % 2
    }

    /// Ends this rank's work in a round. No cell may be touched until `missing` says `None`.
    #[inline]
    pub(super) fn publish(&mut self, flags: &impl Flags) {
        flags.store(Flag::Round { slot: self.own_slot() }, self.round + 1, Ordering::Release);
        self.round += 1;
        self.seen = 0;
    }

    /// Must follow every `publish`, before this rank waits or returns. Its fence waits for the published
    /// store to drain, so it is separate to let a first look at the peers' flags overlap with that.
    #[inline(always)]
    pub(super) fn wake_sleepers(&self, flags: &impl Flags, mut wake: impl FnMut(usize)) {
        // Pairs with the fence in `arm_wakeup`: either this sees the sleeper's bit, or the
        // sleeper's next look sees this round.
        flags.fence(Ordering::SeqCst);
        for word in 0..self.size.div_ceil(64) {
            let flag = Flag::Sleepers { rank: self.rank, word };
            if flags.load(flag, Ordering::Relaxed) != 0 {
                let bits = flags.take(flag, Ordering::Relaxed);
                (word * 64..self.size.min(word * 64 + 64))
                    .filter(|rank| bits >> (rank % 64) & 1 == 1)
                    .for_each(&mut wake);
            }
        }
    }

    /// The first rank that has not published this round.
    #[inline(always)]
    pub(super) fn missing(&mut self, flags: &impl Flags) -> Option<usize> {
        while self.seen < self.size {
            let (flag, round) = self.awaited(self.seen);
            if self.seen != self.rank && flags.load(flag, Ordering::Acquire) != round {
                return Some(self.seen);
            }
            self.seen += 1;
        }
        None
    }

    /// The flag that shows whether `peer` has published this round, and the value that it then has.
    #[inline(always)]
    pub(super) fn awaited(&self, peer: usize) -> (Flag, u64) {
        (Flag::Round { slot: self.slot_of(peer) }, self.round)
    }

    /// Has `peer` wake this rank when it publishes. It is safe to sleep if `peer` is still missing afterwards.
    pub(super) fn arm_wakeup(&self, flags: &impl Flags, peer: usize) {
        flags.set_bits(
            Flag::Sleepers { rank: peer, word: self.rank / 64 },
            1 << (self.rank % 64),
            Ordering::Relaxed,
        );
        flags.fence(Ordering::SeqCst);
    }
}

#[inline]
fn slot(rank: usize, round: u64) -> usize {
    2 * rank + (round % 2) as usize
}
