//! The [`Exchange`] trait, an all-gather of small values that every bootstrap method offers, and
//! its implementation over a full store.
//!
//! A *round* is one all-gather: each rank sets the key `ROUND/RANK`, waits for the keys of all
//! ranks, and reads them.

use std::net::IpAddr;
use std::time::Instant;

use crate::error::{Error, Result};
use crate::stores::Store;

/// The longest value that a rank may give to [`Exchange::all_gather`], in bytes.
pub const MAX_EXCHANGE_LEN: usize = 64 << 10;

/// What rank 0 writes under a rank's key once it has stopped waiting for that rank.
const ABSENT: &[u8] = b"!";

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
}

/// An [`Exchange`] over any [`Store`]. A round costs each rank three requests.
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

    /// Publishes `value`, waits for everybody's, and returns their keys.
    fn publish_and_wait(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<String>> {
        check_rank(self.rank, self.size)?;
        check_value(value)?;
        self.round += 1;
        let key = |rank| format!("{}{}/{rank}", self.prefix, self.round);
        let keys: Vec<_> = (0..self.size).map(key).collect();
        self.publish(&keys[self.rank], value, deadline)?;
        match self.store.wait(&keys, deadline) {
            Err(Error::Timeout(what)) => {
                let found =
                    self.store.get_many(&keys, deadline).map_err(|_| Error::Timeout(what))?;
                let ranks: Vec<_> = (0..self.size).filter(|&rank| found[rank].is_none()).collect();
                if self.rank == 0 {
                    // Rank 0 may be serving the store, which then closes when it fails, and the
                    // other ranks' deadlines may be later. Marking the absent ranks ends their
                    // waits now, with the same list of missing ranks.
                    let mark = |&rank: &usize| {
                        self.store.compare_set(&keys[rank], b"", ABSENT, deadline).map(drop)
                    };
                    let _ = ranks.iter().try_for_each(mark);
                }
                self.check_present(ranks)?;
            }
            other => other?,
        }
        Ok(keys)
    }

    /// Sets this rank's key only if it is unset. That detects a store that was used before, and
    /// keeps a late rank from replacing rank 0's [`ABSENT`] mark.
    fn publish(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
        // The leading byte keeps values from being empty, which PyTorch's store reports as absent.
        let mine = [b"=", value].concat();
        match self.store.compare_set(key, b"", &mine, deadline)? {
            found if found == mine => Ok(()),
            found if found == ABSENT => self.check_present(vec![self.rank]),
            _ => Err(Error::Invalid(format!(
                "the store already has a value of rank {}: that rank was started twice, or an \
                 earlier exchange used this store (see StoreExchange::fresh)",
                self.rank
            ))),
        }
    }

    fn check_present(&self, absent: Vec<usize>) -> Result<()> {
        if absent.is_empty() { Ok(()) } else { Err(Error::missing(absent, self.size)) }
    }
}

pub(crate) fn check_value(value: &[u8]) -> Result<()> {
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
        let keys = self.publish_and_wait(value, deadline)?;
        let values = self.store.get_many(&keys, deadline)?;
        self.check_present(
            (0..self.size).filter(|&rank| values[rank].as_deref() == Some(ABSENT)).collect(),
        )?;
        values
            .into_iter()
            .enumerate()
            .map(|(rank, value)| match value.as_deref() {
                Some([b'=', value @ ..]) => Ok(value.to_vec()),
                _ => Err(Error::Protocol(format!(
                    "something else changed the value that rank {rank} put in the store"
                ))),
            })
            .collect()
    }

    fn local_ip(&self) -> Option<IpAddr> {
        self.store.local_ip()
    }
}
