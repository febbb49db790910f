//! The generation handshake, when earlier runs died at every possible point.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use dist_rdzv::{Error, Exchange, MemoryStore, Result, Store, StoreExchange};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{assert_one_world, later, on_ranks};

/// A handle whose process is killed once it has asked for a number of keys, or when it would have
/// to wait for long.
struct Mortal<'a> {
    store: MemoryStore,
    keys_asked: &'a AtomicUsize,
    lifetime: usize,
}

impl Mortal<'_> {
    fn alive(&mut self, keys: usize) -> Result<&mut MemoryStore> {
        if self.keys_asked.fetch_add(keys, Relaxed) < self.lifetime {
            Ok(&mut self.store)
        } else {
            Err(Error::Closed("killed".into()))
        }
    }
}

impl Store for Mortal<'_> {
    fn set(&mut self, key: &str, value: &[u8], at: Instant) -> Result<()> {
        self.alive(1)?.set(key, value, at)
    }
    fn get(&mut self, key: &str, at: Instant) -> Result<Option<Vec<u8>>> {
        self.alive(1)?.get(key, at)
    }
    fn get_many(&mut self, keys: &[String], at: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        self.alive(keys.len())?.get_many(keys, at)
    }
    fn wait(&mut self, keys: &[String], at: Instant) -> Result<()> {
        self.alive(keys.len())?.wait(keys, at).map_err(|_| Error::Closed("killed".into()))
    }
    fn add(&mut self, key: &str, amount: i64, at: Instant) -> Result<i64> {
        self.alive(1)?.add(key, amount, at)
    }
    fn compare_set(&mut self, key: &str, old: &[u8], new: &[u8], at: Instant) -> Result<Vec<u8>> {
        self.alive(1)?.compare_set(key, old, new, at)
    }
    fn delete(&mut self, key: &str, at: Instant) -> Result<bool> {
        self.alive(1)?.delete(key, at)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Worlds may also change size between runs, as under an elastic torchrun.
    #[test]
    fn a_restart_forms_one_fresh_world(
        dead_runs in prop::collection::vec(prop::collection::vec(0..26_usize, 2..5), 1..4),
        delays in prop::collection::vec(0..4_u64, 2..5),
    ) {
        let store = MemoryStore::new();
        for lifetimes in &dead_runs {
            let deadline = Instant::now() + Duration::from_millis(10);
            on_ranks(0..lifetimes.len(), |rank| {
                let keys_asked = AtomicUsize::new(0);
                let mortal = Mortal { store: store.clone(), keys_asked: &keys_asked, lifetime: lifetimes[rank] };
                let joined = StoreExchange::fresh(mortal, "job", rank, lifetimes.len(), deadline);
                let _ = joined.and_then(|mut exchange| exchange.all_gather(b"stale", deadline));
            });
        }
        on_ranks(0..delays.len(), |rank| {
            thread::sleep(Duration::from_millis(delays[rank]));
            let joined = StoreExchange::fresh(store.clone(), "job", rank, delays.len(), later());
            assert_one_world(&mut joined.unwrap(), "live");
        });
    }
}

#[test]
fn a_join_costs_each_rank_but_the_first_the_same_at_any_size() {
    let most_keys = |size| {
        let store = MemoryStore::new();
        let counts = on_ranks(0..size, |rank| {
            let keys_asked = AtomicUsize::new(0);
            let counted =
                Mortal { store: store.clone(), keys_asked: &keys_asked, lifetime: usize::MAX };
            let mut exchange = StoreExchange::fresh(counted, "job", rank, size, later()).unwrap();
            assert_one_world(&mut exchange, "first");
            assert_one_world(&mut exchange, "second");
            keys_asked.into_inner()
        });
        counts.into_iter().skip(1).max().unwrap()
    };
    assert_eq!([most_keys(2), most_keys(64)], [14, 14]);
}
