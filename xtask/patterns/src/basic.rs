//! The groups of the basic patterns, with the rooted collectives and some controls.

use distworld::{Op, Request, Result};

use crate::timer::{batch, report, time, work};
use crate::{Buffers, Pair, QUEUE, WINDOW};

/// Short blocking calls.
pub fn control(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, is_sender } = pair;
    time(world, "allreduce", 8, 500, 1, |_| world.all_reduce(&mut buffers.numbers[..1], Op::Sum))?;
    sendrecv(pair, buffers, 8, 500)?;
    let (data, buffer) = (&buffers.source[..8], &mut buffers.destination[..8]);
    time(world, "stream_blocking", 8, 1000, 1, |_| {
        if is_sender { world.send(data, peer, 0) } else { world.recv(buffer, peer, 0).map(drop) }
    })
}

pub fn sendrecv(pair: &Pair, buffers: &mut Buffers, bytes: usize, iterations: usize) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    let (data, buffer) = (&buffers.source[..bytes], &mut buffers.destination[..bytes]);
    time(world, "sendrecv", bytes, iterations, 1, |_| {
        world.send_recv(data, peer, 0, buffer, peer, 0).map(drop)
    })
}

pub fn windows(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    [8, 1 << 10, 64 << 10].into_iter().try_for_each(|bytes| window(pair, buffers, bytes))
}

/// A window of nonblocking messages: one way with an acknowledgement, and then both ways at once.
pub fn window(pair: &Pair, buffers: &mut Buffers, bytes: usize) -> Result<()> {
    let &Pair { ref world, peer, is_sender } = pair;
    let source = &buffers.source[..WINDOW * bytes];
    let destination = &mut buffers.destination[..WINDOW * bytes];
    let iterations = if bytes > 4096 { 2 } else { 8 };
    time(world, "window", bytes, iterations, WINDOW, |_| {
        world.scope(|scope| {
            if is_sender {
                source.chunks(bytes).for_each(|data| drop(scope.send(data, peer, 0)));
            } else {
                destination.chunks_mut(bytes).for_each(|buffer| drop(scope.recv(buffer, peer, 0)));
            }
            Ok(())
        })?;
        if is_sender {
            world.recv(&mut [0u8], peer, 1).map(drop)
        } else {
            world.send(&[0u8], peer, 1)
        }
    })?;
    time(world, "window_both_ways", bytes, iterations, WINDOW, |_| {
        world.scope(|scope| {
            destination.chunks_mut(bytes).for_each(|buffer| drop(scope.recv(buffer, peer, 0)));
            source.chunks(bytes).for_each(|data| drop(scope.send(data, peer, 0)));
            Ok(())
        })
    })
}

pub fn halos(pair: &Pair, _: &mut Buffers) -> Result<()> {
    let world = &pair.world;
    for side in [16, 256] {
        let cells = vec![0.0; (side + 2) * (side + 2)];
        let mut tile = Tile { side, cells, columns: [(); 4].map(|()| vec![0.0; side]) };
        time(world, "halo", side, 50, 1, |_| halo(pair, &mut tile, 0))?;
        if side == 256 {
            time(world, "halo_work20us", side, 20, 1, |_| halo(pair, &mut tile, 20))?;
            time(world, "halo_work500us", side, 3, 1, |_| halo(pair, &mut tile, 500))?;
        }
    }
    Ok(())
}

/// A square of cells, by rows, inside a border of ghost cells.
struct Tile {
    side: usize,
    cells: Vec<f64>,
    /// Where the two columns that leave and the two that arrive are packed.
    columns: [Vec<f64>; 4],
}

/// Fills the ghost cells in a periodic 1 x 2 grid: columns go to the peer, and rows to this rank.
fn halo(pair: &Pair, tile: &mut Tile, overlap_microseconds: u64) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    let (rank, side, width) = (world.rank(), tile.side, tile.side + 2);
    let (cells, [left, right, left_ghost, right_ghost]) = (&mut tile.cells[..], &mut tile.columns);
    for i in 0..side {
        let row = (i + 1) * width;
        (left[i], right[i]) = (cells[row + 1], cells[row + side]);
    }
    world.scope(|scope| {
        scope.recv(&mut *left_ghost, peer, 0);
        scope.recv(&mut *right_ghost, peer, 1);
        scope.send(&*right, peer, 0);
        scope.send(&*left, peer, 1);
        work(overlap_microseconds);
        Ok(())
    })?;
    for i in 0..side {
        let row = (i + 1) * width;
        (cells[row], cells[row + side + 1]) = (left_ghost[i], right_ghost[i]);
    }
    let (top_ghost, rest) = cells.split_at_mut(width);
    let (inner, bottom_ghost) = rest.split_at_mut(side * width);
    world.scope(|scope| {
        scope.recv(top_ghost, rank, 2);
        scope.recv(bottom_ghost, rank, 3);
        scope.send(&inner[(side - 1) * width..], rank, 2);
        scope.send(&inner[..width], rank, 3);
        Ok(())
    })
}

/// A nonblocking sum that is waited for at once. Each call gets the buffer that the last gave back.
pub fn iallreduce(Pair { world, .. }: &Pair, _: &mut Buffers) -> Result<()> {
    for count in [1, 8192] {
        let mut numbers = vec![0f64; count];
        time(world, "iallreduce", count * 8, 50, 1, |_| {
            let request = world.nonblocking().all_reduce(std::mem::take(&mut numbers), Op::Sum);
            numbers = request.wait()?;
            Ok(())
        })?;
    }
    Ok(())
}

/// Loops with a fixed root, in which MPI lets a rank that only sends run ahead.
pub fn rooted(Pair { world, .. }: &Pair, buffers: &mut Buffers) -> Result<()> {
    for count in [1, 128] {
        let numbers = &mut buffers.numbers[..count];
        time(world, "bcast_loop", count * 8, 500, 1, |_| world.broadcast(numbers, 0))?;
        time(world, "reduce_loop", count * 8, 500, 1, |_| world.reduce(numbers, Op::Sum, 0))?;
    }
    // The ranks of a pair take turns to be late.
    let turn = world.rank() % 2;
    time(world, "reduce_jitter20us", 8, 30, 1, |iteration| {
        work(if iteration % 2 == turn { 20 } else { 0 });
        world.reduce(&mut buffers.numbers[..1], Op::Sum, 0)
    })
}

/// Matching in long queues. Filling a queue is not timed.
pub fn queues(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let words = &mut buffers.words;
    let best_of_three = |name, batch: &mut dyn FnMut() -> Result<f64>| -> Result<()> {
        let best = batch()?.min(batch()?).min(batch()?);
        report(&pair.world, name, QUEUE, best / QUEUE as f64);
        Ok(())
    };
    best_of_three("unexpected_in_order", &mut || unexpected(pair, words, |i| i))?;
    best_of_three("posted_in_order", &mut || posted(pair, words))?;
    best_of_three("unexpected_reversed", &mut || unexpected(pair, words, |i| QUEUE as u32 - 1 - i))
}

/// One batch that receives messages which were all sent before it. Receive `i` asks for `tag(i)`.
fn unexpected(pair: &Pair, words: &[i64], tag: impl Fn(u32) -> u32) -> Result<f64> {
    let &Pair { ref world, peer, is_sender } = pair;
    let last = QUEUE as u32;
    world.scope(|scope| {
        if is_sender {
            let sends = words.chunks(1).zip(0..).map(|(word, tag)| scope.send(word, peer, tag));
            let sends: Vec<_> = sends.collect();
            world.send(&[0i64], peer, last)?;
            batch(world, || Request::wait_all(sends).map(drop))
        } else {
            world.recv(&mut [0i64], peer, last)?;
            let receive = |i| world.recv(&mut [0i64], peer, tag(i)).map(drop);
            batch(world, || (0..last).try_for_each(receive))
        }
    })
}

/// One batch that sends to receives which were all posted before it.
fn posted(pair: &Pair, words: &mut [i64]) -> Result<f64> {
    let &Pair { ref world, peer, is_sender } = pair;
    world.scope(|scope| {
        if is_sender {
            batch(world, || (0..QUEUE as u32).try_for_each(|tag| world.send(&[0i64], peer, tag)))
        } else {
            let tagged = words.chunks_mut(1).zip(0u32..);
            let receives: Vec<_> = tagged.map(|(word, tag)| scope.recv(word, peer, tag)).collect();
            batch(world, || Request::wait_all(receives).map(drop))
        }
    })
}

/// Short-lived communicators.
pub fn communicators(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    time(world, "dup_free", 0, 10, 1, |_| world.duplicate().map(drop))?;
    time(world, "split_free", 0, 10, 1, |_| world.split(Some(0), peer).map(drop))?;
    time(world, "dup_allreduce_free", 0, 10, 1, |_| {
        world.duplicate()?.all_reduce(&mut buffers.numbers[..1], Op::Sum)
    })
}
