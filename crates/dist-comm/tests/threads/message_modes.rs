//! The ways to send and receive that programs ported from MPI expect.

use std::time::Duration;

use dist_comm::{ANY_SOURCE, ANY_TAG, Communicator, Dtype, NULL_PEER};

use crate::errors::{assert_invalid, assert_mismatch, parties};
use crate::world::{everywhere, on_a_pair};

#[test]
fn a_partial_receive_leaves_the_rest_of_its_buffer_alone() {
    const ROOM: usize = 200_000;
    on_a_pair(|world| {
        let lengths = [0, 1, 999, 100_000, ROOM, ROOM + 1];
        if world.rank() == 0 {
            let sent = lengths.iter().try_for_each(|&len| world.send(&vec![1u16; len], 1, 0));
            return assert_eq!(sent.unwrap_err().culprit(), Some(1));
        }
        let partial = world.with_partial_receives();
        for (index, len) in lengths[..5].iter().copied().enumerate() {
            let mut buffer = vec![9u16; ROOM];
            let status = match index % 2 {
                0 => partial.recv(&mut buffer, 0, 0),
                _ => partial.scope(|scope| Ok(scope.recv(&mut buffer, 0, 0).wait()?.1)),
            };
            assert_eq!(status.unwrap().count, len);
            assert!(buffer == [vec![1; len], vec![9; ROOM - len]].concat());
        }
        let error = partial.recv(&mut vec![0u16; ROOM], 0, 0).unwrap_err();
        assert_mismatch(&error, ["200001 x u16", "at most 200000 x u16"]);
        assert!(parties(&error).iter().all(|it| it.location.as_ref().unwrap().contains(file!())));
    });
}

#[test]
fn a_synchronous_send_waits_for_its_receive_but_not_for_a_probe() {
    everywhere(&[1, 2], |world| {
        let (peer, synchronous) = (world.size() - 1 - world.rank(), world.with_synchronous_sends());
        for len in [0, 1, 100_000] {
            let send = synchronous.nonblocking().send(vec![3u8; len], peer, 0);
            assert_eq!(world.probe(peer, 0).unwrap().count, len);
            assert!(!send.wait_timeout(Duration::from_millis(10)));
            world.barrier().unwrap();
            assert_eq!(world.recv_vec::<u8>(peer, 0).unwrap().0, vec![3; len]);
            send.wait().unwrap();
            let mut back = vec![0u8; len];
            synchronous.send_recv(&vec![4u8; len], peer, 1, &mut back, peer, 1).unwrap();
            assert_eq!(back, vec![4; len]);
        }
    });
}

#[test]
fn a_shift_in_place_needs_no_special_case_at_the_ends() {
    everywhere(&[1, 3], |world| {
        let (rank, size) = (world.rank(), world.size());
        let next = if rank + 1 < size { rank + 1 } else { NULL_PEER };
        let previous = rank.checked_sub(1).unwrap_or(NULL_PEER);
        for len in [1, 100_000] {
            let mut data = vec![rank; len];
            let status = world.send_recv_in_place(&mut data, next, 4, previous, 4).unwrap();
            assert_eq!((status.source, status.count), (previous, if rank == 0 { 0 } else { len }));
            assert!(data == vec![rank.saturating_sub(1); len]);
        }
    });
}

#[test]
fn every_call_with_the_null_peer_is_over_at_once() {
    let (world, mut buffer) = (Communicator::alone(), [5u8]);
    let calls = world.with_synchronous_sends().nonblocking();
    world.send(&buffer, NULL_PEER, 0).unwrap();
    assert!(calls.send(buffer, NULL_PEER, 0).test());
    let message = world.try_probe_matched(NULL_PEER, 0).unwrap().unwrap();
    let statuses = [
        world.recv(&mut buffer, NULL_PEER, ANY_TAG).unwrap(),
        world.recv_vec::<u8>(NULL_PEER, 0).unwrap().1,
        world.probe(NULL_PEER, 0).unwrap(),
        world.try_probe(NULL_PEER, 0).unwrap().unwrap(),
        world.probe_matched(NULL_PEER, 0).unwrap().recv(&mut buffer).unwrap(),
        calls.recv(vec![0u8], NULL_PEER, 0).wait().unwrap().1,
        calls.recv_vec::<u8>(NULL_PEER, 0).wait().unwrap().1,
        calls.recv_matched(vec![0u8], message).wait().unwrap().1,
    ];
    assert!(statuses.iter().all(|status| (status.source, status.count) == (NULL_PEER, 0)));
    assert_eq!((buffer, world.try_probe(ANY_SOURCE, ANY_TAG).unwrap()), ([5], None));
    assert_invalid(world.send(&buffer, 0usize.wrapping_sub(1), 0), "there is no rank");
}

#[test]
fn threads_that_probe_for_a_match_each_receive_the_message_that_they_saw() {
    const EACH: usize = 40;
    on_a_pair(|world| {
        if world.rank() == 0 {
            return (0..3 * EACH).for_each(|it| world.send(&vec![it; it * it], 1, 0).unwrap());
        }
        let receive = |index: usize| {
            let message = world.probe_matched(ANY_SOURCE, ANY_TAG).unwrap();
            let mut data = vec![0usize; message.status().count];
            match index % 2 {
                0 => _ = message.recv(&mut data).unwrap(),
                _ => data = world.nonblocking().recv_matched(data, message).wait().unwrap().0,
            }
            assert!(data.iter().all(|it| it * it == data.len()));
            data.len().isqrt()
        };
        let mut seen: Vec<_> = std::thread::scope(|threads| {
            let threads =
                [(); 3].map(|()| threads.spawn(|| Vec::from_iter((0..EACH).map(receive))));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..3 * EACH));
    });
}

#[test]
fn a_matched_message_belongs_to_its_communicator() {
    let world = Communicator::alone();
    let other = world.duplicate().unwrap();
    world.send(&[1u8], 0, 0).unwrap();
    let message = world.probe_matched(0, 0).unwrap();
    assert_invalid(other.nonblocking().recv_matched(vec![0u8], message).wait(), "another");
    assert_eq!(world.recv_vec::<u8>(0, 0).unwrap().0, [1]);
}

#[test]
fn an_empty_message_is_of_any_type() {
    on_a_pair(|world| {
        let peer = 1 - world.rank();
        (0..2).for_each(|_| world.send(&[0u8; 0], peer, 0).unwrap());
        assert_eq!(world.recv_vec::<f64>(peer, 0).unwrap().0.len(), 0);
        assert_eq!(world.recv(&mut [0f32; 0], peer, 0).unwrap().count, 0);
        world.barrier().unwrap();
    });
}

#[test]
fn bytes_with_a_type_chosen_at_run_time_match_typed_messages() {
    on_a_pair(|world| {
        let values = [1.5f32, -2.0];
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        if world.rank() == 0 {
            assert_eq!(world.recv_vec::<f32>(1, 0).unwrap().0, values);
            return (0..2).for_each(|_| world.send(&values, 1, 0).unwrap());
        }
        let (floats, mut unaligned) = (world.with_dtype(Dtype::F32), [0u8; 9]);
        assert_invalid(floats.send(&bytes[1..], 0, 0), "7 bytes");
        floats.send(bytes, 0, 0).unwrap();
        assert_eq!(floats.recv(&mut unaligned[1..], 0, 0).unwrap().count, 2);
        let (received, status) = floats.nonblocking().recv_vec::<u8>(0, 0).wait().unwrap();
        assert_eq!((&unaligned[1..], &received[..], status.count), (bytes, bytes, 2));
    });
}

#[test]
fn bytes_that_are_no_valid_element_never_reach_a_receiver() {
    let (world, mut flags) = (Communicator::alone(), [true; 3]);
    (0..2).for_each(|_| world.with_dtype(Dtype::Bool).send(&[1u8, 7, 0], 0, 0).unwrap());
    world
        .scope(|scope| {
            std::mem::forget(scope.recv(&mut flags, 0, 0));
            Ok(())
        })
        .unwrap();
    for flags in [&flags[..], &world.recv_vec::<bool>(0, 0).unwrap().0] {
        assert_eq!(bytemuck::cast_slice::<bool, u8>(flags), [1, 0, 0]);
    }
}
