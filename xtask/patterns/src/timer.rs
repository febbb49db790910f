//! Times a pattern in *batches*: runs of back-to-back iterations that start after a barrier and last
//! as long as their slowest rank. The fastest batch counts, since many short ones find the quiet
//! moments of a busy machine.

use std::time::{Duration, Instant};

use distworld::{Comm, Op, Result};

/// How long a pattern's batches go on, once there have been two.
const BUDGET: Duration = Duration::from_millis(50);

/// Reports the time of one operation, where each iteration of `body` makes `operations` of them.
pub fn time(
    world: &Comm,
    name: &str,
    parameter: usize,
    iterations: usize,
    operations: usize,
    mut body: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let (mut best, mut batches, start) = (f64::MAX, 0, Instant::now());
    while world.any(batches < 2 || start.elapsed() < BUDGET)? {
        best = best.min(batch(world, || (0..iterations).try_for_each(&mut body))?);
        batches += 1;
    }
    report(world, name, parameter, best / (iterations * operations) as f64);
    Ok(())
}

/// The seconds that the slowest rank spends in `body`.
pub fn batch(world: &Comm, body: impl FnOnce() -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    body()?;
    let mut seconds = [start.elapsed().as_secs_f64()];
    world.all_reduce(&mut seconds, Op::Max)?;
    Ok(seconds[0])
}

pub fn report(world: &Comm, name: &str, parameter: usize, seconds: f64) {
    if world.rank() == 0 {
        println!("{name} {parameter} {:.4}", seconds * 1e6);
    }
}

/// Stands for a computation: keeps the core busy and makes no call to the library.
pub fn work(microseconds: u64) {
    if microseconds > 0 {
        let end = Instant::now() + Duration::from_micros(microseconds);
        while Instant::now() < end {}
    }
}
