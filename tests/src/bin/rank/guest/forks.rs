//! Ranks that fork with no exec.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::process::{Command, ExitStatus};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dist_rdzv::{Access, Store, TcpServer};
use dist_tests::eventually;
use distworld::{ANY_SOURCE, Communicator, ErrorKind, NULL_PEER, Op, Request, Result, Shards};

use super::conclude;
use crate::Outcome;
use crate::faults::checked_sum;

/// Returns the child's pid in the parent, and `None` in the child.
fn fork() -> Option<i32> {
    // SAFETY: the child needs the allocator, which the C library keeps usable, and distworld, whose
    // promise to do the same is what is tested.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork");
    (pid > 0).then_some(pid)
}

/// Ends a child after `work`, by `exit`, so that the library's exit hooks run.
fn finish_child(work: impl FnOnce()) -> ! {
    std::process::exit(i32::from(panic::catch_unwind(AssertUnwindSafe(work)).is_err()))
}

fn start_child(work: impl FnOnce()) -> i32 {
    fork().unwrap_or_else(|| finish_child(work))
}

fn reap(pid: i32) -> ExitStatus {
    let mut status = -1;
    // SAFETY: the call writes one int.
    unsafe { libc::waitpid(pid, &mut status, 0) };
    ExitStatus::from_raw(status)
}

#[track_caller]
fn assert_succeeds(pid: i32) {
    let status = reap(pid);
    assert!(status.success(), "the child ended with {status}");
}

#[track_caller]
fn assert_forked<T>(result: Result<T>) {
    let error = result.err().expect("the call should fail in a forked child");
    assert!(matches!(error.kind(), ErrorKind::Forked), "{error}");
    assert!(error.to_string().contains("forked from a rank"), "{error}");
}

fn sockets() -> BTreeSet<String> {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = targets.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.map(|it| it.display().to_string()).filter(|it| it.starts_with("socket:")).collect()
}

fn neighbours(world: &Communicator) -> (usize, usize) {
    ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size())
}

fn assert_every_call_fails(world: &Communicator) {
    let (rank, size, calls) = (world.rank(), world.size(), world.nonblocking());
    assert_forked(world.health());
    assert_forked(world.all_reduce(&mut [1000u64], Op::Sum));
    assert_forked(world.all_reduce(&mut vec![1.0f32; 1 << 16], Op::Mean));
    assert_forked(world.barrier());
    assert_forked(world.broadcast_vec(&mut vec![1u8], 0));
    assert_forked(world.all_to_all(&vec![1u8; size], &mut vec![0; size]));
    assert_forked(
        world.shard_reducer::<u8, _>(Shards::new(8).unwrap(), Op::Sum).all_reduce(&mut [0]),
    );
    assert_forked(world.allocate::<u8>(1));
    assert_forked(world.send(&[1u8], rank, 0));
    assert_forked(world.send(&[1u8], NULL_PEER, 0));
    assert_forked(world.recv(&mut [0u8], ANY_SOURCE, 0));
    assert_forked(world.send_recv(&[1u8], 0, 0, &mut [0u8], 0, 0));
    assert_forked(world.try_probe(ANY_SOURCE, 0));
    assert_forked(world.probe_matched(ANY_SOURCE, 0));
    assert_forked(calls.all_reduce(vec![1u8], Op::Sum).wait());
    assert_forked(calls.send(vec![1u8], rank, 0).wait());
    assert_forked(calls.recv_vec::<u8>(rank, 0).wait());
    assert_forked(world.scope(|scope| Ok(scope.barrier().test())));
    assert_forked(world.duplicate());
    assert_forked(world.subgroup(&[rank], 0));
    assert_forked(world.shrink());
    world.revoke("a child cannot");
    world.close();
}

/// A loader's worker, which tries everything with what it has inherited, and then drops it all.
pub fn worker(_: &[String]) -> Outcome {
    let before = sockets();
    let world = distworld::init()?;
    let ((left, right), calls) = (neighbours(&world), world.nonblocking());
    let mut shared = world.allocate::<u32>(1000)?;
    shared.fill(7);
    world.send(&[5u8], right, 1)?;
    let message = world.probe_matched(left, 1)?;
    let receives = [2, 3, 4].map(|tag| calls.recv_vec::<u8>(left, tag));
    // The other ranks join these sums only after their own forks.
    let start_sums = || [(); 3].map(|()| calls.all_reduce(vec![1u64; 100_000], Op::Sum));
    let sums = (world.rank() == 0).then(start_sums);

    let Some(child) = fork() else {
        finish_child(move || {
            assert_eq!(sockets(), before);
            assert_forked(distworld::init());
            assert!(distworld::default_group().is_none());
            assert_every_call_fails(&world);
            assert_forked(world.spawn(0, Command::new("true"), 1));
            assert_forked(world.device_comm());
            assert_eq!(distworld::wait_some(&receives, 3, None), [0, 1, 2]);
            let [waited, awaited, dropped] = receives;
            assert!(waited.test() && waited.wait_timeout(Duration::MAX));
            assert_forked(waited.cancel());
            let Poll::Ready(result) = pin!(awaited).poll(&mut Context::from_waker(Waker::noop()))
            else {
                panic!("an inherited request is pending");
            };
            assert_forked(result);
            if let Some([running, queued, _dropped]) = sums {
                assert_forked(running.wait());
                queued.discard();
            }
            assert_eq!(shared[999], 7);
            shared[0] = 8;
            assert_eq!((shared[0], shared[999]), (8, 7));
            assert_succeeds(start_child(|| assert_every_call_fails(&world)));

            // As a daemon does, it closes all that it has inherited, and its own files take the numbers.
            // SAFETY: only the library owns these descriptors.
            (3..256).for_each(|number| _ = unsafe { libc::close(number) });
            let files: Vec<File> = (3..256).map(|_| tempfile::tempfile().unwrap()).collect();
            drop((dropped, message, shared, calls, world));
            assert_forked(distworld::init());
            let assert_intact = |mut file: &File| {
                let (number, mut text) = (file.as_raw_fd().to_string(), String::new());
                file.rewind().and_then(|()| file.write_all(number.as_bytes())).unwrap();
                file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
                assert_eq!(text, number);
            };
            assert_succeeds(start_child(|| files.iter().for_each(assert_intact)));
            files.iter().for_each(assert_intact);
        })
    };
    assert_succeeds(child);

    for sum in Request::wait_all(sums.unwrap_or_else(start_sums))? {
        assert!(sum.iter().all(|&sum| sum == world.size() as u64));
    }
    let mut first = [0u8];
    message.recv(&mut first)?;
    (2..5).try_for_each(|tag| world.send(&[tag as u8], right, tag))?;
    let rest: Vec<_> = Request::wait_all(receives)?.iter().map(|(data, _)| data[0]).collect();
    assert_eq!((first, rest, shared[0]), ([5], vec![2, 3, 4], 7));
    conclude(&world)
}

/// The child leaves a scope whose receive only the parent can complete.
pub fn inside_scope(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    let ((left, right), mut halo, mut is_child) = (neighbours(&world), [0u8], false);
    let result = world.scope(|scope| {
        scope.recv(&mut halo, left, 0);
        match fork() {
            Some(child) => assert_succeeds(child),
            None => is_child = true,
        }
        scope.barrier().wait()?;
        scope.send([9u8], right, 0);
        Ok(())
    });
    if is_child {
        finish_child(|| assert_forked(result));
    }
    assert_eq!((result?, halo), ((), [9]));
    conclude(&world)
}

/// An operator forks, and its child returns into the call.
pub fn inside_operator(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    let add = |left: u64, right: u64| match fork() {
        Some(child) => {
            assert!(!reap(child).success());
            left + right
        }
        None => 1000,
    };
    let mut sum = [1u64];
    world.all_reduce(&mut sum, add)?;
    assert_eq!(sum, [world.size() as u64]);
    conclude(&world)
}

/// `guest-storm SEED`: one thread forks at random moments, while others compute and form communicators.
pub fn storm(args: &[String]) -> Outcome {
    let before = sockets();
    let world = distworld::init()?;
    let (left, right) = neighbours(&world);
    let mut random = fastrand::Rng::with_seed(args[0].parse::<u64>()? + world.rank() as u64);
    let (messages, is_done) = (world.duplicate()?, AtomicBool::new(false));
    let never_sent = world.nonblocking().recv_vec::<u8>(left, 99);
    let all_done = |comm: &Communicator| comm.all(is_done.load(Ordering::Relaxed));
    // Rust's own `exit` can hang in a child that was forked while a thread started.
    let started = Barrier::new(3);
    let reduce = || -> Result<()> {
        started.wait();
        for round in 0.. {
            let pending = world.nonblocking().all_reduce(vec![1u32; 50_000], Op::Sum);
            checked_sum(&world, 1 << (round % 16), round)?;
            let split = world.duplicate()?;
            checked_sum(&split, 3, round)?;
            assert!(pending.wait()?.iter().all(|&sum| sum == world.size() as u32));
            assert_eq!(distworld::init()?.size(), world.size());
            if all_done(&world)? {
                break;
            }
        }
        Ok(())
    };
    let exchange = || -> Result<()> {
        started.wait();
        for round in 0usize.. {
            let (sent, mut received) = (vec![round; 1 << (round % 15)], vec![0; 1 << (round % 15)]);
            messages.scope(|scope| {
                scope.recv(&mut received, left, 0);
                scope.send(&sent, right, 0);
                Ok(())
            })?;
            assert!(received == sent);
            if round % 16 == 0 && all_done(&messages)? {
                break;
            }
        }
        Ok(())
    };
    std::thread::scope(|threads| {
        let workers = [threads.spawn(reduce), threads.spawn(exchange)];
        started.wait();
        let forks = panic::catch_unwind(AssertUnwindSafe(|| {
            for round in 0..100 {
                let mut command = Command::new("true");
                if round % 10 == 9 {
                    // SAFETY: the hook does nothing. It makes `Command` use a real fork.
                    unsafe { command.pre_exec(|| Ok(())) };
                }
                if round % 10 >= 8 {
                    assert!(command.status().unwrap().success());
                }
                assert_succeeds(start_child(|| {
                    assert_eq!(sockets(), before);
                    assert_forked(distworld::init());
                    assert!(never_sent.test());
                    assert_every_call_fails(&world);
                    assert_every_call_fails(&messages);
                }));
                std::thread::sleep(Duration::from_micros(random.u64(..3000)));
            }
        }));
        is_done.store(true, Ordering::Relaxed);
        forks.unwrap_or_else(|payload| panic::resume_unwind(payload));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    assert!(never_sent.cancel()?.is_none());
    conclude(&world)
}

fn start_idle_worker() {
    let worker = start_child(|| std::thread::sleep(Duration::from_secs(120)));
    println!("forked worker {worker}");
}

/// The last rank forks a worker that outlives it, and waits to be killed. The others wait for it.
pub fn idle_worker(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    checked_sum(&world, 1000, 0)?;
    if world.rank() + 1 == world.size() {
        start_idle_worker();
        std::thread::sleep(Duration::from_secs(120));
    }
    Ok(checked_sum(&world, 1000, 1)?)
}

/// Spawns a child, forks one worker that tries to end that child and one that stays, and waits to be killed.
pub fn spawner(_: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parent) = world.parent() {
        parent.barrier()?;
        println!("spawned child {}", std::process::id());
    } else {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("guest-spawner");
        let spawned = world.spawn(0, command, 1)?;
        let Some(worker) = fork() else {
            finish_child(move || {
                let children = spawned.children().unwrap();
                children.kill();
                assert!(children.wait().is_empty());
                assert_forked(spawned.barrier());
                assert_forked(spawned.merge(false));
            })
        };
        assert_succeeds(worker);
        spawned.barrier()?;
        start_idle_worker();
        std::mem::forget(spawned);
    }
    std::thread::sleep(Duration::from_secs(120));
    Ok(())
}

/// `guest-fork-ranks ADDRESS`: a process that is no rank, though it was one, forks two that join.
pub fn fork_ranks(args: &[String]) -> Outcome {
    let alone = distworld::init()?;
    assert_succeeds(start_child(|| {
        // A world of one shares nothing, so a daemon keeps it.
        checked_sum(&alone, 1000, 0).unwrap();
        checked_sum(&distworld::init().unwrap().duplicate().unwrap(), 1000, 0).unwrap();
    }));
    drop(alone);
    let join = |rank: usize| {
        for (name, value) in dist_tests::joining::rank_vars(rank, 2, &args[0]) {
            // SAFETY: a forked child has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        let world = distworld::init().unwrap();
        checked_sum(&world, 1000, 0).unwrap();
        assert_succeeds(start_child(|| assert_every_call_fails(&world)));
        conclude(&world).unwrap();
    };
    [0, 1].map(|rank| start_child(|| join(rank))).into_iter().for_each(assert_succeeds);
    Ok(())
}

/// Rank 0 forks while another of its threads serves the store, and waits there for the other ranks.
pub fn during_init(_: &[String]) -> Outcome {
    let before = sockets();
    let joining = std::thread::spawn(distworld::init);
    if crate::world::contract()?.rank == 0 {
        eventually("the store has a client", || sockets().len() >= before.len() + 3);
        assert_succeeds(start_child(|| {
            assert_eq!(sockets(), before);
            assert_forked(distworld::init());
        }));
        println!("has forked");
    }
    conclude(&*joining.join().expect("it does not panic")?)
}

/// A process that serves a store forks. The child can use neither end, but can connect by itself.
pub fn with_store(_: &[String]) -> Outcome {
    let (before, deadline) = (sockets(), Instant::now() + Duration::from_secs(50));
    let server = TcpServer::bind("127.0.0.1:0".parse()?, Access::job("guest", None))?;
    let mut client = server.connect(deadline)?;
    let Some(child) = fork() else {
        finish_child(move || {
            assert_eq!(sockets(), before);
            let error = client.add("visits", 100, deadline).unwrap_err();
            assert!(error.to_string().contains("forked child"), "{error}");
            server.connect(deadline).unwrap().add("visits", 1, deadline).unwrap();
            drop((client, server));
        })
    };
    assert_succeeds(child);
    assert_eq!(client.add("visits", 1, deadline)?, 2);
    Ok(())
}
