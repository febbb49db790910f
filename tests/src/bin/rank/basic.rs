//! Scenarios that join no world.

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("exit", exit), ("idle", idle)];

/// `exit CODE`
fn exit(args: &[String]) -> Outcome {
    std::process::exit(args[0].parse()?)
}

/// Prints `ready PID` and sleeps until it is killed.
fn idle(_: &[String]) -> Outcome {
    println!("ready {}", std::process::id());
    loop {
        std::thread::park();
    }
}
