//! The groups of the further patterns: other sizes, and other ways to post and to wait.

use distworld::{ANY_SOURCE, Request, Result, SourceFilter, Status};

use crate::basic::{sendrecv, window};
use crate::timer::time;
use crate::{Buffers, Pair, QUEUE, WINDOW};

/// The bytes in a blocking message.
const SIZES: [usize; 4] = [64, 4 << 10, 32 << 10, 1 << 20];

/// Enough for a batch to move about 2 MiB each way, within limits.
fn iterations(bytes: usize) -> usize {
    ((2 << 20) / bytes).clamp(2, 100)
}

/// The halo of a three-dimensional block: two faces each way, which need no packing.
pub fn faces(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    for bytes in [64 << 10, 512 << 10, 4 << 20] {
        let (left, right) = buffers.source[..2 * bytes].split_at(bytes);
        let (left_ghost, right_ghost) = buffers.destination[..2 * bytes].split_at_mut(bytes);
        time(world, "halo_faces", bytes, iterations(2 * bytes), 1, |_| {
            world.scope(|scope| {
                scope.recv(&mut *left_ghost, peer, 0);
                scope.recv(&mut *right_ghost, peer, 1);
                scope.send(right, peer, 0);
                scope.send(left, peer, 1);
                Ok(())
            })
        })?;
    }
    Ok(())
}

pub fn ping_pongs(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    SIZES.into_iter().try_for_each(|bytes| {
        time(world, "ping_pong", bytes, iterations(bytes), 2, |_| {
            round_trip(pair, buffers, bytes, |buffer| world.recv(buffer, peer, 0))
        })
    })
}

/// Two blocking messages with tag 0, there and back.
fn round_trip(
    pair: &Pair,
    buffers: &mut Buffers,
    bytes: usize,
    receive: impl FnOnce(&mut [u8]) -> Result<Status>,
) -> Result<()> {
    let (data, buffer) = (&buffers.source[..bytes], &mut buffers.destination[..bytes]);
    if pair.is_sender {
        pair.world.send(data, pair.peer, 0)?;
        receive(buffer).map(drop)
    } else {
        receive(buffer)?;
        pair.world.send(data, pair.peer, 0)
    }
}

pub fn sendrecvs(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    SIZES.into_iter().try_for_each(|bytes| sendrecv(pair, buffers, bytes, iterations(bytes)))
}

pub fn window_sizes(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    [64, 8 << 10, 256 << 10].into_iter().try_for_each(|bytes| window(pair, buffers, bytes))
}

/// An exchange whose requests are tested until they are over, and a ping-pong that probes until
/// each message has come.
pub fn polling(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    for bytes in [8, 32 << 10] {
        let (data, buffer) = (&buffers.source[..bytes], &mut buffers.destination[..bytes]);
        time(world, "poll_test", bytes, 50, 1, |_| {
            world.scope(|scope| {
                let receive = scope.recv(&mut *buffer, peer, 0);
                let send = scope.send(data, peer, 0);
                while !receive.test() {}
                while !send.test() {}
                Ok(())
            })
        })?;
        time(world, "poll_probe", bytes, 25, 2, |_| {
            round_trip(pair, buffers, bytes, |buffer| {
                while world.try_probe(peer, 0)?.is_none() {}
                world.recv(buffer, peer, 0)
            })
        })?;
    }
    Ok(())
}

/// How the receives of a [`burst`] are waited for.
#[derive(Clone, Copy)]
enum Wait {
    All,
    Any,
}

/// The receiver posts a receive into each of `words`, tagged with its index, and says so. The sender
/// then sends a word to each, message `i` with `tag(i)`. All of this is timed.
fn burst(
    pair: &Pair,
    name: &str,
    words: &mut [i64],
    source: SourceFilter,
    wait: Wait,
    tag: impl Fn(u32) -> u32,
) -> Result<()> {
    let &Pair { ref world, peer, is_sender } = pair;
    let count = words.len();
    time(world, name, count, (512 / count).max(1), count, |_| {
        if is_sender {
            world.recv(&mut [0u8], peer, 0)?;
            return (0..count as u32).try_for_each(|i| world.send(&[0i64], peer, tag(i)));
        }
        world.scope(|scope| {
            let tagged = words.chunks_mut(1).zip(0u32..);
            let receives = tagged.map(|(word, tag)| scope.recv(word, source, tag));
            let mut receives: Vec<_> = receives.collect();
            world.send(&[0u8], peer, 0)?;
            match wait {
                Wait::All => Request::wait_all(receives).map(drop),
                Wait::Any => std::iter::from_fn(|| Request::wait_any(&mut receives))
                    .try_for_each(|(_, received)| received.map(drop)),
            }
        })
    })
}

/// Receives that complete in a scattered order, and are taken one at a time.
pub fn wait_any(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    // It shares no factor with either count, so its multiples reach every tag.
    const STRIDE: u32 = 37;
    [WINDOW, 1000].into_iter().try_for_each(|count| {
        let (words, tag) = (&mut buffers.words[..count], |i| i * STRIDE % count as u32);
        burst(pair, "wait_any", words, pair.peer.into(), Wait::Any, tag)
    })
}

/// Each message matches the last of the receives that are still posted.
pub fn reversed(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    [WINDOW, QUEUE].into_iter().try_for_each(|count| {
        let (words, tag) = (&mut buffers.words[..count], |i| count as u32 - 1 - i);
        burst(pair, "posted_reversed", words, pair.peer.into(), Wait::All, tag)
    })
}

pub fn any_source(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let world = &pair.world;
    time(world, "ping_pong_any_source", 8, 100, 2, |_| {
        round_trip(pair, buffers, 8, |buffer| world.recv(buffer, ANY_SOURCE, 0))
    })?;
    burst(pair, "posted_any_source", &mut buffers.words[..WINDOW], ANY_SOURCE, Wait::All, |i| i)
}

/// A ping-pong of 8 bytes while each rank has a long queue of receives posted for other tags.
pub fn idle(pair: &Pair, buffers: &mut Buffers) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    let mut words = vec![0i64; QUEUE];
    world.scope(|scope| {
        for (word, tag) in words.chunks_mut(1).zip(1u32..) {
            scope.recv(word, peer, tag);
        }
        time(world, "ping_pong_beside_idle", QUEUE, 25, 2, |_| {
            round_trip(pair, buffers, 8, |buffer| world.recv(buffer, peer, 0))
        })?;
        (1..=QUEUE as u32).try_for_each(|tag| world.send(&[0i64], peer, tag))
    })
}

/// Messages that own their buffers, outside any scope.
pub fn owned(pair: &Pair, _: &mut Buffers) -> Result<()> {
    owned_exchange(pair, "owned_exchange", 8, 1, 100)?;
    owned_exchange(pair, "owned_exchange", 64 << 10, 1, 32)?;
    owned_exchange(pair, "owned_window", 1 << 10, WINDOW, 8)
}

/// `count` messages each way. Each iteration uses the buffers that the last gave back.
fn owned_exchange(
    pair: &Pair,
    name: &str,
    bytes: usize,
    count: usize,
    iterations: usize,
) -> Result<()> {
    let &Pair { ref world, peer, .. } = pair;
    let (mut outgoing, mut incoming) =
        (vec![vec![1u8; bytes]; count], vec![vec![2u8; bytes]; count]);
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    time(world, name, bytes, iterations, count, |_| {
        receives.extend(incoming.drain(..).map(|buffer| world.nonblocking().recv(buffer, peer, 0)));
        sends.extend(outgoing.drain(..).map(|data| world.nonblocking().send(data, peer, 0)));
        for receive in receives.drain(..) {
            incoming.push(receive.wait()?.0);
        }
        for send in sends.drain(..) {
            outgoing.push(send.wait()?);
        }
        Ok(())
    })
}
