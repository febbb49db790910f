//! The calls that are timed: their buffers, their inputs, and their right answers.

use std::ops::DerefMut;

use anyhow::{Context, Result, bail};
use distworld::{Comm, Element, Op, Plain, bf16, f16};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    /// In place
    #[value(aliases = ["all-reduce", "allreduce"])]
    AllReduce,
    /// Has no size
    Barrier,
    /// The root moves on with each call, so no root runs ahead of those that receive
    #[value(alias = "bcast")]
    Broadcast,
    /// Each rank gives one block
    #[value(aliases = ["all-gather", "allgather"])]
    AllGather,
    /// Each rank gets one block
    #[value(alias = "reduce-scatter")]
    ReduceScatter,
    /// One block between each pair
    #[value(aliases = ["all-to-all", "alltoall"])]
    AllToAll,
    /// Half a round trip of send and recv, between the first rank and the last
    #[value(aliases = ["ping-pong", "pingpong"])]
    PingPong,
}

impl Collective {
    /// The factor from algorithm bandwidth to bus bandwidth: the least number of blocks that a
    /// rank's link must carry in one direction.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64;
        match self {
            Collective::AllReduce => 2.0 * others / ranks as f64,
            Collective::Barrier => 0.0,
            Collective::Broadcast | Collective::PingPong => others.min(1.0),
            Collective::AllGather | Collective::ReduceScatter | Collective::AllToAll => others,
        }
    }
}

/// An element that can be made from an integer, wrapping or rounding as a sum does.
pub trait Number: Element + Plain + PartialEq + std::fmt::Display {
    fn of(integer: usize) -> Self;
}

macro_rules! numbers {
    ($($ty:ty),* => |$integer:ident| $convert:expr) => {$(
        impl Number for $ty {
            fn of($integer: usize) -> Self {
                $convert
            }
        }
    )*};
}

numbers!(u8, i32, i64, f32, f64 => |integer| integer as Self);
numbers!(f16, bf16 => |integer| Self::from_f32(integer as f32));

/// Element `i` of a block is the block's base plus `i % PERIOD`.
const PERIOD: usize = 7;

/// The first element of a rank's block. It is small enough that every type holds every input
/// exactly.
fn base(rank: usize, block: usize) -> usize {
    (rank + 11 * block) % 241
}

type Buffer<T> = Box<dyn DerefMut<Target = [T]>>;

/// One rank's buffers for one collective at one size.
pub struct Workload<'a, T> {
    world: &'a Comm,
    collective: Collective,
    /// The elements in one block.
    count: usize,
    /// The input, and the result too where there is no `output`.
    data: Buffer<T>,
    output: Buffer<T>,
}

impl<'a, T: Number> Workload<'a, T> {
    pub fn new(
        world: &'a Comm,
        collective: Collective,
        bytes: usize,
        is_shared: bool,
    ) -> Result<Self> {
        let (count, ranks) = (bytes / size_of::<T>(), world.size());
        let (data_blocks, output_blocks) = match collective {
            Collective::AllGather => (1, ranks),
            Collective::ReduceScatter => (ranks, 1),
            Collective::AllToAll => (ranks, ranks),
            _ => (1, 0),
        };
        let allocate = |blocks: usize| -> Result<Buffer<T>> {
            // No input has this value, so an output that was never written shows.
            let (len, unwritten) = (count.saturating_mul(blocks), T::of(255));
            if is_shared {
                let mut buffer = world.allocate(len)?;
                buffer.fill(unwritten);
                return Ok(Box::new(buffer));
            }
            let mut buffer = Vec::new();
            let reserved = buffer.try_reserve_exact(len);
            reserved.with_context(|| format!("no memory for {blocks} x {bytes} bytes"))?;
            buffer.resize(len, unwritten);
            Ok(Box::new(buffer))
        };
        let (data, output) = (allocate(data_blocks)?, allocate(output_blocks)?);
        Ok(Workload { world, collective, count, data, output })
    }

    pub fn buffer_bytes(&self) -> usize {
        size_of_val(&self.data[..]) + size_of_val(&self.output[..])
    }

    /// Writes this rank's input.
    pub fn fill(&mut self) {
        for (block, elements) in self.data.chunks_mut(self.count.max(1)).enumerate() {
            let base = base(self.world.rank(), block);
            let mut filled = PERIOD.min(elements.len());
            (0..filled).for_each(|i| elements[i] = T::of(base + i));
            while filled < elements.len() {
                let more = filled.min(elements.len() - filled);
                elements.copy_within(..more, filled);
                filled += more;
            }
        }
    }

    /// Makes `calls` calls, with nothing else in the loop.
    pub fn call(&mut self, calls: usize) -> distworld::Result<()> {
        let (world, data, output) = (self.world, &mut self.data[..], &mut self.output[..]);
        let (rank, ranks) = (world.rank(), world.size());
        let mut calls = 0..calls;
        match self.collective {
            Collective::AllReduce => calls.try_for_each(|_| world.all_reduce(data, Op::Sum)),
            Collective::Barrier => calls.try_for_each(|_| world.barrier()),
            Collective::Broadcast => calls.try_for_each(|call| world.broadcast(data, call % ranks)),
            Collective::AllGather => calls.try_for_each(|_| world.all_gather(data, output)),
            Collective::ReduceScatter => {
                calls.try_for_each(|_| world.reduce_scatter(data, output, Op::Sum))
            }
            Collective::AllToAll => calls.try_for_each(|_| world.all_to_all(data, output)),
            Collective::PingPong if rank == 0 => calls.try_for_each(|_| {
                world.send(data, ranks - 1, 0)?;
                world.recv(data, ranks - 1, 0).map(drop)
            }),
            Collective::PingPong if rank == ranks - 1 => calls.try_for_each(|_| {
                world.recv(data, 0, 0)?;
                world.send(data, 0, 0)
            }),
            Collective::PingPong => Ok(()),
        }
    }

    /// Checks every element of the result of one call on fresh inputs.
    pub fn check(&self) -> Result<()> {
        let (rank, ranks) = (self.world.rank(), self.world.size());
        let result = if self.output.is_empty() { &self.data } else { &self.output };
        for (block, elements) in result.chunks(self.count.max(1)).enumerate() {
            // The ranks whose inputs add up to this block, and which of their blocks.
            let (sources, theirs) = match self.collective {
                Collective::AllReduce => (0..ranks, 0),
                Collective::ReduceScatter => (0..ranks, rank),
                Collective::AllGather => (block..block + 1, 0),
                Collective::AllToAll => (block..block + 1, rank),
                Collective::PingPong if rank < ranks - 1 => (rank..rank + 1, 0),
                Collective::PingPong | Collective::Broadcast | Collective::Barrier => (0..1, 0),
            };
            let period: [T; PERIOD] = std::array::from_fn(|i| {
                T::of(sources.clone().map(|source| base(source, theirs) + i).sum())
            });
            if let Some(i) = (0..elements.len()).find(|&i| elements[i] != period[i % PERIOD]) {
                let (at, got, right) = (block * self.count + i, elements[i], period[i % PERIOD]);
                bail!("wrong result on rank {rank}: element {at} is {got}, and should be {right}");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_finds_one_wrong_element() {
        let world = distworld::init().unwrap();
        let mut workload = Workload::<f32>::new(&world, Collective::AllGather, 400, false).unwrap();
        workload.fill();
        assert!(workload.check().is_err(), "no call has been made");
        workload.call(1).unwrap();
        workload.check().unwrap();
        workload.output[99] += 1.0;
        assert!(
            workload.check().unwrap_err().to_string().contains("element 99 is 2, and should be 1")
        );
    }
}
