//! Times patterns of messages through the public API, with default settings.
//!
//! `xtask/peers/patterns.c` is this program's twin for MPI, with functions of the same names: change
//! them together. The arguments name the groups to run, and none means all. Rank 0 prints a line
//! for each pattern: its name, its parameter, and microseconds.
//!
//! Messages stay within pairs of ranks: 0 with 1, 2 with 3, and so on. Where they flow one way, the
//! even rank of a pair sends. Collectives span all ranks.

mod basic;
mod further;
mod timer;

use std::process::ExitCode;

use distworld::{Comm, Result};

/// The messages that a window has in flight, in each direction.
const WINDOW: usize = 64;
/// The messages or receives in a long queue.
const QUEUE: usize = 10_000;
/// Holds a window of the longest messages.
const BUFFER_BYTES: usize = WINDOW * (256 << 10);

type Group = fn(&Pair, &mut Buffers) -> Result<()>;

const GROUPS: [(&str, Group); 17] = [
    ("control", basic::control),
    ("window", basic::windows),
    ("halo", basic::halos),
    ("iallreduce", basic::iallreduce),
    ("rooted", basic::rooted),
    ("queues", basic::queues),
    ("comm", basic::communicators),
    ("faces", further::faces),
    ("ping_pong", further::ping_pongs),
    ("sendrecv", further::sendrecvs),
    ("window_sizes", further::window_sizes),
    ("polling", further::polling),
    ("wait_any", further::wait_any),
    ("reversed", further::reversed),
    ("any_source", further::any_source),
    ("idle", further::idle),
    ("owned", further::owned),
];

/// This rank's place in its pair.
struct Pair {
    world: Comm,
    peer: usize,
    is_sender: bool,
}

/// Memory that the patterns share, so that none of them times an allocation of its own data.
struct Buffers {
    source: Vec<u8>,
    destination: Vec<u8>,
    /// What collectives work on.
    numbers: Vec<f64>,
    /// One word for each message of a queue.
    words: Vec<i64>,
}

fn main() -> Result<ExitCode> {
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    let names = GROUPS.map(|(name, _)| name);
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("patterns: {unknown:?} is none of the groups: {}", names.join(", "));
        return Ok(ExitCode::FAILURE);
    }
    let world = distworld::init()?;
    if !world.size().is_multiple_of(2) {
        eprintln!("patterns: start an even number of ranks, as with `distworld run -n 2`");
        return Ok(ExitCode::FAILURE);
    }
    let pair = Pair { peer: world.rank() ^ 1, is_sender: world.rank().is_multiple_of(2), world };
    let mut buffers = Buffers {
        source: vec![1; BUFFER_BYTES],
        destination: vec![2; BUFFER_BYTES],
        numbers: vec![0.0; 8192],
        words: vec![0; QUEUE],
    };
    for (name, group) in GROUPS {
        if chosen.is_empty() || chosen.iter().any(|choice| choice == name) {
            group(&pair, &mut buffers)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
