//! Reports how much of a GPU's memory each stage takes. The driver knows only what is free on the
//! whole GPU, so nothing else may be using it.

use distworld::device::Gpu;
use distworld::{Op, Order};

use super::{Rank, Result};

pub fn report(is_full: bool) -> Result {
    let world = distworld::init()?;
    let gpu = Gpu::open(world.device().unwrap_or(0))?;
    let stream = gpu.context().default_stream();
    // A small scratch makes a short buffer take the way of a long one.
    let (count, scratch) =
        if is_full { (4 << 20, 64 << 20) } else { (1 << 10, 128 * world.size()) };
    let mut data = stream.alloc_zeros::<f32>(count)?;
    let (mut free, host) = (Vec::new(), world.clone());
    let mut measure = || -> Result {
        stream.synchronize()?;
        host.barrier()?;
        free.push(gpu.context().mem_get_info()?.0 as f64 / f64::from(1 << 20));
        Ok(host.barrier()?)
    };
    measure()?;
    let gpus =
        distworld::device::DeviceComm::new(&world, world.device_options().scratch_bytes(scratch))?;
    measure()?;
    for order in [Order::Tree, Order::Any] {
        gpus.with_order(order).all_reduce(&mut data, Op::Sum, &stream)?;
        gpus.wait()?;
        measure()?;
    }
    drop(gpus);
    measure()?;

    let me = Rank::form(world)?;
    let sharing = me.ranks_per_gpu()? as f64;
    me.print(format_args!("| GPU memory, on {} ranks | MiB more for each |\n|---|---|", me.size));
    let stages = ["Forming", "A long sum in tree order", "NCCL's own sum", "Closing"];
    for (stage, free) in stages.into_iter().zip(free.windows(2)) {
        me.print(format_args!("| {stage} | {:.0} |", (free[0] - free[1]) / sharing));
    }
    Ok(())
}
