//! Times calls on 2 ranks. Rank 0 prints a line `NAME PARAMETER MICROSECONDS` for each.

use mpi::collective::SystemOperation;
use mpi::request::{multiple_scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

const BATCH_SECONDS: f64 = 0.02;
const BATCHES: usize = 7;
const WINDOW: usize = 64;

pub fn run(world: &SimpleCommunicator) {
    let (peer, is_first) = (world.process_at_rank(1 - world.rank()), world.rank() == 0);
    for bytes in [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20] {
        let (input, mut output) = (vec![1f32; bytes / 4], vec![0f32; bytes / 4]);
        time(world, format!("all_reduce_into {bytes}"), || {
            world.all_reduce_into(&input, &mut output, SystemOperation::sum());
        });
        assert!(output.iter().all(|&sum| sum == 2.0));
    }
    for bytes in [8, 1 << 10, 64 << 10, 1 << 20] {
        let mut data = vec![1u8; bytes];
        time(world, format!("ping_pong {bytes}"), || {
            if is_first {
                peer.send(&data);
            }
            peer.receive_into(&mut data);
            if !is_first {
                peer.send(&data);
            }
        });
    }
    for bytes in [8, 1 << 10, 64 << 10] {
        let mut buffers = vec![vec![1u8; bytes]; WINDOW];
        time(world, format!("window {bytes}"), || {
            multiple_scope(WINDOW, |scope, requests| {
                for buffer in &mut buffers {
                    requests.add(match is_first {
                        true => peer.immediate_send(scope, &*buffer),
                        false => peer.immediate_receive_into(scope, buffer),
                    });
                }
                requests.wait_all(&mut Vec::with_capacity(WINDOW));
            });
            if is_first { _ = peer.receive::<u8>() } else { peer.send(&0u8) }
        });
    }
    for cells in [16, 256, 4096] {
        let (mut edges, mut halos) =
            ([(); 4].map(|()| vec![1f64; cells]), [(); 4].map(|()| vec![0f64; cells]));
        time(world, format!("halo {cells}"), || {
            scope(|scope| {
                let mut tags = (0..4).cycle();
                let mut tag = || tags.next().unwrap();
                let receives = halos
                    .each_mut()
                    .map(|it| peer.immediate_receive_into_with_tag(scope, it, tag()));
                let sends =
                    edges.each_ref().map(|it| peer.immediate_send_with_tag(scope, it, tag()));
                receives.into_iter().chain(sends).for_each(|request| request.wait_without_status());
            });
            // A solver's next edges are new data.
            std::mem::swap(&mut edges, &mut halos);
        });
    }
}

/// Prints the slower rank's time for one call, in the median batch.
fn time(world: &SimpleCommunicator, label: String, mut call: impl FnMut()) {
    let mut batch = |calls: usize| {
        world.barrier();
        let (start, mut slowest) = (mpi::time(), 0.0);
        (0..calls).for_each(|_| call());
        world.all_reduce_into(&(mpi::time() - start), &mut slowest, SystemOperation::max());
        slowest
    };
    let mut calls = 1;
    batch(2);
    while batch(calls) < BATCH_SECONDS {
        calls *= 2;
    }
    let mut times = [(); BATCHES].map(|()| batch(calls) / calls as f64);
    times.sort_by(f64::total_cmp);
    if world.rank() == 0 {
        println!("{label} {}", times[BATCHES / 2] * 1e6);
    }
}
