//! Two communicators that are busy at once, each on a stream of its own.

use std::sync::Arc;

use dist_tests::{Signal, send_signal};
use distworld::Op;
use distworld::device::DeviceComm;
use distworld::device::cudarc::driver::{CudaSlice, CudaStream};

use super::{Rank, Result, delay, faults};

struct Group {
    gpus: DeviceComm,
    stream: Arc<CudaStream>,
    data: CudaSlice<f32>,
}

/// Both communicators have made a call of the kind that follows, so NCCL has connected all it needs.
fn form(me: &Rank, is_blocking: bool) -> Result<[Group; 2]> {
    let group = || -> Result<_> {
        let gpus = DeviceComm::new(&me.world, me.world.device_options().blocking(is_blocking))?;
        let stream = me.stream.context().new_stream()?;
        let mut data = stream.clone_htod(&[1.0f32; 256])?;
        gpus.all_reduce(&mut data, Op::Sum, &stream)?;
        gpus.wait()?;
        Ok(Group { gpus, stream, data })
    };
    Ok([group()?, group()?])
}

/// Neighbouring ranks delay opposite streams, so left alone their GPUs would start opposite calls.
fn keep_busy(me: &Rank, groups: &mut [Group; 2]) -> Result<distworld::Result<()>> {
    delay(&groups[me.rank % 2].stream)?;
    Ok((0..6).try_for_each(|call| {
        let Group { gpus, stream, data } = &mut groups[call % 2];
        gpus.all_reduce(data, Op::Sum, stream)
    }))
}

pub fn at_once(me: &Rank, is_blocking: bool) -> Result {
    let mut groups = form(me, is_blocking)?;
    keep_busy(me, &mut groups)??;
    let mut expected = [1.0f32];
    (0..4).try_for_each(|_| me.world.all_reduce(&mut expected, Op::Sum))?;
    for Group { gpus, stream, data } in &groups {
        gpus.wait()?;
        assert_eq!(stream.clone_dtoh(data)?, [expected[0]; 256]);
    }
    Ok(())
}

/// Rank 1 dies while the others have calls of both communicators on their GPUs. Each abort frees
/// memory, which waits for the other communicator's kernel, so neither may hold the other up.
pub fn killed(me: &Rank, is_blocking: bool) -> Result {
    let mut groups = form(me, is_blocking)?;
    me.world.barrier()?;
    if me.rank == 1 {
        std::thread::sleep(std::time::Duration::from_millis(500));
        send_signal(std::process::id(), Signal::KILL);
    }
    let made = keep_busy(me, &mut groups)?;
    for Group { gpus, stream, .. } in &groups {
        // Nothing of ours runs on this thread here, so only the watchdogs can end the wait.
        stream.synchronize()?;
        gpus.wait().expect_err("both communicators should have failed");
    }
    faults::go_on(me)?;
    me.stays_failed(made.and_then(|()| groups[0].gpus.wait()))
}
