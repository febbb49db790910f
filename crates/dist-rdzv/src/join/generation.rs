//! Agrees on a *generation*: a numbered namespace of keys that no earlier run has used, in a store
//! that outlives runs.
//!
//! torchrun's store survives a restart, and its nodes disagree on the restart count; a folder
//! survives a crash. So nothing that a launcher says can name the generation. Instead each rank has
//! a *slot*, a key of its own in each generation, and:
//!
//! 1. Rank 0 takes the next number from a counter, opens that generation by writing slot 0, and
//!    closes any earlier generation that was left open.
//! 2. Every other rank writes a random nonce to its slot in the latest open generation.
//! 3. Rank 0 waits for all slots, and publishes a *commit* that repeats their nonces.
//! 4. A rank whose nonce is not in the commit was in an old generation, and moves to the next.
//!
//! Invariant: a slot is written only after its generation was opened, so a process that was dead by
//! then has no slot in it. Each rank makes a constant number of requests. While it waits, `claim`
//! watches for a rank that was started twice.

use std::time::Instant;

use super::claim::{Claim, Watch};
use crate::deadline::LONG_WAIT;
use crate::error::{Error, Result, Warning};
use crate::exchange::{StoreExchange, check_rank};
use crate::random::random_bytes;
use crate::reserved;
use crate::stores::{Store, counter_sum, not_a_counter};

// The names in a generation's keys, `ROOT/NUMBER/NAME/RANK`. Their text is part of the protocol.
const SLOT: &str = "seat";
const COMMIT: &str = "verdict";
/// Set by each rank but rank 0 before it waits for the generation to open.
const ARRIVED: &str = "came";
/// Set by a rank whose deadline passed before the commit.
const GAVE_UP: &str = "gave-up";
/// Set by a rank that no longer needs the store.
const LEFT: &str = "left";

impl<S: Store> StoreExchange<S> {
    /// An exchange over a store that may hold the keys of earlier runs of `job`, crashed ones
    /// included. Waits for all ranks, which agree on a namespace that nobody has used.
    ///
    /// # Errors
    /// [`Error::Missing`] at the deadline, [`Error::SizeMismatch`] if ranks disagree on `size`,
    /// [`Error::Invalid`] unless `rank` is below it, [`Error::Duplicate`] by the deadline if two
    /// processes wait as one rank, and whatever the store fails with.
    pub fn fresh(
        mut store: S,
        job: &str,
        rank: usize,
        size: usize,
        deadline: Instant,
    ) -> Result<Self> {
        let mut generation = GenerationHandshake::new(job, rank, size)?;
        generation.agree(&mut store, Watch::Interrupts, deadline, &mut drop)?;
        Ok(generation.exchange(store))
    }
}

/// What a rank writes to its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct RankSlot {
    /// Never 0, which a commit uses for an empty slot.
    nonce: u64,
    size: usize,
}

impl RankSlot {
    fn encode(self) -> Vec<u8> {
        encode([self.nonce, self.size as u64])
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [nonce, size] = decode(bytes)[..] else { return None };
        Some(Self { nonce, size: size.try_into().ok()? })
    }
}

/// Rank 0's record of the slots at the moment when it stopped waiting for them.
#[derive(Debug, Default)]
struct Commit {
    /// A rank that was told another size, and that size.
    size_mismatch: Option<(usize, usize)>,
    nonces: Vec<u64>,
}

impl Commit {
    fn of(slots: &[Option<RankSlot>]) -> Self {
        let sizes = slots.iter().enumerate().filter_map(|(rank, slot)| Some((rank, (*slot)?.size)));
        Self {
            size_mismatch: sizes.into_iter().find(|&(_, size)| size != slots.len()),
            nonces: slots.iter().map(|slot| slot.map_or(0, |slot| slot.nonce)).collect(),
        }
    }

    fn encode(&self) -> Vec<u8> {
        let (rank, size) = self.size_mismatch.unwrap_or((0, 0));
        encode([rank as u64, size as u64].into_iter().chain(self.nonces.iter().copied()))
    }

    /// A malformed value reads as an empty commit, which includes no rank.
    fn decode(bytes: &[u8]) -> Self {
        let [rank, size, ref nonces @ ..] = decode(bytes)[..] else { return Self::default() };
        let size_mismatch = (size != 0).then_some((rank as usize, size as usize));
        Self { size_mismatch, nonces: nonces.to_vec() }
    }
}

fn encode(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn decode(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// One rank's part in the handshake.
#[derive(Debug)]
pub(super) struct GenerationHandshake {
    root: String,
    rank: usize,
    slot: RankSlot,
    claim: Claim,
    number: i64,
}

impl GenerationHandshake {
    pub fn new(job: &str, rank: usize, size: usize) -> Result<Self> {
        check_rank(rank, size)?;
        let slot = RankSlot { nonce: u64::from_le_bytes(random_bytes()?).max(1), size };
        let root = format!("{}{job}", reserved::JOIN);
        Ok(Self { claim: Claim::new(&root, rank)?, root, rank, slot, number: 0 })
    }

    pub fn claim(&self) -> &Claim {
        &self.claim
    }

    /// Returns once every rank has a slot in the same new generation. Rank 0 tells `warn` who keeps it
    /// waiting.
    pub fn agree(
        &mut self,
        store: &mut impl Store,
        mut watch: Watch<'_>,
        deadline: Instant,
        warn: &mut dyn FnMut(Warning),
    ) -> Result<()> {
        self.claim.publish(store, deadline)?;
        let outcome = if self.rank == 0 {
            self.lead(store, &mut watch, deadline, warn)
        } else {
            self.follow(store, &mut watch, deadline)
        };
        match outcome {
            Ok(commit) => self.check_commit(&commit, store, deadline),
            // The rank that exited had timed out waiting for others, so it is not the cause. Report
            // the ranks that it was waiting for.
            Err(exited @ Error::Exited { rank, .. })
                if matches!(store.get(&self.key(GAVE_UP, rank), deadline), Ok(Some(_))) =>
            {
                let absent = self.blocking_ranks(store, deadline)?;
                Err(if absent.is_empty() {
                    exited
                } else {
                    self.missing_error(absent, store, deadline)
                })
            }
            Err(error) => Err(error),
        }
    }

    /// An exchange in the namespace that was agreed.
    pub fn exchange<S: Store>(&self, store: S) -> StoreExchange<S> {
        let prefix = format!("{}/{}/{}/", self.root, self.number, reserved::ROUND);
        StoreExchange::with_prefix(prefix, store, self.rank, self.slot.size)
    }

    /// Records that this rank is done with the store. Returns whether the store can be removed:
    /// every rank that arrived has left, and no later generation has begun.
    pub fn leave(&self, store: &mut impl Store, agreed: bool, deadline: Instant) -> Result<bool> {
        let mut is_last = self.mark_left(store, deadline)?;
        if !is_last && !agreed {
            let left = store.get_many(&self.keys(&format!("{LEFT}-0")), deadline)?;
            let absent = self.absent_ranks(store, deadline)?;
            is_last = left.iter().flatten().count() + absent.len() >= self.slot.size;
        }
        Ok(is_last && self.latest(store, deadline)? <= self.number)
    }

    /// Marks this rank's leaf of a binary tree, and each node above it whose other half is marked.
    /// Returns whether that reached the root. It takes a rank two steps on average. A shared counter would
    /// have all ranks take turns on one lock.
    fn mark_left(&self, store: &mut impl Store, deadline: Instant) -> Result<bool> {
        for level in 0..self.slot.size.next_power_of_two().ilog2() {
            let (name, node) = (format!("{LEFT}-{level}"), self.rank >> level);
            store.set(&self.key(&name, node), b"1", deadline)?;
            let has_sibling = (node ^ 1) << level < self.slot.size;
            if has_sibling && store.get(&self.key(&name, node ^ 1), deadline)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Rank 0's part: opens a new generation, waits for the slots, and commits.
    fn lead(
        &mut self,
        store: &mut impl Store,
        watch: &mut Watch<'_>,
        deadline: Instant,
        warn: &mut dyn FnMut(Warning),
    ) -> Result<Commit> {
        self.number = store.add(&self.counter(), 1, deadline)?;
        store.set(&self.key(SLOT, 0), &self.slot.encode(), deadline)?;
        self.close_earlier(store, deadline)?;

        let (start, mut waited) = (Instant::now(), LONG_WAIT);
        loop {
            match self.claim.wait(store, &self.keys(SLOT), watch, deadline.min(start + waited)) {
                Err(Error::Timeout(_)) if start + waited < deadline => {
                    let (ranks, size) = (self.blocking_ranks(store, deadline)?, self.slot.size);
                    if !ranks.is_empty() {
                        warn(Warning::Waiting { ranks, size, waited });
                    }
                    waited *= 2;
                }
                Ok(()) | Err(Error::Timeout(_)) => break,
                Err(error) => return Err(error),
            }
        }
        // The commit is published after a timeout too, so that all ranks report the same missing
        // ranks.
        let slots = store.get_many(&self.keys(SLOT), deadline)?;
        let slots: Vec<_> = slots.iter().map(|slot| RankSlot::decode(slot.as_ref()?)).collect();
        let commit = Commit::of(&slots);
        let bytes = commit.encode();
        if store.compare_set(&self.key(COMMIT, 0), b"", &bytes, deadline)? != bytes {
            // Only a later rank 0 closes a generation.
            return Err(Error::Duplicate { rank: 0 });
        }
        Ok(commit)
    }

    /// Closes the earlier generations whose rank 0 died before committing. Ranks may be waiting in
    /// them, and an empty commit makes those move on to the next generation.
    fn close_earlier(&self, store: &mut impl Store, deadline: Instant) -> Result<()> {
        let empty_commit = Commit::default().encode();
        for number in (1..self.number).rev().take(64) {
            let key = |name| format!("{}/{number}/{name}/0", self.root);
            if store.get(&key(COMMIT), deadline)?.is_some() {
                break;
            }
            store.compare_set(&key(COMMIT), b"", &empty_commit, deadline)?;
            store.compare_set(&key(SLOT), b"", b"closed", deadline)?;
        }
        Ok(())
    }

    /// Every other rank's part: tries generations, from the latest on, until a commit includes this
    /// rank.
    fn follow(
        &mut self,
        store: &mut impl Store,
        watch: &mut Watch<'_>,
        deadline: Instant,
    ) -> Result<Commit> {
        self.number = self.latest(store, deadline)?.max(1);
        loop {
            let commit = match self.register(store, watch, deadline) {
                Err(Error::Timeout(_)) => return Err(self.give_up(store, deadline)),
                other => other?,
            };
            if commit.nonces.get(self.rank) == Some(&self.slot.nonce) {
                return Ok(commit);
            }
            self.number = self.number.saturating_add(1);
            if Instant::now() >= deadline {
                return Err(self.give_up(store, deadline));
            }
        }
    }

    /// Waits for the generation to open, writes this rank's slot, and waits for the commit.
    fn register(
        &self,
        store: &mut impl Store,
        watch: &mut Watch<'_>,
        deadline: Instant,
    ) -> Result<Commit> {
        // This key serves errors and cleanup: it shows which ranks arrived even if rank 0 never
        // does.
        store.set(&self.key(ARRIVED, self.rank), b"1", deadline)?;
        self.claim.wait(store, &[self.key(SLOT, 0)], watch, deadline)?;
        store.set(&self.key(SLOT, self.rank), &self.slot.encode(), deadline)?;
        tracing::debug!(rank = self.rank, generation = self.number, "waiting for the commit");
        let key = [self.key(COMMIT, 0)];
        self.claim.wait(store, &key, watch, deadline)?;
        Ok(Commit::decode(&store.get(&key[0], deadline)?.unwrap_or_default()))
    }

    /// Records that this rank's deadline has passed, and works out whom to blame for it.
    fn give_up(&self, store: &mut impl Store, deadline: Instant) -> Error {
        let mut explain = || {
            store.set(&self.key(GAVE_UP, self.rank), b"1", deadline)?;
            let leader = store.get(&self.key(SLOT, 0), deadline)?;
            if let Some(RankSlot { size, .. }) = leader.as_deref().and_then(RankSlot::decode)
                && size != self.slot.size
            {
                return Ok(Error::SizeMismatch { rank: self.rank, theirs: self.slot.size, size });
            }
            // If every slot is written and there is still no commit, rank 0 has died or stopped.
            let absent =
                Some(self.blocking_ranks(store, deadline)?).filter(|absent| !absent.is_empty());
            Ok(self.missing_error(absent.unwrap_or(vec![0]), store, deadline))
        };
        explain().unwrap_or_else(|error| error)
    }

    fn check_commit(
        &self,
        commit: &Commit,
        store: &mut impl Store,
        deadline: Instant,
    ) -> Result<()> {
        let size = commit.nonces.len();
        if let Some((rank, theirs)) = commit.size_mismatch {
            return Err(Error::SizeMismatch { rank, theirs, size });
        }
        let absent: Vec<_> = (0..size).filter(|&rank| commit.nonces[rank] == 0).collect();
        if absent.is_empty() { Ok(()) } else { Err(self.missing_error(absent, store, deadline)) }
    }

    /// The ranks that never arrived in this generation.
    fn absent_ranks(&self, store: &mut impl Store, deadline: Instant) -> Result<Vec<usize>> {
        let mut markers = self.keys(ARRIVED);
        markers[0] = self.key(SLOT, 0);
        let markers = store.get_many(&markers, deadline)?;
        Ok((0..markers.len()).filter(|&rank| markers[rank].is_none()).collect())
    }

    /// The ranks that never arrived or, if all did, those that have not written their slots.
    fn blocking_ranks(&self, store: &mut impl Store, deadline: Instant) -> Result<Vec<usize>> {
        let absent = self.absent_ranks(store, deadline)?;
        if !absent.is_empty() {
            return Ok(absent);
        }
        let slots = store.get_many(&self.keys(SLOT), deadline)?;
        Ok((0..slots.len()).filter(|&rank| slots[rank].is_none()).collect())
    }

    fn missing_error(&self, ranks: Vec<usize>, store: &mut impl Store, deadline: Instant) -> Error {
        let keys: Vec<_> = ranks.iter().map(|&rank| reserved::refused(rank)).collect();
        let marks = store.get_many(&keys, deadline).unwrap_or_default();
        let refused = ranks.iter().zip(marks).filter_map(|(&rank, mark)| mark.map(|_| rank));
        Error::Missing { refused: refused.collect(), ranks, size: self.slot.size }
    }

    fn latest(&self, store: &mut impl Store, deadline: Instant) -> Result<i64> {
        let text = store.get(&self.counter(), deadline)?;
        counter_sum(text.as_deref(), 0).ok_or_else(|| not_a_counter(&self.counter()))
    }

    fn counter(&self) -> String {
        format!("{}/latest", self.root)
    }

    fn key(&self, name: &str, rank: usize) -> String {
        format!("{}/{}/{name}/{rank}", self.root, self.number)
    }

    fn keys(&self, name: &str) -> Vec<String> {
        (0..self.slot.size).map(|rank| self.key(name, rank)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_stops_before_writing_its_slot_is_blamed_rather_than_rank_0() {
        let (mut store, now) = (crate::stores::MemoryStore::new(), Instant::now());
        let mut waiter = GenerationHandshake::new("job", 1, 3).unwrap();
        waiter.number = store.add(&waiter.counter(), 1, now).unwrap();
        store.set(&waiter.key(SLOT, 0), &waiter.slot.encode(), now).unwrap();
        store.set(&waiter.key(ARRIVED, 2), b"1", now).unwrap();
        assert_eq!(
            waiter.agree(&mut store, Watch::Interrupts, now, &mut drop).unwrap_err().culprit(),
            Some(2)
        );
    }
}
