//! Ranks that fail. Rank 1 is always the one at fault.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::time::Duration;

use dist_tests::{Signal, send_signal};
use distworld::device::cudarc::driver::{CudaSlice, sys};
use distworld::device::{DeviceComm, DeviceOptions};
use distworld::{ErrorKind, Op, Order};

use super::{Rank, Result, delay};

impl Rank {
    /// After `outcome`, which must be an error: every later call repeats it, and the stream runs on.
    pub(super) fn stays_failed(&self, outcome: distworld::Result<()>) -> Result {
        let error = outcome.expect_err("the calls should have failed");
        let mut data = self.stream.alloc_zeros::<f32>(4)?;
        let later = [self.gpus.all_reduce(&mut data, Op::Sum, &self.stream), self.gpus.wait()];
        for again in later {
            assert_eq!(again.unwrap_err().kind().to_string(), error.kind().to_string());
        }
        self.stream.synchronize()?;
        Err(error.into())
    }

    /// Rank 1's `data` goes from each rank to the next, and ends at rank 0.
    fn pass_along(&self, data: &mut CudaSlice<u32>) -> distworld::Result<()> {
        let Self { gpus, stream, rank, size, .. } = self;
        if *rank != 1 {
            gpus.recv(data, (rank + size - 1) % size, stream)?;
        }
        if *rank != 0 {
            gpus.send(data, (rank + 1) % size, stream)?;
        }
        Ok(())
    }
}

/// One step of each kind, for a script to spoil: NCCL's reduction, ours, and a group.
pub fn steps(me: &Rank) -> Result {
    let Rank { gpus, stream, rank, size, .. } = me;
    let (mut data, mut other) = (stream.clone_htod(&[1.0f32; 8])?, stream.alloc_zeros::<f32>(8)?);
    let mut steps = || {
        gpus.with_order(Order::Any).all_reduce(&mut data, Op::Sum, stream)?;
        gpus.all_reduce(&mut data, Op::Sum, stream)?;
        let ring = gpus.transfers(stream).send(&data, (rank + 1) % size);
        ring.recv(&mut other, (rank + size - 1) % size).submit()?;
        // Every rank needs every other here, so all see a fault of any step.
        gpus.broadcast(&mut other, 0, stream)?;
        gpus.wait()
    };
    if let outcome @ Err(_) = steps() {
        // A fault of the GPUs leaves the host's world alone.
        me.world.barrier()?;
        return me.stays_failed(outcome);
    }
    assert_eq!(stream.clone_dtoh(&other)?, [(size * size) as f32; 8]);
    Ok(())
}

/// Keeps a communicator that a script has made fail, until its scratch is free again.
pub fn linger(me: &Rank) -> Result {
    let free = || me.stream.context().mem_get_info().map(|(free, _)| free);
    let before = free()?;
    steps(me).expect_err("the steps should have failed");
    while free()? <= before {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Rank 1 ends straight after its call, which rank 0 makes late.
pub fn unwaited(me: Rank, how: &str) -> Result {
    let mut data = me.stream.clone_htod(&[1.0f32; 1000])?;
    me.gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
    if me.rank == 0 {
        std::thread::sleep(Duration::from_millis(300));
    }
    me.gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
    if me.rank == 0 {
        me.gpus.wait()?;
        assert_eq!(me.stream.clone_dtoh(&data)?, [4.0; 1000]);
    } else if how == "exit" {
        println!("finished");
        std::process::exit(0);
    }
    Ok(())
}

/// Every rank exits as soon as its own wait is over. Rank 0's stream is late.
pub fn hasty(me: &Rank, last: &str) -> Result {
    let Rank { gpus, stream, rank, size, .. } = me;
    let (mut data, mut other) = (stream.clone_htod(&[*rank as u32])?, stream.alloc_zeros(1)?);
    if *rank == 0 {
        delay(stream)?;
    }
    let expected = match last {
        "collective" => {
            gpus.broadcast(&mut data, 1, stream)?;
            1
        }
        "ring" => {
            for _ in 0..5 * size {
                let ring = gpus.transfers(stream).send(&data, (rank + 1) % size);
                ring.recv(&mut other, (rank + size - 1) % size).submit()?;
                std::mem::swap(&mut data, &mut other);
            }
            *rank
        }
        "chain" => {
            me.pass_along(&mut data)?;
            1
        }
        _ => panic!("no call is {last:?}"),
    };
    gpus.wait()?;
    assert_eq!(stream.clone_dtoh(&data)?, [expected as u32]);
    println!("finished");
    std::process::exit(0);
}

/// A script makes rank 1's NCCL abandon the call, which then ends on the other ranks with no error.
pub fn stale(me: &Rank, what: &str) -> Result {
    let mut data = me.stream.clone_htod(&[7u32])?;
    me.world.barrier()?;
    let made = match what {
        "collective" => me.gpus.all_reduce(&mut data, Op::Max, &me.stream),
        "chain" => me.pass_along(&mut data),
        _ => panic!("no call is {what:?}"),
    };
    println!("holds {:x?}", me.stream.clone_dtoh(&data)?);
    me.stays_failed(made.and_then(|()| me.gpus.wait()))
}

pub fn lose(me: Rank, how: &str) -> Result {
    static RELEASE: OnceLock<()> = OnceLock::new();
    unsafe extern "C" fn hang(_: *mut c_void) {
        RELEASE.wait();
    }

    let mut data = me.stream.clone_htod(&[1.0f32; 1000])?;
    me.gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
    me.gpus.wait()?;
    // All have seen that call succeed before anything goes wrong.
    me.world.barrier()?;
    if me.rank != 1 {
        let outcome = if how == "leave-unsent" {
            me.gpus.recv(&mut data, 1, &me.stream)
        } else {
            me.gpus.all_reduce(&mut data, Op::Sum, &me.stream)
        };
        // Nothing of ours runs on this thread here, so only the watchdog can end the wait.
        me.stream.synchronize()?;
        let failed = me.stays_failed(outcome.and_then(|()| me.gpus.wait()));
        return if how == "kill" { go_on(&me).and(failed) } else { failed };
    }
    std::thread::sleep(Duration::from_millis(200));
    match how {
        "kill" => send_signal(std::process::id(), Signal::KILL),
        "stop" => send_signal(std::process::id(), Signal::STOP),
        "panic" => panic!("on purpose"),
        "leave" | "leave-unsent" => {}
        "skip" => {
            while me.gpus.test()? {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        "stream" => {
            // SAFETY: the stream is live, and `hang` makes no call to CUDA.
            unsafe {
                sys::cuLaunchHostFunc(me.stream.cu_stream(), Some(hang), std::ptr::null_mut())
            }
            .result()?;
            let outcome =
                me.gpus.all_reduce(&mut data, Op::Sum, &me.stream).and_then(|()| me.gpus.wait());
            RELEASE.get_or_init(|| ());
            return me.stays_failed(outcome);
        }
        _ => panic!("no rank is lost by {how:?}"),
    }
    Ok(())
}

/// The survivors form a new communicator on the same GPUs.
pub(super) fn go_on(me: &Rank) -> Result {
    let gpus = me.world.shrink()?.device_comm()?;
    let mut data = me.stream.clone_htod(&[1.0f32; 1000])?;
    gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
    gpus.wait()?;
    assert_eq!(me.stream.clone_dtoh(&data)?, [(me.size - 1) as f32; 1000]);
    Ok(())
}

pub fn mismatch(me: &Rank, what: &str) -> Result {
    let Rank { gpus, stream, .. } = me;
    let (mut data, mut integers) =
        (stream.alloc_zeros::<f32>(1000)?, stream.alloc_zeros::<i32>(1000)?);
    // A late rank hears of the mismatch before its own call tells it which side it is on.
    let (what, late) = what.split_once("-late-").map_or((what, None), |(a, b)| (a, b.parse().ok()));
    if what == "deep" {
        // Rank 1's calls come in a rush, so that the fault is inside a round of the audit.
        std::thread::sleep(Duration::from_millis(if me.rank == 1 { 200 } else { 0 }));
        (0..100).try_for_each(|_| gpus.all_reduce(&mut data.slice_mut(..0), Op::Sum, stream))?;
    }
    if late == Some(me.rank) {
        std::thread::sleep(Duration::from_millis(500));
    }
    let made = match (what, me.rank) {
        ("count" | "deep" | "unwaited", 1) => {
            gpus.all_reduce(&mut data.slice_mut(..998), Op::Sum, stream)
        }
        ("type", 1) => gpus.all_reduce(&mut integers, Op::Sum, stream),
        ("op", 1) => gpus.all_reduce(&mut data, Op::Max, stream),
        ("order", 1) => gpus.with_order(Order::Any).all_reduce(&mut data, Op::Sum, stream),
        ("call", 1) => gpus.broadcast(&mut data, 0, stream),
        ("split", 1) => gpus.split(Some(0), 0).map(drop),
        ("refused", 1) => {
            gpus.all_reduce(&mut data, Op::BitOr, stream).unwrap_err();
            gpus.all_reduce(&mut data, Op::Sum, stream)
        }
        ("message" | "message-type", 0) => gpus.send(&data, 1, stream),
        ("message", 1) => gpus.recv(&mut data.slice_mut(..998), 0, stream),
        ("message-type", 1) => gpus.recv(&mut integers, 0, stream),
        ("stray", 1) => gpus.send(&data, 0, stream),
        _ => gpus.all_reduce(&mut data, Op::Sum, stream),
    };
    if what == "unwaited" {
        return Ok(());
    }
    me.stays_failed(made.and_then(|()| gpus.wait()))
}

/// Forming fails, and the program goes on with the host's world.
pub fn fall_back() -> Result {
    let world = distworld::init()?;
    let error = world.device_comm().expect_err("forming should have failed");
    let mut ranks = [1];
    world.all_reduce(&mut ranks, Op::Sum)?;
    assert_eq!(ranks, [world.size()]);
    Err(error.into())
}

/// Rank 1 never forms the device communicator.
pub fn absent() -> Result {
    let world = distworld::init()?;
    while world.rank() == 1 {
        world.health()?;
        std::thread::sleep(Duration::from_millis(10));
    }
    let options = DeviceOptions::default().timeout(Duration::from_secs(3));
    Ok(DeviceComm::new(&world, options).map(drop)?)
}

/// Forks with a call pending. The child's calls fail, its exit ends nothing, and the parent goes on.
pub fn fork(me: Rank) -> Result {
    let mut data = me.stream.clone_htod(&[1.0f32; 8])?;
    me.gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
    // SAFETY: the child calls only distworld, whose promise to allow that is what is tested.
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let Rank { world, gpus, .. } = me;
        let errors = [
            gpus.wait().err(),
            gpus.test().err(),
            gpus.split(None, 0).err(),
            world.device_comm().err(),
        ];
        drop((gpus, world));
        let is_forked = |error: distworld::Error| matches!(error.kind(), ErrorKind::Forked);
        std::process::exit(i32::from(
            !errors.into_iter().all(|error| error.is_some_and(is_forked)),
        ));
    }
    // SAFETY: the call writes one int.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    me.gpus.wait()?;
    assert_eq!(me.stream.clone_dtoh(&data)?, [me.size as f32; 8]);
    steps(&me)
}
