//! Agrees on a namespace that no earlier run has used, in a store that outlives runs.
//!
//! torchrun's store survives a restart, and its nodes disagree on the restart count; a folder
//! survives a crash. So nothing that a launcher says can name the generation. Instead:
//!
//! 1. Rank 0 takes the next number from a counter, closes any earlier generation that was left
//!    open, and opens its own by taking seat 0.
//! 2. Every other rank writes a random nonce on its seat in the latest open generation.
//! 3. Rank 0 waits for all seats, and publishes a verdict that repeats their nonces.
//! 4. A rank whose nonce is not in the verdict was in an old generation, and moves to the next.
//!
//! Invariant: a seat is written only after its generation was opened, so a process that was dead
//! by then has no seat in it. Each rank makes a constant number of requests, and never polls.

use std::time::Instant;

use crate::error::{Error, Result};
use crate::exchange::{StoreExchange, check_rank};
use crate::random::random_bytes;
use crate::reserved;
use crate::stores::{Store, counter_sum, not_a_counter};

impl<S: Store> StoreExchange<S> {
    /// An exchange over a store that may hold the keys of earlier runs of `job`, crashed ones
    /// included. Waits for all ranks, which agree on a namespace that nobody has used.
    ///
    /// # Errors
    /// [`Error::Missing`] at the deadline, [`Error::SizeMismatch`] if ranks disagree on `size`,
    /// [`Error::Invalid`] unless `rank` is below it, and whatever the store fails with.
    pub fn fresh(
        mut store: S,
        job: &str,
        rank: usize,
        size: usize,
        deadline: Instant,
    ) -> Result<Self> {
        let mut generation = Generation::new(job, rank, size)?;
        generation.agree(&mut store, deadline)?;
        Ok(generation.exchange(store))
    }
}

/// What a rank writes on its seat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Seat {
    /// Never 0, which a verdict uses for an empty seat.
    nonce: u64,
    size: usize,
}

impl Seat {
    fn encode(self) -> Vec<u8> {
        encode([self.nonce, self.size as u64])
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [nonce, size] = decode(bytes)[..] else { return None };
        Some(Self { nonce, size: size.try_into().ok()? })
    }
}

/// Rank 0's account of the seats when it stopped waiting.
#[derive(Debug, Default)]
struct Verdict {
    /// A rank that was told another size, and that size.
    dissent: Option<(usize, usize)>,
    nonces: Vec<u64>,
}

impl Verdict {
    fn of(seats: &[Option<Seat>]) -> Self {
        let sizes = seats.iter().enumerate().filter_map(|(rank, seat)| Some((rank, (*seat)?.size)));
        Self {
            dissent: sizes.into_iter().find(|&(_, size)| size != seats.len()),
            nonces: seats.iter().map(|seat| seat.map_or(0, |seat| seat.nonce)).collect(),
        }
    }

    fn encode(&self) -> Vec<u8> {
        let (rank, size) = self.dissent.unwrap_or((0, 0));
        encode([rank as u64, size as u64].into_iter().chain(self.nonces.iter().copied()))
    }

    /// Anything malformed admits nobody.
    fn decode(bytes: &[u8]) -> Self {
        let [rank, size, ref nonces @ ..] = decode(bytes)[..] else { return Self::default() };
        let dissent = (size != 0).then_some((rank as usize, size as usize));
        Self { dissent, nonces: nonces.to_vec() }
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
pub(super) struct Generation {
    root: String,
    rank: usize,
    seat: Seat,
    number: i64,
}

impl Generation {
    pub fn new(job: &str, rank: usize, size: usize) -> Result<Self> {
        check_rank(rank, size)?;
        let seat = Seat { nonce: u64::from_le_bytes(random_bytes()?).max(1), size };
        Ok(Self { root: format!("{}{job}", reserved::JOIN), rank, seat, number: 0 })
    }

    /// Returns once every rank has a seat in the same new generation.
    pub fn agree(&mut self, store: &mut impl Store, deadline: Instant) -> Result<()> {
        let outcome =
            if self.rank == 0 { self.lead(store, deadline) } else { self.follow(store, deadline) };
        match outcome {
            Ok(verdict) => self.conclude(&verdict, store, deadline),
            // That rank only left because its deadline came first, so blame whom it waited for.
            Err(exited @ Error::Exited { rank, .. })
                if matches!(store.get(&self.key("gave-up", rank), deadline), Ok(Some(_))) =>
            {
                let absent = self.awaited(store, deadline)?;
                Err(if absent.is_empty() { exited } else { self.missing(absent, store, deadline) })
            }
            Err(error) => Err(error),
        }
    }

    /// An exchange in the namespace that was agreed.
    pub fn exchange<S: Store>(&self, store: S) -> StoreExchange<S> {
        let prefix = format!("{}/{}/{}/", self.root, self.number, reserved::ROUND);
        StoreExchange::below(prefix, store, self.rank, self.seat.size)
    }

    /// Says that this rank is done with the store. True for the last of those that came, unless a
    /// later generation has begun.
    pub fn leave(&self, store: &mut impl Store, agreed: bool, deadline: Instant) -> Result<bool> {
        let absent = if agreed { 0 } else { self.absent(store, deadline)?.len() };
        // Not a counter, whose lock a stopped rank could hold while the others wait for it.
        store.set(&self.key("left", self.rank), b"1", deadline)?;
        let left = store.get_many(&self.keys("left"), deadline)?.iter().flatten().count();
        Ok(left + absent >= self.seat.size && self.latest(store, deadline)? <= self.number)
    }

    fn lead(&mut self, store: &mut impl Store, deadline: Instant) -> Result<Verdict> {
        self.number = store.add(&self.counter(), 1, deadline)?;
        store.set(&self.key("seat", 0), &self.seat.encode(), deadline)?;
        self.close_earlier(store, deadline)?;

        match store.wait(&self.keys("seat"), deadline) {
            Ok(()) | Err(Error::Timeout(_)) => {}
            Err(error) => return Err(error),
        }
        // A verdict goes out after a timeout too, so that all ranks name the same absentees.
        let seats = store.get_many(&self.keys("seat"), deadline)?;
        let seats: Vec<_> = seats.iter().map(|seat| Seat::decode(seat.as_ref()?)).collect();
        let verdict = Verdict::of(&seats);
        let bytes = verdict.encode();
        if store.compare_set(&self.key("verdict", 0), b"", &bytes, deadline)? != bytes {
            return Err(Error::Protocol(
                "another process joined this store as rank 0; start each rank once, and give each \
                 job its own DIST_JOB_ID"
                    .into(),
            ));
        }
        Ok(verdict)
    }

    /// Sends on the ranks that wait in generations whose rank 0 died.
    fn close_earlier(&self, store: &mut impl Store, deadline: Instant) -> Result<()> {
        let nobody = Verdict::default().encode();
        for number in (1..self.number).rev().take(64) {
            let key = |name| format!("{}/{number}/{name}/0", self.root);
            if store.get(&key("verdict"), deadline)?.is_some() {
                break;
            }
            store.compare_set(&key("verdict"), b"", &nobody, deadline)?;
            store.compare_set(&key("seat"), b"", b"closed", deadline)?;
        }
        Ok(())
    }

    fn follow(&mut self, store: &mut impl Store, deadline: Instant) -> Result<Verdict> {
        self.number = self.latest(store, deadline)?.max(1);
        loop {
            let verdict = match self.sit(store, deadline) {
                Err(Error::Timeout(_)) => return Err(self.give_up(store, deadline)),
                other => other?,
            };
            if verdict.nonces.get(self.rank) == Some(&self.seat.nonce) {
                return Ok(verdict);
            }
            self.number = self.number.saturating_add(1);
            if Instant::now() >= deadline {
                return Err(self.give_up(store, deadline));
            }
        }
    }

    fn sit(&self, store: &mut impl Store, deadline: Instant) -> Result<Verdict> {
        // Only for error messages: it shows who came even if rank 0 never does.
        store.set(&self.key("came", self.rank), b"1", deadline)?;
        store.wait(&[self.key("seat", 0)], deadline)?;
        store.set(&self.key("seat", self.rank), &self.seat.encode(), deadline)?;
        let key = [self.key("verdict", 0)];
        store.wait(&key, deadline)?;
        Ok(Verdict::decode(&store.get(&key[0], deadline)?.unwrap_or_default()))
    }

    fn give_up(&self, store: &mut impl Store, deadline: Instant) -> Error {
        let mut explain = || {
            store.set(&self.key("gave-up", self.rank), b"1", deadline)?;
            let leader = store.get(&self.key("seat", 0), deadline)?;
            if let Some(Seat { size, .. }) = leader.as_deref().and_then(Seat::decode)
                && size != self.seat.size
            {
                return Ok(Error::SizeMismatch { rank: self.rank, theirs: self.seat.size, size });
            }
            // If everybody came and there is no verdict, rank 0 has died or stopped.
            let absent = Some(self.awaited(store, deadline)?).filter(|absent| !absent.is_empty());
            Ok(self.missing(absent.unwrap_or(vec![0]), store, deadline))
        };
        explain().unwrap_or_else(|error| error)
    }

    fn conclude(&self, verdict: &Verdict, store: &mut impl Store, deadline: Instant) -> Result<()> {
        let size = verdict.nonces.len();
        if let Some((rank, theirs)) = verdict.dissent {
            return Err(Error::SizeMismatch { rank, theirs, size });
        }
        let absent: Vec<_> = (0..size).filter(|&rank| verdict.nonces[rank] == 0).collect();
        if absent.is_empty() { Ok(()) } else { Err(self.missing(absent, store, deadline)) }
    }

    fn absent(&self, store: &mut impl Store, deadline: Instant) -> Result<Vec<usize>> {
        let mut signs = self.keys("came");
        signs[0] = self.key("seat", 0);
        let signs = store.get_many(&signs, deadline)?;
        Ok((0..signs.len()).filter(|&rank| signs[rank].is_none()).collect())
    }

    /// The ranks that never came, or else those that stopped on the way to their seats.
    fn awaited(&self, store: &mut impl Store, deadline: Instant) -> Result<Vec<usize>> {
        let absent = self.absent(store, deadline)?;
        if !absent.is_empty() {
            return Ok(absent);
        }
        let seats = store.get_many(&self.keys("seat"), deadline)?;
        Ok((0..seats.len()).filter(|&rank| seats[rank].is_none()).collect())
    }

    fn missing(&self, ranks: Vec<usize>, store: &mut impl Store, deadline: Instant) -> Error {
        let keys: Vec<_> = ranks.iter().map(|&rank| reserved::refused(rank)).collect();
        let marks = store.get_many(&keys, deadline).unwrap_or_default();
        let refused = ranks.iter().zip(marks).filter_map(|(&rank, mark)| mark.map(|_| rank));
        Error::Missing { refused: refused.collect(), ranks, size: self.seat.size }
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
        (0..self.seat.size).map(|rank| self.key(name, rank)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_stops_before_its_seat_is_blamed_rather_than_rank_0() {
        let (mut store, now) = (crate::stores::MemoryStore::new(), Instant::now());
        let mut waiter = Generation::new("job", 1, 3).unwrap();
        waiter.number = store.add(&waiter.counter(), 1, now).unwrap();
        store.set(&waiter.key("seat", 0), &waiter.seat.encode(), now).unwrap();
        store.set(&waiter.key("came", 2), b"1", now).unwrap();
        assert_eq!(waiter.agree(&mut store, now).unwrap_err().culprit(), Some(2));
    }
}
