//! Communicators that are busy at once, each on a stream of its own.

use std::sync::Arc;

use dist_tests::{Signal, send_signal};
use distworld::Op;
use distworld::device::DeviceComm;
use distworld::device::cudarc::driver::{CudaSlice, CudaStream, DriverError, sys};

use super::{Rank, Result, delay, faults};

struct Group {
    gpus: DeviceComm,
    stream: Arc<CudaStream>,
    data: CudaSlice<f32>,
}

impl Group {
    fn sum(&mut self) -> distworld::Result<()> {
        self.gpus.all_reduce(&mut self.data, Op::Sum, &self.stream)
    }
}

/// It has made a call of the kind that follows, so NCCL has connected all it needs.
fn form(me: &Rank, is_blocking: bool) -> Result<Group> {
    let gpus = DeviceComm::new(&me.world, me.world.device_options().blocking(is_blocking))?;
    let stream = me.stream.context().new_stream()?;
    let mut group = Group { gpus, data: stream.clone_htod(&[1.0f32; 256])?, stream };
    group.sum()?;
    group.gpus.wait()?;
    Ok(group)
}

/// Neighbouring ranks delay opposite streams, so left alone their GPUs would start opposite calls.
fn keep_busy(me: &Rank, groups: &mut [Group; 2]) -> Result<distworld::Result<()>> {
    delay(&groups[me.rank % 2].stream)?;
    Ok((0..6).try_for_each(|call| groups[call % 2].sum()))
}

pub fn at_once(me: &Rank, is_blocking: bool) -> Result {
    let mut groups = [form(me, is_blocking)?, form(me, is_blocking)?];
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
    let mut groups = [form(me, is_blocking)?, form(me, is_blocking)?];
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

/// On rank 1, a call fails before it is queued, between calls of two other communicators. The first
/// is still waiting for rank 0 then, and the last must follow it all the same.
pub fn failure_between(me: &Rank) -> Result {
    let [mut first, mut failing, mut last] = [form(me, false)?, form(me, false)?, form(me, false)?];
    me.world.barrier()?;
    if me.rank == 1 {
        first.sum()?;
        let deferred = DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE);
        failing.stream.context().record_err::<()>(Err(deferred));
        failing.sum().expect_err("cudarc had an error waiting");
        last.sum()?;
    }
    me.world.barrier()?;
    if me.rank == 0 {
        delay(&first.stream)?;
        first.sum()?;
        last.sum()?;
    }
    for Group { gpus, stream, data } in [&first, &last] {
        gpus.wait()?;
        assert_eq!(stream.clone_dtoh(data)?, [4.0; 256]);
    }
    Ok(())
}
