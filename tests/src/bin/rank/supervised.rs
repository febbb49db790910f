//! Scenarios that give the supervisor something to handle: faults, signals and terminals.

use std::io::{BufRead, IsTerminal};
use std::process::Command;
use std::time::Duration;

use signal_hook::consts::*;

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("supervised-fault", fault),
    ("supervised-backtrace", backtrace),
    ("supervised-second-loss", second_loss),
    ("supervised-signals", signals),
    ("supervised-terminal", terminal),
    ("supervised-stuck", stuck),
];

/// `supervised-fault HOW`: rank 2 goes wrong in that way, and the others fail in a barrier.
fn fault(args: &[String]) -> Outcome {
    /// Makes the culprit the last to exit.
    struct SlowExit;
    impl Drop for SlowExit {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(700));
        }
    }

    let is_culprit = std::env::var("DIST_RANK")? == "2";
    let _slow = is_culprit.then(|| SlowExit);
    if is_culprit && args[0] == "absent" {
        std::process::exit(0);
    }
    let world = distworld::init()?;
    world.barrier()?;
    match args[0].as_str() {
        _ if !is_culprit => Ok(world.barrier()?),
        "panic" => panic!("the loss is NaN"),
        "error" => Err("the disk is full".into()),
        "leave" => std::process::exit(0),
        "kill" => Ok(signal_hook::low_level::raise(SIGKILL)?),
        "stop" => Ok(signal_hook::low_level::raise(SIGSTOP)?),
        other => Err(format!("no fault is named {other}").into()),
    }
}

/// `supervised-backtrace anyhow|panic`: fails far down the stack, and prints as a `main` would.
fn backtrace(args: &[String]) -> Outcome {
    #[inline(never)]
    fn descend(depth: usize, panics: bool) -> anyhow::Result<()> {
        match depth {
            0 if panics => panic!("the loss is NaN"),
            0 => Err(anyhow::anyhow!("the loss is NaN").context("step 7 failed")),
            _ => std::hint::black_box(descend(depth - 1, panics)),
        }
    }
    let _ = std::process::Termination::report(descend(60, args[0] == "panic"));
    std::process::exit(1)
}

/// `supervised-second-loss HOW`: rank 0 is killed and the others shrink. Then rank 1 is killed or
/// fails, and so do the rest in a barrier. With `unseen` after `HOW`, the supervisor is stopped first.
fn second_loss(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let first = world.barrier();
    if world.rank() == 0 {
        if args.get(1).is_some_and(|word| word == "unseen") {
            let supervisor = std::os::unix::process::parent_id();
            dist_tests::send_signal(supervisor, dist_tests::Signal::STOP);
            dist_tests::eventually("it has stopped", || dist_tests::is_stopped(supervisor));
        }
        signal_hook::low_level::raise(SIGKILL)?;
    }
    assert!(first.and_then(|()| world.barrier()).is_err());
    let survivors = world.shrink()?;
    survivors.barrier()?;
    match args[0].as_str() {
        _ if world.rank() > 1 => Ok(survivors.barrier()?),
        "kill" => Ok(signal_hook::low_level::raise(SIGKILL)?),
        _ => Err("the disk is full".into()),
    }
}

/// Prints `ready PID`, then each signal. Exits with 0 at the one named by the argument.
fn signals(args: &[String]) -> Outcome {
    let rank = std::env::var("DIST_RANK")?;
    let mut signals =
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2])?;
    println!("ready {}", std::process::id());
    for signal in &mut signals {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("?");
        println!("rank {rank} got {name}");
        if args.first().is_some_and(|last| last == name) {
            break;
        }
    }
    Ok(())
}

/// Says which streams are terminals, and echoes one line of input.
fn terminal(_: &[String]) -> Outcome {
    let rank = std::env::var("DIST_RANK")?;
    let (input, errors) = (std::io::stdin().is_terminal(), std::io::stderr().is_terminal());
    println!("rank {rank}: terminal input {input}, errors {errors}");
    let line = std::io::stdin().lock().lines().next().transpose()?;
    println!("rank {rank} read {line:?}");
    Ok(())
}

/// Prints `ready PID`. Then rank 1 sleeps, and the others wait for it in a barrier. With the
/// argument `parent`, rank 0 first spawns two children that do the same, and prints `root PID`.
fn stuck(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let mut child = Command::new(std::env::current_exe()?);
    child.arg("supervised-stuck");
    let children = (args == ["parent"]).then(|| world.spawn(0, child, 2)).transpose()?;
    if children.is_some() && world.rank() == 0 {
        println!("root {}", std::process::id());
    }
    println!("ready {}", std::process::id());
    if world.rank() == 1 {
        std::thread::sleep(Duration::MAX);
    }
    Ok(world.barrier()?)
}
