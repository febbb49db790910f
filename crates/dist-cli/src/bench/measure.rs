//! Times one collective at one size. Calls are timed in *batches*: runs of back-to-back calls that
//! start after a barrier.
//!
//! The programs in `xtask/peers`, which time other libraries for comparison, use the same method:
//! change them together.

use std::time::Instant;

use anyhow::Result;
use distworld::{Comm, Op};

use super::workload::{Collective, Number, Workload};
use super::{Args, memory};

/// A batch moves about this much, in 2 to 500 calls.
const BATCH_BYTES: usize = 32 << 20;
/// Where calls are slow, a batch stops growing once it takes this many seconds.
const MIN_BATCH_SECONDS: f64 = 0.01;

pub struct Measurement {
    /// The time of one call in the median batch, where a batch takes as long as its slowest rank.
    pub seconds: f64,
    /// The most that any rank's process has held beyond its buffers.
    pub extra_bytes: usize,
}

pub fn measure<T: Number>(world: &Comm, args: &Args, bytes: usize) -> Result<Measurement> {
    let collective = args.collective;
    let mut workload = Workload::<T>::new(world, collective, bytes, args.shared)?;
    workload.fill();
    workload.call(1)?;
    workload.check()?;

    let mut batch = |calls: usize| -> Result<f64> {
        workload.fill();
        world.barrier()?;
        let start = Instant::now();
        workload.call(calls)?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        world.all_reduce(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    };
    let (mut calls, most) = match args.calls {
        Some(calls) => (calls as usize, calls as usize),
        None => (2, (BATCH_BYTES / bytes.max(1)).min(500)),
    };
    while calls < most && batch(calls)? < MIN_BATCH_SECONDS {
        calls = most.min(4 * calls);
    }
    let trips = if collective == Collective::PingPong { 2 * calls } else { calls };
    let times = (0..args.batches).map(|_| Ok(batch(calls)? / trips as f64));
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);

    let mut extra_bytes = [memory::peak_resident()?.saturating_sub(workload.buffer_bytes())];
    world.all_reduce(&mut extra_bytes, Op::Max)?;
    Ok(Measurement { seconds: times[times.len() / 2], extra_bytes: extra_bytes[0] })
}
