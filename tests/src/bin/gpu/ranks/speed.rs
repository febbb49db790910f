//! The benchmark. It prints Markdown tables, and asserts no speed.

use std::sync::Arc;
use std::time::Instant;

use distworld::device::cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};
use distworld::device::{DeviceComm, Gpu};
use distworld::{Element, Op, Order, bf16, f16};

use super::bare::Bare;
use super::{Rank, Result};

/// Seconds for one call: the median of five batches, after one that warms up.
fn time(stream: &CudaStream, calls: usize, mut call: impl FnMut() -> Result) -> Result<f64> {
    let mut batch = || -> Result<f64> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    let mut times = (0..6).map(|_| batch()).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// Both rates count the bytes read and the bytes written, in buffers far larger than any cache.
pub fn fold(is_full: bool) -> Result {
    fn rows<T>(gpu: &Gpu, stream: &Arc<CudaStream>, bytes: usize, calls: usize) -> Result
    where
        T: Element + DeviceRepr + ValidAsZeroBits,
    {
        let count = bytes / size_of::<T>();
        let (input, mut output) = (stream.alloc_zeros::<T>(8 * count)?, stream.alloc_zeros(count)?);
        let copy =
            time(stream, calls, || Ok(stream.memcpy_dtod(&input.slice(..count), &mut output)?))?;
        let copy = 2.0 * bytes as f64 / copy / 1e9;
        for rows in [2, 3, 4, 8] {
            let input = input.slice(..rows * count);
            let fold =
                time(stream, calls, || Ok(gpu.fold(&input, &mut output, Op::Sum, stream)?))?;
            let fold = ((rows + 1) * bytes) as f64 / fold / 1e9;
            let (share, dtype) = (100.0 * fold / copy, T::DTYPE);
            println!(
                "| {dtype} | {rows} | {fold:.0} | {copy:.0} | {share:.0}% | {} |",
                verdict(share >= 85.0)
            );
        }
        Ok(())
    }
    let gpu = Gpu::open(0)?;
    let stream = gpu.context().default_stream();
    let (bytes, calls) = if is_full { (256 << 20, 20) } else { (1 << 10, 1) };
    println!(
        "| Sum on {} | Rows | Fold, GB/s | Copy, GB/s | Share | At least 85% |",
        gpu.context().name()?
    );
    println!("|---|---|---|---|---|---|");
    rows::<f32>(&gpu, &stream, bytes, calls)?;
    rows::<bf16>(&gpu, &stream, bytes, calls)?;
    rows::<f16>(&gpu, &stream, bytes, calls)?;
    rows::<f64>(&gpu, &stream, bytes, calls)
}

/// Our times include a wait at the end of each batch, and so the checks between the hosts.
pub fn all_reduce(me: &Rank, is_full: bool) -> Result {
    let (blocking, nonblocking) = (Bare::join(me, true)?, Bare::join(me, false)?);
    let eager = DeviceComm::new(&me.world, me.world.device_options().blocking(true))?;
    // Ranks that share a GPU take turns on it, so their times say nothing of real links.
    let is_real = me.ranks_per_gpu()? == 1;
    let sizes: &[usize] = match (is_full, is_real) {
        (false, _) => &[1],
        (true, false) => &[4, 1 << 10, 16 << 10, 128 << 10],
        (true, true) => &[4, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20],
    };
    me.print(format_args!(
        "| KiB of f32, {} ranks | NCCL, µs | Nonblocking | Any order | Blocking | Tree order | Blocking \
         | Any order within 5% of NCCL | Tree order's speed, at least 0.8 |\n{}|",
        me.size,
        "|---".repeat(9)
    ));
    for &kib in sizes {
        let mut data = me.stream.alloc_zeros::<f32>(kib << 8)?;
        let most = if is_real && is_full { 100 } else { 2 + 8 * usize::from(is_full) };
        let calls = ((if is_real { 1 << 20 } else { 16 << 10 }) / kib).clamp(1, most);
        let mut times = Vec::new();
        for bare in [&blocking, &nonblocking] {
            times.push(time(&me.stream, calls, || bare.all_reduce(&mut data, &me.stream))?);
        }
        for gpus in
            [Order::Any, Order::Tree].map(|it| [&me.gpus, &eager].map(|on| on.with_order(it)))
        {
            for gpus in gpus {
                let mut made = 0;
                times.push(time(&me.stream, calls, || {
                    gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
                    made += 1;
                    Ok(if made % calls == 0 { gpus.wait() } else { Ok(()) }?)
                })?);
            }
        }
        let judge = |is_met| if is_real && kib >= 1 << 10 { verdict(is_met) } else { "not judged" };
        let (over, speed) = (100.0 * (times[2] / times[0] - 1.0), times[0] / times[4]);
        let cells: String =
            times.iter().map(|seconds| format!(" {:.1} |", seconds * 1e6)).collect();
        me.print(format_args!(
            "| {kib} |{cells} {over:+.1}%, {} | {speed:.2}, {} |",
            judge(over < 5.0),
            judge(speed >= 0.8)
        ));
    }
    me.world.barrier()?;
    blocking.close()?;
    nonblocking.close()
}

/// How long the host takes to queue a call, which bounds the speed of short ones on any link.
pub fn queueing(me: &Rank, is_full: bool) -> Result {
    let eager = DeviceComm::new(&me.world, me.world.device_options().blocking(true))?;
    let mut data = me.stream.alloc_zeros::<f32>(if is_full { 1 << 18 } else { 1 << 8 })?;
    me.print(format_args!(
        "| To queue a sum of {} KiB on {} ranks, µs | Nonblocking | Blocking |\n|---|---|---|",
        data.len() >> 8,
        me.size
    ));
    for order in [Order::Any, Order::Tree] {
        let mut median = |gpus: &DeviceComm| -> Result<f64> {
            let (gpus, mut times) = (gpus.with_order(order), Vec::new());
            for _ in 0..if is_full { 31 } else { 1 } {
                let start = Instant::now();
                gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
                times.push(start.elapsed());
            }
            gpus.wait()?;
            times.sort();
            Ok(times[times.len() / 2].as_secs_f64() * 1e6)
        };
        me.print(format_args!("| {order:?} | {:.1} | {:.1} |", median(&me.gpus)?, median(&eager)?));
    }
    Ok(())
}
