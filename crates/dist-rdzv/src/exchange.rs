//! The collective exchange that every way of meeting offers, and its form over a full store.

use std::net::IpAddr;
use std::time::Instant;

use crate::generation::Generation;
use crate::{Error, PrefixStore, Result, Store};

/// The longest value that a rank may give to [`Exchange::all_gather`], in bytes.
pub const MAX_EXCHANGE_LEN: usize = 64 << 10;

/// What rank 0 puts in the place of a value that it has stopped waiting for.
const ABSENT: &[u8] = b"!";

/// Lets each rank of a world give one small value to all the others.
///
/// Every rank must make the same sequence of calls. After an error the exchange is spent.
pub trait Exchange: Send {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's value in rank order. Called a few times per join, with values under 4 KiB.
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
    rank: usize,
    size: usize,
    round: u64,
}

impl<S: Store> StoreExchange<S> {
    /// An exchange over a store that no earlier exchange has used. If one may have, use
    /// [`fresh`](Self::fresh).
    pub fn new(store: S, rank: usize, size: usize) -> Self {
        Self { store, rank, size, round: 0 }
    }

    /// An exchange over a store that may hold the keys of earlier runs of `job`, crashed ones
    /// included. Waits for all ranks, which agree on a namespace that nobody has used.
    pub fn fresh(
        mut store: S,
        job: &str,
        rank: usize,
        size: usize,
        deadline: Instant,
    ) -> Result<StoreExchange<PrefixStore<S>>> {
        let mut generation = Generation::new(job, rank, size)?;
        generation.agree(&mut store, deadline)?;
        Ok(generation.exchange(store))
    }

    /// Publishes `value`, waits for everybody's, and returns their keys.
    fn arrive(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<String>> {
        check_rank(self.rank, self.size)?;
        check_value(value)?;
        self.round += 1;
        let keys: Vec<_> = (0..self.size).map(|rank| format!("{}/{rank}", self.round)).collect();
        // The leading byte keeps values from being empty, which PyTorch's store reports as absent.
        self.store.set(&keys[self.rank], &[b"=", value].concat(), deadline)?;
        match self.store.wait(&keys, deadline) {
            Err(Error::Timeout(what)) => {
                let found =
                    self.store.get_many(&keys, deadline).map_err(|_| Error::Timeout(what))?;
                let ranks: Vec<_> = (0..self.size).filter(|&rank| found[rank].is_none()).collect();
                if self.rank == 0 {
                    // It may take the store with it, and the others' deadlines may be later.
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

    fn check_present(&self, absent: Vec<usize>) -> Result<()> {
        if absent.is_empty() {
            return Ok(());
        }
        Err(Error::Missing { ranks: absent, refused: Vec::new(), size: self.size })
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
        let keys = self.arrive(value, deadline)?;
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
