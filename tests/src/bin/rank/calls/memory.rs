//! What calls cost in memory, as the kernel counts it, and buffers too long for a 32-bit count.

use std::time::{Duration, Instant};

use bytemuck::cast_slice_mut;
use distworld::{ANY_TAG, Communicator, Dtype, Op, Order, Request};

use super::on_world;
use crate::Outcome;

const LIMIT: usize = 32 << 20;
/// Either half is above the limit, so that a copy of any argument shows.
const BUFFER: usize = 72 << 20;

/// A field of `/proc/self/status`, in bytes.
fn status(field: &str) -> Result<usize, Box<dyn std::error::Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(kib.ok_or("the kernel does not report memory")?.trim().parse::<usize>()? << 10)
}

/// Checks the peak of joining and running `body`, beyond its buffer. Shared pages count too.
pub fn within_limit(body: fn(&Communicator, &mut [u64]) -> Outcome) -> Outcome {
    // Every page is written, and every word is a normal number of any float type.
    let mut buffer = [0x3f80_3f80_3f80_3f80].repeat(BUFFER / 8);
    let before = status("VmRSS:")?;
    on_world(|world| body(world, &mut buffer))?;
    let extra = status("VmHWM:")?.saturating_sub(before);
    println!("peak beyond the buffer: {} KiB", extra >> 10);
    assert!(extra < LIMIT);
    Ok(())
}

pub fn every_call(world: &Communicator, buffer: &mut [u64]) -> Outcome {
    let (rank, size) = (world.rank(), world.size());
    let (input, output) = buffer.split_at_mut(buffer.len() / 2);
    world.all_reduce_bytes(cast_slice_mut(input), Dtype::F64, Op::Sum)?;
    world.with_order(Order::Any).all_reduce_bytes(cast_slice_mut(input), Dtype::F64, Op::Sum)?;
    // Widened, this much would be at the limit.
    world.all_reduce_bytes(&mut cast_slice_mut(input)[..LIMIT / 2], Dtype::Bf16, Op::Sum)?;
    world.reduce(input, Op::Sum, 1)?;
    world.scan(input, Op::Sum)?;
    world.broadcast(input, 0)?;
    let each = input.len() / size;
    world.reduce_scatter(input, &mut output[..each], Op::Sum)?;
    world.all_gather(&input[..each], output)?;
    world.gather(&input[..each], output, 0)?;
    world.scatter(input, &mut output[..each], 0)?;
    world.all_to_all(input, output)?;
    world.send_recv(input, (rank + 1) % size, 0, output, (rank + size - 1) % size, 0)?;
    world.nonblocking().barrier().wait()?;
    Ok(())
}

/// The other ranks send as fast as they can, while rank 0 keeps its links moving but takes nothing.
pub fn flood(world: &Communicator, buffer: &mut [u64]) -> Outcome {
    const MESSAGE: usize = 32 << 10;
    const LAST: u32 = u32::MAX;
    let messages = cast_slice_mut::<_, u8>(buffer).chunks_mut(MESSAGE).zip(0..);
    match world.rank() {
        0 => {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(500) {
                assert_eq!(world.try_probe(1, LAST)?, None, "a blocking sender is held back");
                world.try_probe(2, LAST)?;
                std::thread::sleep(Duration::from_micros(100));
            }
            // Every nonblocking send has been started once its sender's last message is here.
            world.probe(2, LAST)?;
            for (room, tag) in messages {
                for source in [1, 2] {
                    assert_eq!(world.recv(room, source, ANY_TAG)?.tag, tag);
                    assert_eq!(room[MESSAGE - 1], tag as u8);
                }
            }
            for source in [1, 2] {
                world.recv::<u8>(&mut [], source, LAST)?;
            }
        }
        1 => {
            for (message, tag) in messages {
                message[MESSAGE - 1] = tag as u8;
                world.send(message, 0, tag)?;
            }
            world.send::<u8>(&[], 0, LAST)?;
        }
        _ => world.scope(|scope| {
            let start = |(message, tag): (_, u32)| {
                let message: &mut [u8] = message;
                message[MESSAGE - 1] = tag as u8;
                scope.send(message, 0, tag)
            };
            let requests: Vec<_> = messages.map(start).collect();
            world.send::<u8>(&[], 0, LAST)?;
            Request::wait_all(requests).map(drop)
        })?,
    }
    Ok(())
}

/// On two ranks. Each count fits in 31 bits, and their total does not.
pub fn beyond_31_bits(world: &Communicator) -> Outcome {
    const COUNTS: [usize; 2] = [(1 << 30) + 5, (1 << 30) + 4099];
    // Zeros between the marks are never written, so the input takes almost no memory.
    let marks = |rank: usize| (0..COUNTS[rank]).rev().step_by(10_000_019);
    let mark = |rank: usize, index: usize| (1 + rank + index % 61) as u8;
    let check = |all: &[u8], times: u8, what: &str| {
        let zeros = vec![0; 10_000_019];
        for (rank, mut part) in <[_; 2]>::from(all.split_at(COUNTS[0])).into_iter().enumerate() {
            for index in marks(rank) {
                assert!(part[index + 1..] == zeros[..part.len() - index - 1], "{what}");
                assert_eq!(part[index], mark(rank, index) * times, "{what}, element {index}");
                part = &part[..index];
            }
            assert!(*part == zeros[..part.len()], "{what}");
        }
    };
    let rank = world.rank();
    let (mut own, mut all) = (vec![0; COUNTS[rank]], vec![u8::MAX; COUNTS.iter().sum()]);
    marks(rank).for_each(|index| own[index] = mark(rank, index));
    world.all_gather_v(&own, &mut all, &COUNTS)?;
    check(&all, 1, "all_gather_v");
    world.all_reduce(&mut all, Op::Sum)?;
    check(&all, 2, "all_reduce");
    if rank == 0 {
        world.send(&all, 1, 0)?;
    } else {
        all.fill(u8::MAX);
        assert_eq!(world.recv(&mut all, 0, 0)?.count, all.len());
        check(&all, 2, "recv");
    }
    Ok(())
}
