//! The protocol by which the ranks of a host share memory. Touches flags only, never data.
//!
//! Ranks move in rounds: each works on the cells that it holds, publishes, and waits until all have
//! published. A rank publishes only after it has finished with the round before, so:
//!
//! - **Boards.** Each rank has two, and writes them in turn. While it writes one, all may read the other.
//! - **Trays.** Each pair of ranks has two, and swaps them every round. A rank reads what its partner
//!   left there and writes over it, while the lines are still in its own cache.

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
    /// The last round that was published on this board.
    Round { board: usize },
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

    /// The board that this rank may write now.
    #[inline]
    pub(super) fn own_board(&self) -> usize {
        board(self.rank, self.round + 1)
    }

    /// The board that `rank` wrote for the last round, which all may read now.
    #[inline]
    pub(super) fn board_of(&self, rank: usize) -> usize {
        board(rank, self.round)
    }

    /// The tray shared with `peer` that is this rank's alone now.
    #[inline]
    pub(super) fn tray(&self, peer: usize) -> usize {
        let (low, high) = (self.rank.min(peer), self.rank.max(peer));
        let pair = high * (high - 1) / 2 + low;
        2 * pair + (self.round as usize + usize::from(self.rank == low)) % 2
    }

    /// Ends this rank's work in a round. No cell may be touched until `missing` says `None`.
    #[inline]
    pub(super) fn publish(&mut self, flags: &impl Flags) {
        flags.store(Flag::Round { board: self.own_board() }, self.round + 1, Ordering::Release);
        self.round += 1;
        self.seen = 0;
    }

    /// Follows every `publish`, before this rank waits or returns. It is separate so that a first
    /// look at the peers' flags can overlap with the store that its fence waits for.
    #[inline(always)]
    pub(super) fn wake_sleepers(&self, flags: &impl Flags, mut wake: impl FnMut(usize)) {
        // Pairs with the fence in `arm_wakeup`: we see its bit, or its next look sees our round.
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
            let flag = Flag::Round { board: self.board_of(self.seen) };
            if self.seen != self.rank && flags.load(flag, Ordering::Acquire) != self.round {
                return Some(self.seen);
            }
            self.seen += 1;
        }
        None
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
fn board(rank: usize, round: u64) -> usize {
    2 * rank + (round % 2) as usize
}
