//! The benchmark. It prints Markdown tables, and asserts no speed.

use std::sync::Arc;
use std::time::Instant;

use distworld::device::Gpu;
use distworld::device::cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};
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

/// Our times include a wait at the end of each batch, and so the audit.
pub fn all_reduce(me: &Rank, is_full: bool) -> Result {
    let (blocking, nonblocking) = (Bare::join(me, true)?, Bare::join(me, false)?);
    let sizes: &[usize] = if is_full { &[4, 1 << 10, 4 << 10, 16 << 10, 64 << 10] } else { &[1] };
    println!(
        "| KiB of f32, {} ranks | NCCL, µs | NCCL nonblocking | Any order | Over NCCL | Over \
         nonblocking | Under 5% over NCCL | Tree order |\n|---|---|---|---|---|---|---|---|",
        me.size
    );
    for &kib in sizes {
        let mut data = me.stream.alloc_zeros::<f32>(kib << 8)?;
        let calls = if is_full { ((128 << 10) / kib).clamp(2, 100) } else { 2 };
        let [bare, polled] = [&blocking, &nonblocking]
            .map(|bare| time(&me.stream, calls, || bare.all_reduce(&mut data, &me.stream)));
        let [any, tree] = [Order::Any, Order::Tree].map(|order| {
            let (gpus, mut made) = (me.gpus.with_order(order), 0);
            time(&me.stream, calls, || {
                gpus.all_reduce(&mut data, Op::Sum, &me.stream)?;
                made += 1;
                Ok(if made % calls == 0 { gpus.wait() } else { Ok(()) }?)
            })
        });
        let [bare, polled, any, tree] = [bare?, polled?, any?, tree?].map(|seconds| seconds * 1e6);
        let [over, over_polled] = [bare, polled].map(|base| 100.0 * (any / base - 1.0));
        let verdict = if kib >= 1 << 10 { verdict(over < 5.0) } else { "no target" };
        println!(
            "| {kib} | {bare:.1} | {polled:.1} | {any:.1} | {over:+.1}% | {over_polled:+.1}% | \
             {verdict} | {tree:.1} |"
        );
    }
    me.world.barrier()?;
    blocking.close()?;
    nonblocking.close()
}
