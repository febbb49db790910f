//! Scenarios that make calls and check their own results, on whatever layout they are started.
//!
//! Each ends by printing `checked on TRANSPORT`, so that a test knows what carried the data.

mod bits;
mod data;
mod memory;
mod program;
mod replay;
#[cfg(target_os = "linux")]
mod seccomp;

use dist_env::{Contract, Vars};
use distworld::{Communicator, Config, Op, Order};

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("calls-bits", |_| on_world(bits::reductions)),
    ("calls-buckets", |_| on_world(bits::buckets)),
    ("calls-program", |args| on_world(|world| program::run(world, args))),
    ("calls-replay", |args| on_world(|world| replay::run(world, args))),
    ("calls-traffic", |args| on_world(|world| traffic(world, args))),
    #[cfg(target_os = "linux")]
    ("calls-forbidden", forbidden),
    ("calls-memory", |_| memory::within_limit(memory::every_call)),
    ("calls-flood", |_| memory::within_limit(memory::flood)),
    ("calls-huge", |_| on_world(memory::beyond_31_bits)),
];

/// Joins and runs `body`. `PRETEND_HOSTS`, one digit a rank, makes hosts that need no root.
fn on_world(body: impl FnOnce(&Communicator) -> Outcome) -> Outcome {
    let (rank, hosts) = (own_rank()?, std::env::var("PRETEND_HOSTS").unwrap_or_default());
    let host = hosts.as_bytes().get(rank).map_or(0, |&digit| digit.into());
    let member = dist_spawn::attach_with(&Config::new(), &Vars::from_process(), |options| {
        options.pretend_host(host)
    })?;
    let world = member.ok_or("this process is no rank")?.communicator;
    body(&world)?;
    println!("checked on {}", world.transport());
    Ok(())
}

fn own_rank() -> Result<usize, Box<dyn std::error::Error>> {
    Ok(Contract::detect(&Vars::from_process())?.ok_or("this process is no rank")?.rank)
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
    if args[1..].contains(&own_rank()?.to_string()) {
        seccomp::forbid(&args[0])?;
    }
    on_world(bits::buckets)
}
