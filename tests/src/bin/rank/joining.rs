//! Scenarios that join under whatever launcher started them.

use std::process::Command;
use std::time::{Duration, Instant};

use dist_env::{Settings, Vars};
use distworld::Op;

use crate::world::contract;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("join-sum", sum),
    ("join-and-idle", idle),
    ("join-twice", twice),
    ("join-outlive-first", outlive_first),
    ("join-device", device),
    ("join-after-crash", after_crash),
    ("join-without", without),
    ("join-conformance", conformance),
    ("join-and-hold", hold),
    ("join-and-run", run),
    ("join-then-run", run_afterwards),
];

/// The program that has to work, unchanged, under every launcher.
fn sum(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    let mut sum = [world.rank() as f32 + 1.0];
    world.all_reduce(&mut sum, Op::Sum)?;
    println!("joined as rank {} of {}, sum {}", world.rank(), world.size(), sum[0]);
    Ok(())
}

/// Prints `ready` once it has joined, and stays until it is killed.
fn idle(_: &[String]) -> Outcome {
    let _world = distworld::init()?;
    println!("ready");
    loop {
        std::thread::park();
    }
}

/// `join-and-run PROGRAM ARGS`: rank 1 runs that while it holds the world, and says how it ended.
fn run(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if world.rank() == 1 {
        println!("the child's {}", Command::new(&args[0]).args(&args[1..]).status()?);
    }
    sum(&[])
}

/// `join-then-run PROGRAM ARGS`: every rank runs that after it has dropped the world.
fn run_afterwards(args: &[String]) -> Outcome {
    sum(&[])?;
    assert!(Command::new(&args[0]).args(&args[1..]).status()?.success());
    Ok(())
}

/// `join-outlive-first [RANK...]`: rank 0 and those leave at once. When their input ends, the others make new groups and links.
fn outlive_first(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let stays = world.rank() > 0 && !args.contains(&world.rank().to_string());
    let Some(rest) = world.split(stays.then_some(0), 0)? else { return Ok(()) };
    std::io::read_to_string(std::io::stdin())?;
    let (rest, mut terms) = (rest.duplicate()?, vec![0; rest.size()]);
    rest.all_to_all(&vec![rest.rank() + 1; rest.size()], &mut terms)?;
    let sum: usize = terms.iter().sum();
    println!("joined as rank {} of {}, sum {sum}", rest.rank(), rest.size());
    Ok(())
}

fn device(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    println!("local rank {} has device {:?}", world.local_rank(), world.device());
    Ok(())
}

/// Joins, closes the world, and joins again.
fn twice(_: &[String]) -> Outcome {
    sum(&[]).and_then(|()| sum(&[]))
}

/// `join-after-crash MARKER`: the first world loses its last rank, which leaves the marker.
fn after_crash(args: &[String]) -> Outcome {
    if std::fs::exists(&args[0])? {
        return sum(&[]);
    }
    let world = distworld::init()?;
    // The others may already hear of the crash here, and must not use up a restart of their own.
    let _ = world.barrier();
    if world.rank() + 1 == world.size() {
        std::fs::write(&args[0], "")?;
        std::process::exit(1);
    }
    loop {
        std::thread::park();
    }
}

/// `join-without RANK`: that rank stays away until it is killed, or for a while.
fn without(args: &[String]) -> Outcome {
    if contract()?.rank == args[0].parse::<usize>()? {
        std::thread::sleep(Duration::from_secs(40));
        return Ok(());
    }
    sum(&[])
}

/// Runs the exchange's conformance suite on the launcher's own exchange.
fn conformance(_: &[String]) -> Outcome {
    let mut exchange = exchange()?;
    dist_rdzv::conformance::check_exchange(&mut *exchange);
    println!("rank {} of {} conforms", exchange.rank(), exchange.size());
    Ok(())
}

/// Fills the store as a join would, and keeps it until it is killed.
fn hold(_: &[String]) -> Outcome {
    let mut exchange = exchange()?;
    for _ in 0..4 {
        exchange.all_gather(b"stale", Instant::now() + Settings::DEFAULT_INIT_TIMEOUT)?;
    }
    println!("holding");
    loop {
        std::thread::park();
    }
}

fn exchange() -> Result<Box<dyn dist_rdzv::Exchange>, Box<dyn std::error::Error>> {
    let settings = Settings::from_vars(&Vars::from_process())?;
    let deadline = Instant::now() + settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT);
    let warn = |warning| eprintln!("warning: {warning}");
    Ok(dist_rdzv::join(&contract()?, settings.key.as_ref(), deadline, warn)?)
}
