//! Scenarios that make calls and check their own results, on whatever layout they are started.
//!
//! Each ends by printing `checked on TRANSPORT`, so that a test knows what carried the data.

mod bits;
mod memory;
mod program;
mod replay;
#[cfg(target_os = "linux")]
mod seccomp;
mod unfinished;

use distworld::{Communicator, Op, Order};

use crate::world::join;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("calls-bits", |_| on_world(bits::reductions)),
    ("calls-buckets", |_| on_world(bits::buckets)),
    ("calls-allocate", |_| on_world(allocate)),
    ("calls-program", |args| on_world(|world| program::run(world, args))),
    ("calls-replay", |args| on_world(|world| replay::run(world, args))),
    ("calls-traffic", |args| on_world(|world| traffic(world, args))),
    #[cfg(target_os = "linux")]
    ("calls-forbidden", forbidden),
    ("calls-memory", |_| memory::within_limit(memory::every_call)),
    ("calls-flood", |_| memory::within_limit(memory::flood)),
    ("calls-huge", |_| on_world(memory::beyond_31_bits)),
    ("calls-unfinished", |args| unfinished::run(&join()?, args)),
];

fn on_world(body: impl FnOnce(&Communicator) -> Outcome) -> Outcome {
    let world = join()?;
    body(&world)?;
    println!("checked on {}", world.transport());
    Ok(())
}

/// Sums in a small shared buffer and in one of 4 MB, on the world and on a duplicate.
fn allocate(world: &Communicator) -> Outcome {
    for comm in [world, &world.duplicate()?] {
        for len in [1000, 1_000_000, 1000] {
            let mut buffer = comm.allocate::<u32>(len)?;
            buffer.fill(1);
            comm.all_reduce(&mut buffer, Op::Sum)?;
            assert!(buffer.iter().all(|&sum| sum as usize == comm.size()));
        }
    }
    Ok(())
}

/// `calls-traffic CALL BYTES`: one call on a buffer of that size, and nothing else.
fn traffic(world: &Communicator, args: &[String]) -> Outcome {
    let mut data = vec![1.0f32; args[1].parse::<usize>()? / 4];
    let part = data[..data.len() / world.size()].to_vec();
    let mut expected = world.size() as f32;
    match &*args[0] {
        "all_reduce" => world.all_reduce(&mut data, Op::Sum)?,
        "any_order" => world.with_order(Order::Any).all_reduce(&mut data, Op::Sum)?,
        "broadcast" => world.broadcast(&mut data, 0).map(|()| expected = 1.0)?,
        "all_gather" => world.all_gather(&part, &mut data).map(|()| expected = 1.0)?,
        other => return Err(format!("no call is named {other:?}").into()),
    }
    assert_eq!(data.last(), Some(&expected));
    Ok(())
}

/// `calls-forbidden SYSTEM_CALL RANK...`: those ranks may not make that call, as in a container.
#[cfg(target_os = "linux")]
fn forbidden(args: &[String]) -> Outcome {
    if args[1..].contains(&crate::world::contract()?.rank.to_string()) {
        seccomp::forbid(&args[0])?;
    }
    on_world(|world| bits::buckets(world).and_then(|()| long_exchanges(world)))
}

/// Long messages that cross, which a rank reads out of its peer's memory where it may. The last one
/// is the rank's last call, so its peer may be gone before the send is known to be over.
#[cfg(target_os = "linux")]
fn long_exchanges(world: &Communicator) -> Outcome {
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [10_000, 100_000, 1_000_000] {
        let message =
            |from: usize| (0..len).map(|at| (at * size + from) as u32).collect::<Vec<_>>();
        let mut got = vec![0; len];
        world.send_recv(&message(rank), next, 0, &mut got, previous, 0)?;
        assert!(got == message(previous));
    }
    Ok(())
}
