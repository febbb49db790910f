//! A deadline for each call, and failing a communicator on purpose.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use dist_comm::{ANY_SOURCE, Communicator, Error, ErrorKind, Op};

use crate::world::{Layout, join, on_a_pair, run};

const BRIEF: Duration = Duration::from_millis(30);

#[track_caller]
fn assert_timed_out(error: &Error, rank: usize) {
    let ErrorKind::Timeout { missing, after, .. } = error.kind() else { panic!("{error}") };
    assert_eq!((missing.len(), missing[0].rank, *after), (1, rank, BRIEF), "{error}");
}

#[test]
fn a_receive_or_probe_that_times_out_fails_nothing_and_its_message_still_arrives() {
    type Wait = fn(&Communicator) -> Error;
    let waits: [Wait; 8] = [
        |brief| brief.recv(&mut [0u8], 1, 0).unwrap_err(),
        |brief| brief.recv_vec::<u8>(ANY_SOURCE, 0).unwrap_err(),
        |brief| brief.probe(1, 0).unwrap_err(),
        |brief| brief.probe_matched(1, 0).unwrap_err(),
        |brief| brief.send_recv(&[0u8; 0], dist_comm::NULL_PEER, 0, &mut [0u8], 1, 0).unwrap_err(),
        |brief| brief.nonblocking().recv(vec![0u8], 1, 0).wait().unwrap_err(),
        |brief| {
            let request = brief.nonblocking().recv_vec::<u8>(1, 0);
            while !request.test() {}
            request.wait().unwrap_err()
        },
        |brief| {
            let scoped = brief.scope(|scope| {
                scope.recv(vec![0u8], 1, 0);
                Ok(())
            });
            scoped.unwrap_err()
        },
    ];
    on_a_pair(move |world| {
        for (index, wait) in (0u8..).zip(waits) {
            if world.rank() == 0 {
                let start = Instant::now();
                assert_timed_out(&wait(&world.with_timeout(BRIEF)), 1);
                assert!(start.elapsed() >= BRIEF);
            }
            world.barrier().unwrap();
            match world.rank() {
                0 => assert_eq!(world.recv_vec::<u8>(1, 0).unwrap().0, [index]),
                _ => world.send(&[index], 0, 0).unwrap(),
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_long_message_survives_receives_that_time_out_halfway() {
    on_a_pair(|world| {
        let data = Vec::from_iter(0..2_000_000u32);
        if world.rank() == 1 {
            return world.send(&data, 0, 0).unwrap();
        }
        let (hasty, mut buffer) = (world.with_timeout(Duration::ZERO), vec![0; data.len()]);
        world.probe(1, 0).unwrap();
        while hasty.recv(&mut buffer, 1, 0).is_err() {
            world.health().unwrap();
            buffer.fill(0);
        }
        assert!(buffer == data);
    });
}

#[test]
fn a_send_or_collective_that_times_out_fails_that_communicator_alone() {
    type Call = fn(&Communicator) -> Error;
    let calls: [Call; 5] = [
        |part| part.with_timeout(BRIEF).send(&vec![0u8; 1 << 20], 1, 0).unwrap_err(),
        |part| part.with_timeout(BRIEF).with_synchronous_sends().send(&[0u8], 1, 0).unwrap_err(),
        |part| part.with_timeout(BRIEF).all_reduce(&mut [0u8], Op::Sum).unwrap_err(),
        |part| part.with_timeout(BRIEF).nonblocking().barrier().wait().unwrap_err(),
        // The deadline holds while the call waits behind one that has none.
        |part| {
            let _ahead = part.nonblocking().barrier();
            part.with_timeout(BRIEF).nonblocking().barrier().wait().unwrap_err()
        },
    ];
    for layout in [Layout::Shm, Layout::Tcp] {
        // A close that waited for a call which has timed out would hang the test.
        let options = move |rank| layout.options(rank).peer_timeout(Duration::from_secs(3600));
        join(2, options, move |world| {
            let world = world.unwrap();
            for call in calls {
                let part = world.duplicate().unwrap();
                let error = match world.rank() {
                    0 => call(&part),
                    _ => part.recv(&mut [0u8], 0, 99).unwrap_err(),
                };
                assert_timed_out(&error, 1);
                assert_timed_out(&part.health().unwrap_err(), 1);
                drop(part);
                world.barrier().unwrap();
            }
        });
    }
}

#[test]
fn a_handles_timeout_takes_the_place_of_the_jobs() {
    let options = |rank| Layout::Shm.options(rank).op_timeout(Duration::from_millis(1000));
    join(2, options, |world| {
        let world = world.unwrap();
        let (patient, mut value) = (world.with_timeout(Duration::MAX), [world.rank()]);
        if world.rank() == 0 {
            std::thread::sleep(Duration::from_millis(1600));
            patient.send(&[5u8], 1, 0).unwrap();
            patient.broadcast(&mut value, 0).unwrap();
        } else {
            let request = patient.nonblocking().recv_vec::<u8>(0, 0);
            patient.broadcast(&mut value, 0).unwrap();
            assert_eq!((value, request.wait().unwrap().0), ([0], vec![5]));
        }
        // The job's timeout still fails the communicator, even for a receive that nobody waits for.
        let _request = (world.rank() == 0).then(|| world.nonblocking().recv_vec::<u8>(1, 0));
        while world.health().is_ok() {
            std::thread::sleep(BRIEF);
        }
        let error = world.health().unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Timeout { .. }) && error.culprit() == Some(1),
            "{error}"
        );
    });
}

#[test]
fn a_wait_that_times_out_leaves_its_request_alone() {
    on_a_pair(|world| {
        if world.rank() == 1 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            return world.all_reduce(&mut [1u8], Op::Sum).unwrap();
        }
        let sum = world.nonblocking().all_reduce(vec![1u8], Op::Sum);
        assert!(!sum.wait_timeout(BRIEF));
        world.send(&[0u8; 0], 1, 0).unwrap();
        assert!(sum.wait_timeout(Duration::MAX));
        assert_eq!(sum.wait().unwrap(), [2]);
    });
}

#[test]
fn any_thread_can_revoke_a_communicator_and_so_end_all_its_waits() {
    for layout in [Layout::Shm, Layout::Tcp] {
        run(layout, 3, |world| {
            let part = world.duplicate().unwrap();
            let error = std::thread::scope(|threads| match world.rank() {
                0 => {
                    threads.spawn(|| {
                        std::thread::sleep(BRIEF);
                        part.revoke(&"shutting down é".repeat(100_000));
                    });
                    part.recv(&mut [0u8], ANY_SOURCE, 0).unwrap_err()
                }
                1 => part.barrier().unwrap_err(),
                _ => part.send(&vec![0u8; 1 << 20], 1, 0).unwrap_err(),
            });
            let ErrorKind::PeerFailed { peer, reason, .. } = error.kind() else {
                panic!("{error}")
            };
            assert!(peer.rank == 0 && reason.contains("shutting down"), "{error}");
            world.barrier().unwrap();
            assert_eq!(part.shrink().unwrap().size(), 3);
        });
    }
}

#[test]
fn a_short_send_meets_any_deadline_while_its_receiver_computes() {
    let computing = Arc::new(Barrier::new(2));
    join(
        2,
        |rank| Layout::Shm.options(rank),
        move |world| {
            let (world, message) = (world.unwrap(), vec![7u8; 32 << 10]);
            let peer = 1 - world.rank();
            world.send_recv(&[0u8], peer, 0, &mut [0u8], peer, 0).unwrap();
            computing.wait();
            if world.rank() == 0 {
                // A sender that is also receiving would rather leave the copying to its peer.
                let reply = world.nonblocking().recv_vec::<u8>(1, 2);
                let sent = world.with_timeout(Duration::from_nanos(1)).send(&message, 1, 1);
                computing.wait();
                sent.and(reply.wait()).unwrap();
            } else {
                computing.wait();
                assert_eq!(world.recv_vec::<u8>(0, 1).unwrap().0, message);
                world.send(&[0u8], 0, 2).unwrap();
            }
        },
    );
}

#[test]
fn a_timeout_in_a_deadlock_shows_who_waits_for_whom_at_the_lines_that_were_named() {
    run(Layout::Shm, 2, |world| {
        let named = world.with_location("train.py", 10 + world.rank() as u32);
        let patient = named.with_timeout(Duration::from_secs(8));
        let result = match world.rank() {
            0 => patient.barrier(),
            _ => named.recv(&mut [0u8], 0, 7).map(drop),
        };
        let text = result.unwrap_err().to_string();
        let waits = "rank 0 waits in barrier #1 at train.py:10 (for rank 1); \
                     rank 1 waits in recv(rank 0, tag 7) at train.py:11";
        assert!(text.contains(waits), "{text}");
        assert_eq!(world.likely_deadlock().as_deref(), Some(waits));
        world.barrier().unwrap_err();
        assert_eq!(world.likely_deadlock(), None);
    });
}
