//! The [`Exchange`] trait, an all-gather of small values that every bootstrap method offers, and
//! its implementation over a full store.
//!
//! A *round* is one all-gather. Each rank sets a key of its own to its *entry*. Rank 0 reads them all
//! and publishes them as one *table*, so every other rank asks for only a few keys, however many ranks
//! there are.

use std::net::IpAddr;
use std::time::Instant;

use crate::error::{Error, Result};
use crate::stores::{MAX_VALUE_LEN, Store};

/// The longest value that a rank may give to [`Exchange::all_gather`], in bytes.
pub const MAX_EXCHANGE_LEN: usize = 64 << 10;

/// Begins an entry that holds a value. It also keeps that from being empty, which PyTorch's store
/// reports as absent.
const VALUE: u8 = b'=';
/// Begins the entry of a rank that has ended, and is followed by how.
const EXITED: u8 = b'x';
/// What rank 0 writes under a rank's key once it has stopped waiting for that rank.
const ABSENT: &[u8] = b"!";
/// A table is stored in pieces of this length. The last may be shorter.
const PIECE_LEN: usize = MAX_VALUE_LEN / 2;

/// Lets each rank of a world give one small value to all the others.
///
/// Every rank must make the same sequence of calls. After an error the exchange cannot be used
/// again.
pub trait Exchange: Send {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's value in rank order. Joining a communicator calls this a few times, with values
    /// under 4 KiB.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a value of over [`MAX_EXCHANGE_LEN`] bytes. At the deadline,
    /// [`Error::missing`] if the absent ranks are known, and otherwise [`Error::Timeout`].
    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>>;

    /// Returns once every rank has called it.
    fn barrier(&mut self, deadline: Instant) -> Result<()> {
        self.all_gather(&[], deadline).map(drop)
    }

    /// The local address that reached the store, where the store is on a network.
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }

    /// Whether this process could reach the store only through other ranks.
    #[doc(hidden)]
    fn is_relayed(&self) -> bool {
        false
    }
}

/// An [`Exchange`] over any [`Store`]. A round costs each rank but rank 0 three requests of one key,
/// and another for each 4 MiB of values.
#[derive(Debug)]
pub struct StoreExchange<S> {
    store: S,
    /// The prefix of every key.
    prefix: String,
    rank: usize,
    size: usize,
    round: u64,
}

impl<S: Store> StoreExchange<S> {
    /// An exchange over a store that no earlier exchange has used. If one may have, use
    /// [`fresh`](Self::fresh). A rank that finds a different value under its own key fails, but a
    /// rank that publishes the same value as before cannot notice the reuse, and may read the other
    /// ranks' old values.
    pub fn new(store: S, rank: usize, size: usize) -> Self {
        Self::with_prefix(String::new(), store, rank, size)
    }

    pub(crate) fn with_prefix(prefix: String, store: S, rank: usize, size: usize) -> Self {
        Self { store, prefix, rank, size, round: 0 }
    }

    fn key(&self, rank: usize) -> String {
        format!("{}{}/{rank}", self.prefix, self.round)
    }

    fn keys(&self) -> Vec<String> {
        (0..self.size).map(|rank| self.key(rank)).collect()
    }

    /// It ends as rank 0's own key does, so that our server fails a wait for it if rank 0 disconnects.
    fn piece_key(&self, piece: usize) -> String {
        format!("{}{}-table-{piece}/0", self.prefix, self.round)
    }

    /// Sets this rank's key only if it is unset. That detects a store that was used before, and
    /// keeps a late rank from replacing rank 0's [`ABSENT`] mark.
    fn publish(&mut self, value: &[u8], deadline: Instant) -> Result<()> {
        let mine = [&[VALUE], value].concat();
        match self.store.compare_set(&self.key(self.rank), b"", &mine, deadline)? {
            found if found == mine => Ok(()),
            found if found == ABSENT => Err(Error::missing(vec![self.rank], self.size)),
            _ => Err(Error::Invalid(format!(
                "the store already has a value of rank {}: that rank was started twice, or an \
                 earlier exchange used this store (see StoreExchange::fresh)",
                self.rank
            ))),
        }
    }

    /// Rank 0's part. It publishes a table after a failure too: it may be serving the store, which
    /// then closes, and the other ranks must blame whom it blames.
    fn gather(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        let keys = self.keys();
        let entries = match self.store.wait(&keys, deadline) {
            Ok(()) | Err(Error::Timeout(_)) => self.store.get_many(&keys, deadline)?,
            Err(Error::Exited { rank, how }) if rank < self.size => {
                let mut entries = vec![Some(vec![VALUE]); self.size];
                entries[rank] = Some([&[EXITED], how.as_bytes()].concat());
                entries
            }
            Err(error) => return Err(error),
        };
        let mut mark_absent = |key| self.store.compare_set(key, b"", ABSENT, deadline);
        let entries = entries.into_iter().zip(&keys).map(|(entry, key)| {
            entry.unwrap_or_else(|| mark_absent(key).unwrap_or_else(|_| ABSENT.into()))
        });
        let table = encode_table(entries);
        // The first piece goes last, since it is the one that the others wait for.
        for (index, piece) in table.chunks(PIECE_LEN).enumerate().rev() {
            self.store.set(&self.piece_key(index), piece, deadline)?;
        }
        Ok(table)
    }

    /// Every other rank's part. At the deadline it reads the entries itself, to learn who is missing.
    fn fetch(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        match self.store.wait(&[self.piece_key(0)], deadline) {
            Err(timeout @ Error::Timeout(_)) => {
                let entries = self.store.get_many(&self.keys(), deadline).map_err(|_| timeout)?;
                return Ok(encode_table(entries.into_iter().map(|it| it.unwrap_or(ABSENT.into()))));
            }
            other => other?,
        }
        let mut table = self.store.get(&self.piece_key(0), deadline)?.unwrap_or_default();
        for index in 1..=self.size * (MAX_EXCHANGE_LEN + 8) / PIECE_LEN {
            if table.len() == index * PIECE_LEN {
                table.extend(self.store.get(&self.piece_key(index), deadline)?.unwrap_or_default());
            }
        }
        Ok(table)
    }

    fn values(&self, mut table: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (mut values, mut absent) = (Vec::with_capacity(self.size), Vec::new());
        for rank in 0..self.size {
            let length = table.split_off(..4).and_then(<[u8]>::first_chunk).copied();
            match length.and_then(|length| table.split_off(..u32::from_le_bytes(length) as usize)) {
                Some([VALUE, value @ ..]) => values.push(value.to_vec()),
                Some(ABSENT) => absent.push(rank),
                Some([EXITED, how @ ..]) => {
                    let how = format!("{:.500}", String::from_utf8_lossy(how));
                    return Err(Error::Exited { rank, how });
                }
                _ => {
                    return Err(Error::Protocol(format!(
                        "something else changed the value that rank {rank} put in the store"
                    )));
                }
            }
        }
        if absent.is_empty() { Ok(values) } else { Err(Error::missing(absent, self.size)) }
    }
}

/// Each entry after its length.
fn encode_table(entries: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let mut table = Vec::new();
    for entry in entries {
        table.extend((entry.len() as u32).to_le_bytes());
        table.extend(entry);
    }
    table
}

fn check_value(value: &[u8]) -> Result<()> {
    if value.len() <= MAX_EXCHANGE_LEN {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a value of {} bytes is over the exchange's limit of {MAX_EXCHANGE_LEN}",
        value.len()
    )))
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    if rank < size && size <= dist_env::MAX_WORLD {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "there is no rank {rank} in a world of {size}; a world has 1 to {} ranks",
        dist_env::MAX_WORLD
    )))
}

impl<S: Store> Exchange for StoreExchange<S> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        check_rank(self.rank, self.size)?;
        check_value(value)?;
        self.round += 1;
        self.publish(value, deadline)?;
        let table = if self.rank == 0 { self.gather(deadline) } else { self.fetch(deadline) };
        self.values(&table?)
    }

    fn local_ip(&self) -> Option<IpAddr> {
        self.store.local_ip()
    }
}
