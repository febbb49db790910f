//! A manager spawns workers, and deals out tasks as they finish: it counts the primes below a limit.
//!
//! ```text
//! cargo run --release --example workers -- [LIMIT] [-n WORKERS]
//! ```
//!
//! The manager and the workers are this one program. A worker knows that it is one by its `parent()`.

use std::process::Command;

use anyhow::{Result, ensure};
use clap::Parser;
use distworld::{ANY_SOURCE, ANY_TAG, Comm, InterComm};

const TASK: u32 = 0;
const DONE: u32 = 1;
const RESULT: u32 = 2;
const TASK_LEN: u64 = 10_000;

/// Counts primes with a pool of spawned workers.
#[derive(Parser)]
struct Args {
    /// Count the primes below this
    #[arg(default_value_t = 2_000_000)]
    limit: u64,
    /// How many workers to spawn
    #[arg(short = 'n', long, default_value_t = 3)]
    workers: usize,
}

fn main() -> Result<()> {
    let (args, world) = (Args::parse(), distworld::init()?);
    match world.parent() {
        Some(manager) => work(&manager),
        None => manage(&world, &args),
    }
}

fn manage(world: &Comm, args: &Args) -> Result<()> {
    ensure!(world.size() == 1, "start one manager; it spawns the workers itself");
    let workers = world.spawn(0, Command::new(std::env::current_exe()?), args.workers)?;
    let starts = (0..args.limit).step_by(TASK_LEN as usize);
    let mut tasks = starts.map(|start| [start, args.limit.min(start.saturating_add(TASK_LEN))]);
    // Returns whether the worker is busy now.
    let mut assign_task = |worker| match tasks.next() {
        Some(task) => workers.send(&task, worker, TASK).map(|()| true),
        None => workers.send(&[0u64; 2], worker, DONE).map(|()| false),
    };

    let (mut busy, mut primes, mut finished) = (0, 0, vec![0; workers.remote_size()]);
    for worker in 0..workers.remote_size() {
        busy += usize::from(assign_task(worker)?);
    }
    while busy > 0 {
        let mut count = [0u64];
        let worker = workers.recv(&mut count, ANY_SOURCE, RESULT)?.source;
        primes += count[0];
        finished[worker] += 1;
        busy -= usize::from(!assign_task(worker)?);
    }
    workers.disconnect()?;

    let statuses = workers.children().map(|children| children.wait()).unwrap_or_default();
    ensure!(statuses.iter().all(|status| status.success()), "a worker failed: {statuses:?}");
    println!("{primes} primes below {}; tasks by worker: {finished:?}", args.limit);
    Ok(())
}

fn work(manager: &InterComm) -> Result<()> {
    let is_prime = |&n: &u64| n >= 2 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let mut task = [0u64; 2];
    while manager.recv(&mut task, 0, ANY_TAG)?.tag == TASK {
        manager.send(&[(task[0]..task[1]).filter(is_prime).count() as u64], 0, RESULT)?;
    }
    Ok(manager.disconnect()?)
}
