//! Tagged messages.

use std::sync::Barrier;
use std::time::Duration;

use dist_comm::{ANY_SOURCE, ANY_TAG, Communicator, Error, ErrorKind, Request};

use crate::errors::assert_mismatch;
use crate::world::{Layout, everywhere, run};

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + index / 251 + seed) as u8).collect()
}

#[test]
fn any_length_goes_round_a_ring() {
    everywhere(&[1, 2, 3], |world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        for len in [0, 1, 8, 9, 4000, 4096, 65_536, 65_537, 3_000_001] {
            let mut buffer = vec![0; len];
            let status =
                world.send_recv(&pattern(rank, len), next, 7, &mut buffer, previous, 7).unwrap();
            assert_eq!((status.source, status.tag, status.count), (previous, 7, len));
            assert!(buffer == pattern(previous, len));
        }
    });
}

#[test]
fn messages_keep_their_order_for_each_sender_and_tag() {
    // Long ones wait at the sender and short ones do not; neither may overtake.
    let len = |index: usize| [1, 300, 100_000][index % 3] + index;
    everywhere(&[3], move |world| {
        if world.rank() > 0 {
            (0..200).for_each(|index| world.send(&pattern(index, len(index)), 0, 5).unwrap());
            return;
        }
        let mut next = [0; 3];
        for _ in 0..400 {
            let (bytes, status) = world.recv_vec::<u8>(ANY_SOURCE, ANY_TAG).unwrap();
            assert!(bytes == pattern(next[status.source], len(next[status.source])));
            next[status.source] += 1;
        }
    });
}

#[test]
fn blocking_and_nonblocking_calls_keep_one_order() {
    // Inside a cache line, in one record, in several, and waiting at the sender.
    let len = |index: usize| [0, 8, 1, 900, 8, 16_300, 8, 20_000, 3, 70_000][index * 7 % 10];
    run(Layout::Shm, 2, move |world| {
        let (calls, other) = (world.nonblocking(), world.duplicate().unwrap());
        let (peer, mut requests) = (1 - world.rank(), Vec::new());
        // Each sends a burst in turn, which is sometimes longer than the pipe and the credit.
        for (round, burst) in (0..300).map(|round| (round, [1, 1, 2, 5, 1, 40][round % 6])) {
            let indices = round..round + burst;
            if round % 2 == world.rank() {
                for index in indices {
                    match index % 7 {
                        0 => requests.push(calls.send(pattern(index, len(index)), peer, 1)),
                        _ => world.send(&pattern(index, len(index)), peer, 1).unwrap(),
                    }
                }
                other.send(&[round], peer, 1).unwrap();
                continue;
            }
            let mut earlier = Vec::new();
            for index in indices {
                let mut buffer = vec![0; len(index)];
                if index % 11 == 0 {
                    earlier.push((index, calls.recv(buffer, peer, 1)));
                } else {
                    let status = world.recv(&mut buffer, peer, ANY_TAG).unwrap();
                    assert_eq!((status.source, status.tag, status.count), (peer, 1, len(index)));
                    assert!(buffer == pattern(index, len(index)), "message {index}");
                }
            }
            let mut theirs = [0];
            other.recv(&mut theirs, peer, 1).unwrap();
            assert_eq!(theirs, [round]);
            for (index, request) in earlier {
                assert!(request.wait().unwrap().0 == pattern(index, len(index)), "message {index}");
            }
        }
        Request::wait_all(requests).unwrap();
    });
}

#[test]
fn a_message_on_a_busy_link_must_fit_like_any_other() {
    run(Layout::Shm, 2, |world| {
        let peer = 1 - world.rank();
        world.send_recv(&[0u32], peer, 0, &mut [0u32], peer, 0).unwrap();
        if world.rank() == 0 {
            world.send(&[1u32], 1, 1).unwrap();
            world.send(&[2u32], 1, 2).unwrap();
        }
        world.barrier().unwrap();
        if world.rank() == 1 {
            let mut value = [0u32];
            for tag in [2, 1] {
                world.recv(&mut value, 0, tag).unwrap();
                assert_eq!(value, [tag]);
            }
            world.send(&[3u32], 0, 3).unwrap();
        } else {
            let error = world.recv(&mut [0f32], 1, 3).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Mismatch { .. }), "{error}");
        }
    });
}

#[test]
fn a_tag_picks_out_a_later_message_and_a_probe_takes_nothing() {
    everywhere(&[2], |world| {
        if world.rank() == 0 {
            world.barrier().unwrap();
            world.send(&[1.5f32; 3], 1, 10).unwrap();
            world.send(&[2u16], 1, u32::MAX).unwrap();
            return;
        }
        assert_eq!(world.try_probe(ANY_SOURCE, ANY_TAG).unwrap(), None);
        world.barrier().unwrap();
        assert_eq!(world.recv_vec::<u16>(0, u32::MAX).unwrap().0, [2]);
        let status = world.probe(0, ANY_TAG).unwrap();
        assert_eq!((status.source, status.tag, status.count), (0, 10, 3));
        assert_eq!(world.try_probe(ANY_SOURCE, 10).unwrap(), Some(status));
        assert_eq!(world.recv_vec::<f32>(0, 10).unwrap().0, [1.5; 3]);
    });
}

#[test]
fn what_was_sent_arrives_after_its_sender_has_left() {
    everywhere(&[2, 3], |world| match world.rank() {
        0 => (0..3).for_each(|index| world.send(&pattern(index, 50_000), 1, 0).unwrap()),
        1 => {
            std::thread::sleep(Duration::from_millis(100));
            (0..3).for_each(|index| {
                assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == pattern(index, 50_000))
            });
            for source in [0.into(), ANY_SOURCE] {
                let error = world.recv(&mut [0u8], source, 0).unwrap_err();
                assert!(
                    matches!(
                        error.kind(),
                        ErrorKind::PeerLeft { .. } | ErrorKind::PeerUnreachable { .. }
                    ),
                    "{error}"
                );
            }
            assert_eq!(world.send(&[0u8], 0, 0).unwrap_err().culprit(), Some(0));
            world.health().unwrap();
        }
        _ => {}
    });
}

#[test]
fn a_peer_that_closed_the_communicator_ends_the_wait_though_it_runs_on() {
    type Wait = fn(&Communicator) -> Error;
    let waits: [Wait; 4] = [
        |part| part.recv(&mut [0u8], 1, 1).unwrap_err(),
        |part| part.recv_vec::<u8>(ANY_SOURCE, 1).unwrap_err(),
        |part| part.probe(1, 1).unwrap_err(),
        |part| part.send(&[0u8; 1 << 20], 1, 1).unwrap_err(),
    ];
    // Before the inquiry, or after it.
    let pauses = [Duration::ZERO, Duration::from_millis(600)];
    let check = |layout, wait: Wait, pause| {
        // The peers stay out of every call meanwhile, so their control threads must answer.
        let is_over = Barrier::new(3);
        run(layout, 3, move |world| {
            let part = world.duplicate().unwrap();
            if part.rank() == 0 {
                let error = wait(&part);
                assert!(matches!(error.kind(), ErrorKind::PeerLeft { .. }), "{error}");
                assert_eq!(part.recv_vec::<u8>(2, 0).unwrap().0, [7]);
                part.health().unwrap();
            } else {
                if part.rank() == 2 {
                    part.send(&[7u8], 0, 0).unwrap();
                }
                std::thread::sleep(pause);
                part.close();
            }
            is_over.wait();
            world.barrier().unwrap();
        });
    };
    std::thread::scope(|cases| {
        for (wait, pause) in waits.into_iter().flat_map(|wait| pauses.map(|pause| (wait, pause))) {
            cases
                .spawn(move || [Layout::Shm, Layout::Tcp].map(|layout| check(layout, wait, pause)));
        }
    });
}

#[test]
fn a_receive_from_anyone_waits_for_the_last_peer_that_has_not_closed() {
    run(Layout::Pairs, 4, |world| {
        let part = world.duplicate().unwrap();
        match part.rank() {
            0 => assert_eq!(part.recv(&mut [0u8], ANY_SOURCE, 0).unwrap().source, 3),
            3 => {
                std::thread::sleep(Duration::from_millis(1200));
                part.send(&[1u8], 0, 0).unwrap();
            }
            _ => {}
        }
        drop(part);
        world.barrier().unwrap();
    });
}

#[test]
fn a_message_of_another_length_or_type_is_a_mismatch() {
    for (len, expected) in [(4, "3 x u32"), (100_000, "3 x u32"), (3, "3 x f32")] {
        everywhere(&[2], move |world| {
            let error = match (world.rank(), expected) {
                (0, _) => {
                    world.send(&vec![0u32; len], 1, 9).and_then(|()| world.barrier()).unwrap_err()
                }
                (_, "3 x u32") => world.recv(&mut [0u32; 3], 0, 9).unwrap_err(),
                _ => world.recv(&mut [0f32; 3], 0, 9).unwrap_err(),
            };
            assert_mismatch(&error, [&format!("{len} x u32 with tag 9"), expected]);
            assert_eq!(error.culprit(), Some(1 - world.rank()));
        });
    }
}
