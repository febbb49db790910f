//! The scenarios of ranks whose network fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dist_tests::errors;
use distworld::{ANY_SOURCE, Communicator, Result};

use crate::faults::checked_sum;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("endure", endure), ("manage", manage)];

/// `endure [soon]`: works until its input ends, and shrinks after each error. With `soon`, it also ends
/// after the first step that follows a shrink. It prints the members of each world that it is in.
fn endure(args: &[String]) -> Outcome {
    let first = distworld::init()?;
    let (mut world, is_told) = (Communicator::clone(&first), end_of_input());
    for number in 0.. {
        let members = (0..world.size()).filter_map(|rank| world.translate_rank(rank, &first));
        println!("world {number}: {:?}", Vec::from_iter(members));
        let is_last = || is_told.load(Ordering::Relaxed) || (number > 0 && !args.is_empty());
        let Err(error) = work(&world, is_last) else { break };
        errors::report(&error);
        world = world.shrink()?;
    }
    println!("finished");
    Ok(())
}

/// Becomes true when this process's input ends.
pub fn end_of_input() -> Arc<AtomicBool> {
    let has_ended = Arc::<AtomicBool>::default();
    let teller = Arc::clone(&has_ended);
    std::thread::spawn(move || {
        std::io::stdin().lines().count();
        teller.store(true, Ordering::Relaxed);
    });
    has_ended
}

fn work(world: &Communicator, is_last: impl Fn() -> bool) -> Result<()> {
    for count in 0.. {
        // Read before the step, so that a whole step follows every fault that came before the end.
        let is_over = is_last();
        step(world, count)?;
        if world.all(is_over)? {
            break;
        }
    }
    Ok(())
}

/// Uses every link, with more than a packet holds, and checks every result.
pub fn step(world: &Communicator, count: usize) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    if count > 0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    checked_sum(world, 3000, count)?;
    let sent = Vec::from_iter((0..size).flat_map(|to| [(rank * size + to + count) as u32; 1000]));
    let mut got = vec![0; sent.len()];
    world.all_to_all(&sent, &mut got)?;
    let expected = (0..size).flat_map(|from| [(from * size + rank + count) as u32; 1000]);
    assert!(got.into_iter().eq(expected), "a wrong result");
    if count == 3 {
        println!("working");
    }
    Ok(())
}

/// Rank 0 takes one result of each worker, and waits for a further one that none sends.
fn manage(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    let mut result = vec![0u8; 50_000];
    if world.rank() > 0 {
        world.send(&result, 0, 0)?;
        std::io::stdin().lines().count();
        return Ok(());
    }
    loop {
        world.recv(&mut result, ANY_SOURCE, 0)?;
        println!("got a result");
    }
}
