//! The one program that multi-process tests run as a rank: `rank SCENARIO ARGS`.
//!
//! One program rather than many, because each link costs seconds. A topic is a
//! module with a `SCENARIOS` table, listed in `TOPICS`.

use std::process::ExitCode;

mod backends;
mod basic;
mod calls;
mod comm_spawn;
mod data;
mod deadlocks;
mod faults;
mod growing;
#[cfg(target_os = "linux")]
mod guest;
mod init;
mod joining;
mod networks;
mod rdma;
mod shrink;
mod soak;
mod supervised;
mod world;

/// What a scenario returns. An error is reported with its fields, and the exit code is 1.
type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A scenario's name, and its code, which gets the arguments after the name.
type Scenario = (&'static str, fn(&[String]) -> Outcome);

#[rustfmt::skip]
const TOPICS: &[&[Scenario]] = &[
    backends::SCENARIOS,
    basic::SCENARIOS,
    init::SCENARIOS,
    calls::SCENARIOS,
    comm_spawn::SCENARIOS,
    deadlocks::SCENARIOS,
    faults::SCENARIOS,
    growing::SCENARIOS,
    #[cfg(target_os = "linux")]
    guest::SCENARIOS,
    joining::SCENARIOS,
    networks::SCENARIOS,
    rdma::SCENARIOS,
    shrink::SCENARIOS,
    soak::SCENARIOS,
    supervised::SCENARIOS,
];

fn main() -> ExitCode {
    let args: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let name = args.first().map_or("", String::as_str);
    let mut matching = TOPICS.iter().copied().flatten().filter(|(known, _)| *known == name);
    let outcome = match (matching.next(), matching.next()) {
        (Some((_, scenario)), None) => scenario(&args[1..]),
        (Some(_), Some(_)) => Err(format!("two scenarios are named {name:?}").into()),
        (None, _) => Err(format!("no scenario is named {name:?}").into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    dist_tests::errors::report(&*error);
    ExitCode::FAILURE
}
