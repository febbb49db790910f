//! Runs the seeded rounds of a soak.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

/// The seeds that `cargo xtask soak` asks for, or else `default`.
pub fn many_seeds(default: Range<u64>) -> Range<u64> {
    let number = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect("a number"));
    number("SOAK_SEED")
        .zip(number("SOAK_ROUNDS"))
        .map_or(default, |(first, count)| first..first + count)
}

/// Plays several rounds at once, since most of a round can be a timeout running out. `play` says how a
/// round ended, for the tally, or panics.
pub fn soak<R: Debug>(
    seeds: Range<u64>,
    at_once: usize,
    new: fn(u64) -> R,
    play: fn(&R) -> String,
) {
    let (seeds, tally, failed) =
        (Mutex::new(seeds), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next();
    let play_all = || {
        while let Some(seed) = next() {
            let round = new(seed);
            match catch_unwind(AssertUnwindSafe(|| play(&round))) {
                Ok(outcome) => *tally.lock().unwrap().entry(outcome).or_insert(0) += 1,
                Err(_) => {
                    eprintln!("that was seed {seed}: {round:?}");
                    failed.lock().unwrap().push(seed);
                }
            }
        }
    };
    std::thread::scope(|threads| (0..at_once).for_each(|_| drop(threads.spawn(play_all))));
    for (outcome, count) in tally.into_inner().unwrap() {
        println!("{count:5} {outcome}");
    }
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
