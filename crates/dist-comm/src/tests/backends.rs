//! The rules of the `Backend` trait, checked on every backend.
//!
//! A backend may lack a collective, but must then refuse it and stay usable. Only one whose wire has no
//! room for a fingerprint is excused from noticing that ranks made different calls.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_env::Backend;

use super::run;
use crate::api::Communicator;
use crate::reduce::Op;
use crate::transport::TransportKind as Transport;
use crate::transport::memory::Network;
use crate::types::{ErrorKind, Options, Result};

#[derive(Clone)]
struct Subject {
    options: Options,
    /// What a world with these options reports, which shows that it got the backend under test.
    transport: Transport,
    /// The collectives that it has, if not all.
    only: Option<&'static [&'static str]>,
    sends_fingerprints: bool,
}

impl Subject {
    fn new(options: Options, transport: Transport) -> Self {
        Self { options, transport, only: None, sends_fingerprints: true }
    }

    fn check(self) {
        gives_the_right_results_or_refuses(self.clone());
        blocking_and_nonblocking_calls_match_and_keep_their_order(self.clone());
        no_rank_returns_before_all_have_entered(self.clone());
        a_call_that_is_given_up_leaves_its_buffer_alone(self.clone());
        a_rank_that_closes_early_is_named(self.clone());
        if self.sends_fingerprints {
            ranks_that_make_different_calls_all_get_a_mismatch(self);
        }
    }
}

#[test]
fn shm() {
    Subject::new(Options::default().backend(Backend::Shm), Transport::Shm).check();
}

#[test]
fn schedule_over_tcp() {
    Subject::new(Options::default().backend(Backend::Tcp), Transport::Tcp).check();
}

#[test]
fn schedule_over_a_slow_network() {
    let network = Network::new();
    network.delay(0, 1, Duration::from_micros(300));
    Subject::new(network.options(), Transport::Tcp).check();
}

#[test]
fn mlx_ring() {
    let ring = Subject::new(Options::default().backend(Backend::MlxRing), Transport::MlxRing);
    Subject { only: Some(&["all_reduce", "all_gather"]), sends_fingerprints: false, ..ring }
        .check();
}

/// Element `index` of the input of `rank`.
fn value(rank: usize, index: usize) -> u32 {
    (rank as u32 + 1) * 1_000_003 + index as u32 * 7
}

fn input(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| value(rank, index)).collect()
}

fn sum(ranks: usize, indices: std::ops::Range<usize>) -> Vec<u32> {
    indices.map(|index| (0..ranks).map(|rank| value(rank, index)).sum()).collect()
}

/// Makes the collective of this name with parts of `len` elements. Returns its result, and the right one.
fn call(world: &Communicator, name: &str, len: usize) -> Result<[Vec<u32>; 2]> {
    let (rank, size) = (world.rank(), world.size());
    let (mut data, whole, own) =
        (input(rank, len), input(rank, size * len), rank * len..(rank + 1) * len);
    let mut all = vec![0; size * len];
    Ok(match name {
        "barrier" => world.barrier().map(|()| Default::default())?,
        "broadcast" => world.broadcast(&mut data, 1).map(|()| [data, input(1, len)])?,
        "all_reduce" => world.all_reduce(&mut data, Op::Sum).map(|()| [data, sum(size, 0..len)])?,
        "reduce" => {
            world.reduce(&mut data, Op::Sum, 1)?;
            [data, if rank == 1 { sum(size, 0..len) } else { input(rank, len) }]
        }
        "reduce_scatter" => {
            world.reduce_scatter(&whole, &mut data, Op::Sum).map(|()| [data, sum(size, own)])?
        }
        "scan" => world.scan(&mut data, Op::Sum).map(|()| [data, sum(rank + 1, 0..len)])?,
        "all_gather" => {
            world.all_gather(&data, &mut all)?;
            [all, (0..size).flat_map(|from| input(from, len)).collect()]
        }
        "all_to_all" => {
            world.all_to_all(&whole, &mut all)?;
            [
                all,
                (0..size)
                    .flat_map(|from| own.clone().map(move |index| value(from, index)))
                    .collect(),
            ]
        }
        "allocate" => [world.allocate(len)?.to_vec(), vec![0; len]],
        _ => unreachable!(),
    })
}

fn gives_the_right_results_or_refuses(Subject { options, transport, only, .. }: Subject) {
    let names =
        "barrier broadcast all_reduce reduce reduce_scatter scan all_gather all_to_all allocate";
    for size in [2, 3] {
        run(size, options.clone(), move |world| {
            assert_eq!(world.transport(), transport);
            // Empty, fewer elements than ranks, both sides of the fast path's limit, and several chunks.
            for (len, name) in [0, 1, 512, 513, 70_001]
                .into_iter()
                .flat_map(|len| names.split(' ').map(move |name| (len, name)))
            {
                let result = call(&world, name, len);
                if only.is_none_or(|only| only.contains(&name)) {
                    let [got, expected] = result.unwrap();
                    assert!(got == expected, "{name} of {len} on {size} ranks");
                } else {
                    assert!(
                        matches!(result.unwrap_err().kind(), ErrorKind::Unsupported(_)),
                        "{name}"
                    );
                }
            }
        });
    }
}

/// A blocking call may take the fast path, and a nonblocking one never does.
fn blocking_and_nonblocking_calls_match_and_keep_their_order(subject: Subject) {
    run(2, subject.options, |world| {
        let lengths = (0..60).map(|call| if call % 10 == 9 { 40_000 } else { call });
        if world.rank() == 0 {
            let start = |len| world.nonblocking().all_reduce(input(0, len), Op::Sum);
            let requests: Vec<_> = lengths.map(start).collect();
            // A message that is sent after the collectives must not get in among their bytes.
            world.send(&[u32::MAX], 1, 0).unwrap();
            for got in requests.into_iter().map(|request| request.wait().unwrap()) {
                assert!(got == sum(2, 0..got.len()));
            }
        } else {
            for [got, expected] in lengths.map(|len| call(&world, "all_reduce", len).unwrap()) {
                assert!(got == expected);
            }
            let mut message = [0];
            world.recv(&mut message, 0, 0).unwrap();
            assert_eq!(message, [u32::MAX]);
        }
    });
}

fn no_rank_returns_before_all_have_entered(Subject { options, only, .. }: Subject) {
    let entered = Arc::new(AtomicUsize::new(0));
    run(3, options, move |world| {
        // The rooted ones matter most: their data alone would let some rank return early.
        let names =
            only.unwrap_or(&["barrier", "broadcast", "reduce", "scan", "all_reduce", "all_gather"]);
        for (round, name) in names.iter().enumerate() {
            if world.rank() == 2 {
                std::thread::sleep(Duration::from_millis(20));
            }
            entered.fetch_add(1, Ordering::SeqCst);
            call(&world, name, 4).unwrap();
            assert!(entered.load(Ordering::SeqCst) >= 3 * (round + 1), "{name}");
        }
    });
}

fn a_call_that_is_given_up_leaves_its_buffer_alone(subject: Subject) {
    let step = Arc::new(Barrier::new(2));
    run(2, subject.options.op_timeout(Duration::from_millis(300)), move |world| {
        let mut data = input(world.rank(), 100_000);
        if world.rank() == 1 {
            step.wait();
            assert!(world.all_reduce(&mut data, Op::Sum).is_err());
            step.wait();
            return;
        }
        let error = world.all_reduce(&mut data, Op::Sum).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout { .. }), "{error}");
        assert_eq!(error.culprit(), Some(1));
        data.fill(9);
        // The late rank makes its call between these two, and this rank's threads read what it sends.
        step.wait();
        step.wait();
        world.comm().process.progress.progress_all(false);
        assert!(data.iter().all(|&element| element == 9));
    });
}

fn a_rank_that_closes_early_is_named(subject: Subject) {
    run(2, subject.options, |world| {
        if world.rank() == 0 {
            let error = call(&world, "all_reduce", 4).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::PeerLeft { peer, .. } if peer.rank == 1),
                "{error}"
            );
            assert!(call(&world, "all_gather", 4).is_err(), "a failed communicator stays failed");
        }
    });
}

fn ranks_that_make_different_calls_all_get_a_mismatch(subject: Subject) {
    for odd in [("all_reduce", 5), ("all_gather", 4), ("barrier", 0), ("all_reduce", 70_001)] {
        run(3, subject.options.clone(), move |world| {
            let (name, len) = if world.rank() == 2 { odd } else { ("all_reduce", 4) };
            let error = call(&world, name, len).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Mismatch { .. }), "{error}");
            assert_eq!(error.culprit() == Some(2), world.rank() != 2, "{error}");
        });
    }
}
