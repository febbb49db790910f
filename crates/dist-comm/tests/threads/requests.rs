//! Giving up on a request loses nothing, and holds up nobody.

use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use dist_comm::{ANY_SOURCE, ANY_TAG, AnyRequest, ErrorKind, Op, Request, wait_some};

use crate::errors::assert_invalid;
use crate::world::{Layout, join, on_a_pair, run};

/// In a cache line, in one record, in several, and waiting at the sender.
const LENGTHS: [usize; 6] = [1, 8, 1000, 60_000, 100_000, 8 << 20];

#[test]
fn a_dropped_receive_puts_its_message_back_at_any_length_and_moment() {
    on_a_pair(|world| {
        for (len, pause) in LENGTHS.into_iter().flat_map(|len| [(len, 0), (len, 1), (len, 50)]) {
            if world.rank() == 1 {
                (1..=2u8).for_each(|value| world.send(&vec![value; len], 0, 0).unwrap());
                continue;
            }
            let (calls, pause) = (world.nonblocking(), Duration::from_millis(pause));
            let into_a_buffer = calls.recv(vec![0u8; len], 1, 0);
            std::thread::sleep(pause);
            drop(into_a_buffer);
            let of_any_length = calls.recv_vec::<u8>(ANY_SOURCE, ANY_TAG);
            of_any_length.wait_timeout(pause);
            drop(of_any_length);
            for value in 1..=2u8 {
                assert!(world.recv_vec::<u8>(1, 0).unwrap().0 == vec![value; len], "{len} bytes");
            }
        }
    });
}

#[test]
fn a_receive_in_a_select_loses_no_message() {
    const MESSAGES: usize = 300;
    let len = |index: usize| [1, 100, 30_000][index % 3];
    on_a_pair(move |world| {
        if world.rank() == 1 {
            for index in 0..MESSAGES {
                world.send(&vec![index; len(index)], 0, 0).unwrap();
                std::thread::sleep(Duration::from_micros(index as u64 % 7 * 400));
            }
            return;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let ticks = runtime.block_on(async {
            let (mut tick, mut ticks, mut index) =
                (tokio::time::interval(Duration::from_millis(1)), 0, 0);
            while index < MESSAGES {
                tokio::select! {
                    received = world.nonblocking().recv_vec::<usize>(1, 0) => {
                        assert!(received.unwrap().0 == vec![index; len(index)], "message {index}");
                        index += 1;
                    }
                    _ = tick.tick() => ticks += 1,
                }
            }
            ticks
        });
        assert!(ticks > 0, "no receive was ever dropped");
    });
}

#[test]
fn an_awaited_receive_is_woken_by_a_failure_and_by_its_deadline() {
    on_a_pair(|world| {
        if world.rank() == 1 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            return world.revoke("on purpose");
        }
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let brief = world.with_timeout(Duration::from_millis(20)).nonblocking();
        let error = runtime.block_on(brief.recv_vec::<u8>(1, 0)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout { .. }), "{error}");
        world.send(&[0u8; 0], 1, 0).unwrap();
        let error = runtime.block_on(world.nonblocking().recv_vec::<u8>(1, 0)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PeerFailed { .. }), "{error}");
    });
}

#[test]
fn a_discarded_reply_frees_its_worker() {
    const REPLY: usize = 400_000;
    on_a_pair(|world| {
        if world.rank() == 1 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            return (1..=2).for_each(|tag| world.send(&vec![tag as u8; REPLY], 0, tag).unwrap());
        }
        let reply = world.nonblocking().recv_vec::<u8>(1, 1);
        assert!(!reply.wait_timeout(Duration::from_millis(5)));
        reply.discard();
        // Its peer leaves without sending this one, which is no error.
        world.nonblocking().recv(vec![0u8], 1, 3).discard();
        world.send(&[0u8; 0], 1, 0).unwrap();
        let (bytes, status) = world.recv_vec::<u8>(1, ANY_TAG).unwrap();
        assert!(status.tag == 2 && bytes == vec![2; REPLY]);
        assert!(matches!(world.probe(1, 3).unwrap_err().kind(), ErrorKind::PeerLeft { .. }));
        world.health().unwrap();
    });
}

#[test]
fn an_abandoned_collective_holds_up_a_close_for_at_most_the_peer_timeout() {
    for layout in [Layout::Shm, Layout::Tcp] {
        let closed = Arc::new(Barrier::new(2));
        let options = move |rank| layout.options(rank).peer_timeout(Duration::from_secs(3));
        join(2, options, move |world| {
            let world = world.unwrap();
            let [joined, missed] = [(); 2].map(|()| world.duplicate().unwrap());
            let mut sum = [1u32];
            if world.rank() == 0 {
                for part in [joined, missed] {
                    drop(part.nonblocking().all_reduce(vec![1u32], Op::Sum));
                }
                closed.wait();
            } else {
                std::thread::sleep(Duration::from_millis(100));
                joined.all_reduce(&mut sum, Op::Sum).unwrap();
                assert_eq!(sum, [2]);
                closed.wait();
                // The news travels by another way than the barrier of these threads.
                while missed.health().is_ok() {
                    std::thread::yield_now();
                }
                let error = missed.all_reduce(&mut sum, Op::Sum).unwrap_err();
                assert_eq!(error.culprit(), Some(0), "{error}");
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_buffer_with_its_elements_inside_it_may_move_with_its_request() {
    struct Inline([u64; 3]);
    impl AsMut<[u64]> for Inline {
        fn as_mut(&mut self) -> &mut [u64] {
            &mut self.0
        }
    }
    impl dist_comm::OutputBuffer<u64> for Inline {}
    on_a_pair(|world| {
        let (peer, calls) = (1 - world.rank(), world.with_synchronous_sends().nonblocking());
        let receives = Vec::from_iter((0..20).map(|_| calls.recv(Inline([0; 3]), peer, 0)));
        let sends = Vec::from_iter((0..10).map(|value| calls.send([value as u64; 3], peer, 0)));
        (10..20).for_each(|value| drop(calls.send([value as u64; 3], peer, 0)));
        for (value, (buffer, _)) in (0..).zip(Request::wait_all(receives).unwrap()) {
            assert_eq!(buffer.0, [value; 3]);
        }
        assert_eq!(Request::wait_all(sends).unwrap()[9], [9; 3]);
    });
}

#[test]
fn requests_of_different_types_are_waited_for_together() {
    on_a_pair(|world| {
        if world.rank() == 1 {
            let go = || world.recv(&mut [0u8; 0], 0, 9).unwrap();
            go();
            world.send(&[7u16], 0, 1).unwrap();
            go();
            world.recv(&mut [0f32], 0, 0).unwrap();
            return world.barrier().unwrap();
        }
        let calls = world.with_synchronous_sends().nonblocking();
        let (send, barrier) = (calls.send(vec![1f32], 1, 0), calls.barrier());
        let mut receive = Some(calls.recv_vec::<u16>(1, 1));
        let all: [&dyn AnyRequest; 3] = [&send, &receive, &barrier];
        for timeout in [0, 5] {
            assert_eq!(wait_some(&all, 1, Some(Duration::from_millis(timeout))), [0usize; 0]);
        }
        world.send(&[0u8; 0], 1, 9).unwrap();
        assert_eq!(wait_some(&all, 1, None), [1]);
        assert_eq!(wait_some(&all, 3, Some(Duration::ZERO)), [1]);
        assert_eq!(receive.take().unwrap().wait().unwrap().0, [7]);

        world.send(&[0u8; 0], 1, 9).unwrap();
        let all: [&dyn AnyRequest; 3] = [&send, &receive, &barrier];
        // Polling alone must get there too.
        while wait_some(&all, 1, Some(Duration::ZERO)).is_empty() {}
        assert_eq!(wait_some(&all, 3, None), [0, 2]);
        assert_eq!(wait_some(&[receive], 1, None), [0usize; 0]);
    });
}

#[test]
fn short_sends_that_are_held_for_company_leave_without_another_call() {
    let received = Arc::new(Barrier::new(2));
    run(Layout::Tcp, 2, move |world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            let _sends = Vec::from_iter((0..100u32).map(|it| world.nonblocking().send([it], 1, 0)));
            received.wait();
        } else {
            (0..100u32).for_each(|it| assert_eq!(world.recv_vec::<u32>(0, 0).unwrap().0, [it]));
            received.wait();
        }
    });
}

#[test]
fn a_refused_collective_in_a_queue_leaves_the_rest_in_step() {
    on_a_pair(|world| {
        // Rank 0 makes all its calls before any can finish.
        if world.rank() == 1 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
        }
        let calls = world.nonblocking();
        let first = calls.all_reduce(vec![1u8], Op::Sum);
        let refused = calls.broadcast(vec![0u8], 5);
        let last = calls.all_reduce(vec![2u8], Op::Sum);
        if world.rank() == 0 {
            world.send(&[0u8; 0], 1, 0).unwrap();
        }
        assert_eq!(last.wait().unwrap(), [4]);
        assert_invalid(refused.wait(), "root 5");
        assert_eq!(first.wait().unwrap(), [2]);
    });
}

#[test]
fn a_message_that_is_put_back_passes_a_receive_that_it_does_not_fit() {
    let world = dist_comm::Communicator::alone();
    let [header, body, next] =
        [4, 100, 4].map(|len| world.nonblocking().recv(vec![0u8; len], 0, 0));
    world.send(&[1u8; 4], 0, 0).unwrap();
    drop(header);
    assert_eq!(next.wait().unwrap().0, [1; 4]);
    world.send(&[2u8; 100], 0, 0).unwrap();
    assert_eq!(body.wait().unwrap().0, [2; 100]);
}

#[test]
fn a_discarded_receive_outlasts_every_timeout() {
    let options = |rank| Layout::Shm.options(rank).op_timeout(Duration::from_millis(500));
    join(2, options, |world| {
        let (world, reply) = (world.unwrap(), vec![0u8; 400_000]);
        if world.rank() == 0 {
            world.with_timeout(Duration::from_millis(1)).nonblocking().recv(reply, 1, 0).discard();
        } else {
            std::thread::sleep(Duration::from_millis(1200));
            world.with_timeout(Duration::MAX).send(&reply, 0, 0).unwrap();
        }
        world.with_timeout(Duration::MAX).barrier().unwrap();
    });
}

#[test]
fn an_awaited_collective_runs_after_another_threads_blocking_one() {
    on_a_pair(|world| {
        let pause = |millis| std::thread::sleep(Duration::from_millis(millis));
        if world.rank() == 1 {
            // Long enough for the other rank's background thread to fall asleep.
            pause(800);
            return (0..2).for_each(|_| world.barrier().unwrap());
        }
        std::thread::scope(|threads| {
            threads.spawn(|| world.barrier().unwrap());
            pause(100);
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(world.nonblocking().barrier()).unwrap();
        });
    });
}

#[test]
fn posting_runs_no_destructor_of_an_earlier_call() {
    struct Pooled(Arc<Mutex<usize>>);
    impl AsRef<[u8]> for Pooled {
        fn as_ref(&self) -> &[u8] {
            &[1]
        }
    }
    impl Drop for Pooled {
        fn drop(&mut self) {
            *self.0.lock().unwrap() += 1;
        }
    }
    run(Layout::Shm, 1, |world| {
        let pool = Arc::new(Mutex::new(0));
        drop(world.with_synchronous_sends().nonblocking().send(Pooled(Arc::clone(&pool)), 0, 0));
        let receive = (pool.lock().unwrap(), world.nonblocking().recv_vec::<u8>(0, 0)).1;
        assert_eq!(receive.wait().unwrap().0, [1]);
        while *pool.lock().unwrap() == 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn each_scope_reports_the_errors_of_its_own_dropped_receives() {
    let world = dist_comm::Communicator::alone();
    let (brief, mut buffers) = (world.with_timeout(Duration::from_millis(1)), [[0u8]; 3]);
    let [first, second, third] = &mut buffers;
    let outer = brief.scope(|outer| {
        let (never, later) = (outer.recv(first, 0, 0), outer.recv(second, 0, 1));
        drop(later);
        let inner = world.scope(|inner| {
            inner.recv(third, 0, 2);
            drop(never);
            world.send(&[2u8], 0, 2)
        });
        inner.map_err(|error| panic!("{error}"))
    });
    assert!(matches!(outer.unwrap_err().kind(), ErrorKind::Timeout { .. }));
    assert_eq!(buffers, [[0], [0], [2]]);
}

#[test]
fn a_dropped_receive_that_fails_is_noticed_before_its_scope_ends() {
    type Notice = fn(&dist_comm::Communicator) -> dist_comm::Error;
    let ways: [Notice; 2] = [
        |world| world.recv(&mut [0u8], 2, 0).unwrap_err(),
        |world| std::iter::repeat_with(|| world.health()).find_map(Result::err).unwrap(),
    ];
    for notice in ways {
        let is_over = Barrier::new(2);
        run(Layout::Shm, 3, move |world| {
            if world.rank() == 1 {
                return;
            }
            if world.rank() == 0 {
                let mut buffer = [0u8];
                let scoped = world.scope(|scope| {
                    scope.recv(&mut buffer, 1, 0);
                    assert_eq!(notice(&world).culprit(), Some(1));
                    Ok(())
                });
                assert_eq!(scoped.unwrap_err().culprit(), Some(1));
            }
            is_over.wait();
        });
    }
}
