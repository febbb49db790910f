//! Programs whose ranks wait for each other, and others that only seem to.

use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread, sleep};
use std::time::Duration;

use distworld::{ANY_SOURCE, ANY_TAG, AnyRequest, Communicator, Op, Request, Result, wait_some};

use crate::world::join;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("deadlocks", play), ("deadlocks-across", across)];

/// Longer than it takes to find a deadlock.
const LONG: Duration = Duration::from_secs(8);
/// No such message is sent before it has a receive.
const LARGE: usize = 4 << 20;

/// `deadlocks CASE`. A rank exits at its first error, which must not change the others' errors.
fn play(args: &[String]) -> Outcome {
    let world = join()?;
    println!("joined");
    let case = args[0].as_str();
    let outcome =
        stuck(&world, case).or_else(|| not_stuck(&world, case)).or_else(|| failing(&world, case));
    Ok(outcome.ok_or("no such case")??)
}

fn cue() {
    drop(std::io::stdin().read_line(&mut String::new()));
}

fn stuck(world: &Communicator, case: &str) -> Option<Result<()>> {
    let (rank, size, calls) = (world.rank(), world.size(), world.nonblocking());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let recv = |source: usize, tag: u32| world.recv_vec::<u8>(source, tag).map(drop);
    let attempt = |work: &dyn Fn() -> Result<()>| Some(work());
    match case {
        "cycle" => Some(recv(next, 0)),
        "after-traffic" => attempt(&|| {
            for len in [0, 8, 5000, 60_000, LARGE].repeat(8) {
                world.send_recv(&vec![0u8; len], next, 1, &mut vec![0u8; len], previous, 1)?;
            }
            recv(next, 0)
        }),
        "large-sends" => Some(world.send(&vec![0u8; LARGE], next, 3)),
        "synchronous-sends" => Some(world.with_synchronous_sends().send(&[0u8], next, 3)),
        "probes" => Some(world.probe(next, 0).map(drop)),
        "wildcards" => Some(world.recv_vec::<u8>(ANY_SOURCE, ANY_TAG).map(drop)),
        "wildcards-after-an-exit" if rank == 2 => Some(world.send(&[0u8], 0, 9)),
        "wildcards-after-an-exit" => Some(world.recv_vec::<u8>(ANY_SOURCE, 0).map(drop)),
        "wrong-tag" if rank == 0 => Some(world.send(&[0u8], 1, 7).and_then(|()| world.barrier())),
        "wrong-tag-then-exit" if rank == 0 => Some(world.send(&[0u8], 1, 7)),
        "wrong-tag" | "wrong-tag-then-exit" => Some(recv(0, 8)),
        "two-communicators" => attempt(&|| [world.clone(), world.duplicate()?][rank].barrier()),
        "large-sum" if rank == 1 => Some(recv(0, 0)),
        "large-sum" => Some(world.all_reduce(&mut vec![0u8; LARGE], Op::Sum)),
        "requests" if rank == 0 => Some(calls.barrier().wait()),
        "requests" => {
            Some(Request::wait_all([calls.recv_vec::<u8>(0, 0), calls.recv_vec(0, 1)]).map(drop))
        }
        "wait-any" => {
            let mut requests = vec![calls.recv_vec::<u8>(next, 0), calls.recv_vec(previous, 1)];
            Request::wait_any(&mut requests).map(|(_, result)| result.map(drop))
        }
        "wait-some" if rank == 0 => {
            let (sent, barrier, received) =
                (calls.send(vec![0u8], 1, 5), calls.barrier(), calls.recv_vec::<u8>(1, 0));
            wait_some::<&dyn AnyRequest>(&[&sent, &barrier, &received], 2, None);
            Some(received.wait().map(drop))
        }
        "wait-some" => Some(recv(0, 0)),
        "scopes" => {
            let mut buffer = [0u8];
            Some(world.scope(|scope| {
                if rank == 0 {
                    drop(scope.barrier())
                } else {
                    drop(scope.recv(&mut buffer, 0, 0))
                }
                Ok(())
            }))
        }
        "subgroups" => Some(world.subgroup(&[0, 1], rank as u32).map(drop)),
        "shrink" => attempt(&|| {
            let other = world.duplicate()?;
            if rank == 0 { other.shrink().map(drop) } else { recv(0, 0) }
        }),
        "two-threads" => thread::scope(|threads| {
            threads.spawn(|| recv(previous, 1));
            Some(recv(next, 0))
        }),
        "last-thread-ends" => {
            thread::spawn(|| sleep(Duration::from_secs(4)));
            Some(recv(next, 0))
        }
        // Ranks 0 and 1 are stuck, although each also waits for rank 2, which keeps sending to one.
        "some" if rank < 2 => {
            let (mut first, mut second) = ([0u8], [0u8]);
            Some(world.scope(|scope| {
                scope.recv(&mut first, 2, 0);
                scope.recv(&mut second, 1 - rank, 0);
                Ok(())
            }))
        }
        "some" => attempt(&|| loop {
            world.send(&[0u8], 0, 4)?;
            sleep(Duration::from_millis(20));
        }),
        _ => None,
    }
}

fn not_stuck(world: &Communicator, case: &str) -> Option<Result<()>> {
    let (rank, size, calls) = (world.rank(), world.size(), world.nonblocking());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let recv = |source: usize| world.recv_vec::<u8>(source, 0).map(drop);
    let send = |dest: usize| world.send(&[0u8], dest, 0);
    let by_thread = |before: fn()| {
        thread::scope(|threads| {
            let sender = threads.spawn(|| {
                before();
                send(previous)
            });
            recv(next).and(sender.join().expect("it does not panic"))
        })
    };
    Some(match (case, rank) {
        ("threads-send-later", _) => by_thread(|| sleep(LONG)),
        ("threads-send-on-cue", _) => by_thread(cue),
        // Rank 2 computes, and then ends a wait of rank 0 that could end in two ways.
        ("any-source" | "any-request", 2) => {
            sleep(LONG);
            send(0)
        }
        ("any-source", 0) => world.recv_vec::<u8>(ANY_SOURCE, 0).and_then(|_| send(1)),
        ("any-request", 0) => {
            let mut requests = vec![calls.recv_vec::<u8>(1, 0), calls.recv_vec(2, 0)];
            Request::wait_any(&mut requests)?.1.and_then(|_| send(1))
        }
        ("own-deadline", 0) => {
            assert!(world.with_timeout(LONG).recv_vec::<u8>(1, 0).is_err());
            send(1)
        }
        ("timed-wait", 0) => {
            assert!(!calls.recv_vec::<u8>(1, 0).wait_timeout(LONG));
            send(1)
        }
        ("event-loop", 0) => {
            let mut request = pin!(calls.recv_vec::<u8>(1, 0));
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            let mut poll = || request.as_mut().poll(&mut Context::from_waker(&waker));
            assert!(matches!(poll(), Poll::Pending));
            thread::park_timeout(LONG);
            send(1)
        }
        ("any-source" | "any-request" | "own-deadline" | "timed-wait" | "event-loop", _) => recv(0),
        _ => return None,
    })
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Jobs for a post-mortem. All ranks make one sum, and then rank 2 makes a send and goes its own way.
fn failing(world: &Communicator, case: &str) -> Option<Result<()>> {
    let (rank, sum) = (world.rank(), |len| world.all_reduce(&mut vec![1f32; len], Op::Sum));
    let last: &dyn Fn() -> Result<()> = match (case, rank) {
        ("leaves", 2) => &|| Ok(()),
        ("disagrees", 2) => &|| sum(5),
        ("gives-up", 2) => &|| std::process::exit(3),
        ("gives-up", _) => &|| loop {
            thread::park();
        },
        ("leaves" | "disagrees", _) => &|| sum(4),
        _ => return None,
    };
    let send = || if rank == 2 { world.send(&[0u8], 0, 6) } else { Ok(()) };
    let receive = || if rank == 0 { world.recv(&mut [0u8], 2, 6).map(drop) } else { Ok(()) };
    Some(sum(3).and_then(|()| send()).and_then(|()| receive()).and_then(|()| last()))
}

/// A parent and its child each receive from the other.
fn across(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        return Ok(parents.recv(&mut [0u8], 0, 2).map(drop)?);
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("deadlocks-across");
    let children = world.spawn(0, command, 1)?;
    let outcome = children.recv(&mut [0u8], 0, 1);
    children.children().map(|processes| processes.wait());
    Ok(outcome.map(drop)?)
}
