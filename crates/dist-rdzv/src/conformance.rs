//! The checks that every store and exchange must pass. Run them on your own.
//!
//! They panic, as a test does, and say which promise was broken.
//!
//! ```
//! use dist_rdzv::{MemoryStore, conformance};
//!
//! let store = MemoryStore::new();
//! conformance::check_store(|| store.clone());
//! ```

use std::thread;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::exchange::{Exchange, MAX_EXCHANGE_LEN, StoreExchange};
use crate::random::random_bytes;
use crate::stores::{PrefixStore, Store};

const RANKS: usize = 4;

/// A deadline that a check means to reach.
fn soon() -> Instant {
    Instant::now() + Duration::from_millis(50)
}

/// A deadline that a passing check never reaches.
fn later() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

fn keys(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

/// Checks every promise of [`Store`], and that exchanges work over it.
///
/// Each call of `connect` must give a new handle on the same store. The store need not be empty;
/// the checks keep to a random prefix, and leave their keys there.
pub fn check_store<S: Store>(connect: impl Fn() -> S + Sync) {
    let run = hex::encode(random_bytes::<8>().expect("random bytes"));
    let with_prefix = |check: &'static str| {
        let (connect, run) = (&connect, &run);
        move || PrefixStore::new(format!("/conformance/{run}/{check}"), connect())
    };
    values(with_prefix("values"));
    counters(with_prefix("counters"));
    compare_set(with_prefix("compare-set"));
    waits(with_prefix("waits"));
    generations(with_prefix("generations"));
    missing_ranks(with_prefix("absentees"));
}

/// Checks every promise of [`Exchange`]. Every rank of the world must call it.
pub fn check_exchange(exchange: &mut dyn Exchange) {
    let (rank, size) = (exchange.rank(), exchange.size());
    assert!(rank < size, "the rank is below the size");
    // The values cover every byte, lengths that differ by rank, lengths on both sides of PMI's
    // chunk size, and the longest that is allowed.
    let value = |rank: usize, length: usize| -> Vec<u8> {
        (0..length + rank % 3).map(|index| (index * 7 + rank + length) as u8).collect()
    };
    for length in [0, 1, 254, 4094, MAX_EXCHANGE_LEN - 2] {
        let values = exchange.all_gather(&value(rank, length), later()).expect("all_gather");
        let expected: Vec<_> = (0..size).map(|rank| value(rank, length)).collect();
        assert!(values == expected, "values of about {length} bytes arrive whole, in rank order");
    }
    exchange.barrier(later()).expect("barrier");
    let refused = exchange.all_gather(&vec![0; MAX_EXCHANGE_LEN + 1], later());
    assert!(matches!(refused, Err(Error::Invalid(_))), "a value past the limit is refused");
}

/// Runs `each` on several threads at once, and returns their results in order.
fn in_parallel<T: Send>(count: usize, each: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let each = &each;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || each(index))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn values<S: Store>(connect: impl Fn() -> S) {
    let (mut writer, mut reader) = (connect(), connect());
    assert_eq!(reader.get("a", later()).expect("get"), None, "an absent key reads as None");

    let large: Vec<u8> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    let long_key = "k".repeat(1000);
    let cases: [(&str, &[u8]); 8] = [
        ("a", b"first"),
        ("a", b"2nd"),
        ("A", b"keys differ by case"),
        ("a/b", b"\0\xff\n binary"),
        ("../.. \u{e9}\n", b"any text is a key"),
        (&long_key, b"long key"),
        ("large", &large),
        ("empty", b""),
    ];
    for (key, value) in cases {
        writer.set(key, value, later()).expect("set");
        let read = reader.get(key, later()).expect("get");
        assert!(read.as_deref() == Some(value), "another handle reads what was set at {key:.20}");
    }
    assert_eq!(
        reader.get_many(&keys(&["empty", "absent", "a", "a"]), later()).expect("get_many"),
        [Some(vec![]), None, Some(b"2nd".to_vec()), Some(b"2nd".to_vec())],
        "get_many answers in order, and tells empty from absent"
    );
    assert!(reader.get_many(&[], later()).expect("get_many").is_empty(), "no keys give no values");

    assert!(writer.delete("a", later()).expect("delete"), "deleting a present key says so");
    assert!(!writer.delete("a", later()).expect("delete"), "deleting an absent key says so");
    assert_eq!(reader.get("a", later()).expect("get"), None, "a deleted key is absent");
    assert!(reader.get("a/b", Instant::now()).expect("get").is_some(), "a late get still works");
}

fn counters<S: Store>(connect: impl Fn() -> S + Sync) {
    let mut store = connect();
    assert_eq!(store.add("n", 5, later()).expect("add"), 5, "a counter starts at 0");
    assert_eq!(store.add("n", -7, later()).expect("add"), -2, "a counter can fall");
    let text = store.get("n", later()).expect("get");
    assert_eq!(text.as_deref(), Some(&b"-2"[..]), "a counter reads as decimal text");

    let draw = |_| {
        let mut store = connect();
        (0..25).map(|_| store.add("tickets", 1, later()).expect("add")).collect::<Vec<_>>()
    };
    let mut tickets = in_parallel(RANKS, draw).concat();
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(1..=25 * RANKS as i64), "concurrent adds are atomic");

    store.set("text", b"no number", later()).expect("set");
    assert!(store.add("text", 1, later()).is_err(), "adding to text is an error");
}

fn compare_set<S: Store>(connect: impl Fn() -> S + Sync) {
    let mut store = connect();
    let steps: [(&str, &str, &str, &str); 6] = [
        ("old", "new", "", "an absent key does not match a value"),
        ("old", "old", "", "an absent key does not match a value"),
        ("", "one", "one", "an absent key matches empty"),
        ("", "two", "one", "a mismatch returns the current value"),
        ("one", "one", "one", "a value can replace itself"),
        ("one", "two", "two", "a match stores the new value"),
    ];
    for (expected, desired, after, promise) in steps {
        let result = store.compare_set("k", expected.as_bytes(), desired.as_bytes(), later());
        assert_eq!(result.expect("compare_set"), after.as_bytes(), "{promise}");
        let stored = store.get("k", later()).expect("get");
        assert_eq!(
            stored.as_deref(),
            Some(after.as_bytes()).filter(|v| !v.is_empty()),
            "{promise}"
        );
    }

    let claim =
        |rank| connect().compare_set("leader", b"", &[rank as u8], later()).expect("compare_set");
    let leaders = in_parallel(RANKS, claim);
    assert!(leaders.iter().all(|leader| *leader == leaders[0]), "one concurrent claim wins");
}

fn waits<S: Store>(connect: impl Fn() -> S + Sync) {
    let mut store = connect();
    store.wait(&[], later()).expect("waiting for no keys returns");
    store.set("here", b"", later()).expect("set");
    store.wait(&keys(&["here"]), Instant::now()).expect("a late wait for a present key succeeds");

    let deadline = soon();
    let result = store.wait(&keys(&["here", "never"]), deadline);
    assert!(matches!(result, Err(Error::Timeout(_))), "a wait times out, but gave {result:?}");
    assert!(
        Instant::now() + Duration::from_millis(1) >= deadline,
        "a wait lasts until its deadline"
    );
    store.set("never", b"late", later()).expect("a handle works after a timeout");
    assert_eq!(store.add("after", 1, later()).expect("add"), 1, "a timed-out wait leaves no reply");

    in_parallel(RANKS, |index| {
        let mut store = connect();
        if index == 0 {
            thread::sleep(Duration::from_millis(20));
            store.set("set", b"1", later()).expect("set");
            store.add("added", 1, later()).expect("add");
            store.compare_set("swapped", b"", b"1", later()).expect("compare_set");
        } else {
            let all = keys(&["swapped", "set", "added"]);
            store.wait(&all, later()).expect("every kind of write ends a wait");
            let values = store.get_many(&all, later()).expect("get_many");
            assert!(values.iter().all(Option::is_some), "a wait ends only once all keys are set");
        }
    });
}

fn generations<S: Store>(connect: impl Fn() -> S + Sync) {
    for run in 0..2_u8 {
        in_parallel(RANKS, |rank| {
            let mut exchange = StoreExchange::fresh(connect(), "job", rank, RANKS, later())
                .expect("ranks agree on a generation");
            let values = exchange.all_gather(&[run], later()).expect("all_gather");
            assert_eq!(values, [[run]; RANKS], "no value of an earlier run is read");
            check_exchange(&mut exchange);
        });
    }
}

fn missing_ranks<S: Store>(connect: impl Fn() -> S) {
    for (rank, missing) in [(2, vec![0, 1, 3]), (0, vec![1, 3])] {
        let error = StoreExchange::new(connect(), rank, RANKS).barrier(soon());
        assert!(
            matches!(&error, Err(Error::Missing { ranks, .. }) if *ranks == missing),
            "the ranks that never came are listed, but the barrier gave {error:?}"
        );
    }
}
