//! An exchange over a store that is not as it expects, or whose values are too small for it.

use std::time::Instant;

use dist_rdzv::{Error, Exchange, MAX_EXCHANGE_LEN, MemoryStore, StoreExchange};

use crate::{assert_invalid, assert_missing, assert_one_world, later, on_ranks};

#[test]
fn a_used_store_is_an_error_rather_than_an_earlier_runs_values() {
    let store = MemoryStore::new();
    let exchange = |rank| StoreExchange::new(store.clone(), rank, 2);
    on_ranks(0..2, |rank| assert_one_world(&mut exchange(rank), "old"));
    assert_invalid(exchange(1).all_gather(b"new", later()).unwrap_err(), "rank 1");
}

#[test]
fn a_late_rank_fails_the_round_that_rank_0_gave_up_on() {
    let store = MemoryStore::new();
    for rank in 0..2 {
        let error = StoreExchange::new(store.clone(), rank, 2).barrier(Instant::now()).unwrap_err();
        assert_eq!(error.culprit(), Some(1), "{error}");
    }
}

#[test]
fn a_users_own_exchange_can_name_the_absent() {
    assert_missing(&Error::missing(vec![3, 1], 4), &[1, 3], 4);
}

#[test]
fn values_that_fill_more_than_one_of_the_stores_arrive_whole() {
    const RANKS: usize = 130;
    let store = MemoryStore::new();
    let value = |rank| vec![rank as u8; MAX_EXCHANGE_LEN - rank];
    on_ranks(0..RANKS, |rank| {
        let mut exchange = StoreExchange::new(store.clone(), rank, RANKS);
        // Most give up at once, since each that reads the table holds it twice.
        let is_reader = rank < 2;
        let deadline = if is_reader { later() } else { Instant::now() };
        let values = exchange.all_gather(&value(rank), deadline);
        assert!(!is_reader || values.unwrap().into_iter().eq((0..RANKS).map(value)));
    });
}
