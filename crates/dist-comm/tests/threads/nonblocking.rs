//! Requests: progress in the background, and what dropping, forgetting and panics do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use dist_comm::{ANY_SOURCE, ErrorKind, Op, Request};

use crate::errors::assert_invalid;
use crate::world::{LAYOUTS, everywhere, run};

#[test]
fn calls_finish_while_their_caller_makes_no_call() {
    for layout in LAYOUTS {
        let outside = Arc::new(Barrier::new(3));
        run(layout, 3, move |world| {
            let (ones, message) = (vec![1u32; 1 << 20], vec![7u8; 3 << 20]);
            if world.rank() == 0 {
                let calls = world.nonblocking();
                let (sum, sent) = (calls.all_reduce(ones, Op::Sum), calls.send(message, 1, 0));
                // The others come here only when they are done, which needs this rank's part.
                outside.wait();
                assert!(sum.wait().unwrap().iter().all(|&sum| sum == 3));
                assert_eq!(sent.wait().unwrap().len(), 3 << 20);
            } else {
                world.all_reduce(&mut ones.clone(), Op::Sum).unwrap();
                assert!(world.rank() == 2 || world.recv_vec::<u8>(0, 0).unwrap().0 == message);
                outside.wait();
            }
        });
    }
}

#[test]
fn collectives_run_in_the_order_of_their_calls() {
    everywhere(&[1, 3], |world| {
        let (calls, size) = (world.nonblocking(), world.size());
        let sums: Vec<_> =
            (0..40).map(|index| calls.all_reduce(vec![index; 1 + index * 997], Op::Sum)).collect();
        let gathered = calls.all_gather([world.rank()], vec![0; size]);
        assert!(world.all(true).unwrap());
        assert!(gathered.wait().unwrap().1.into_iter().eq(0..size));
        for (index, sum) in Request::wait_all(sums).unwrap().into_iter().enumerate() {
            assert_eq!(sum, vec![index * size; 1 + index * 997]);
        }
    });
}

#[test]
fn wait_any_returns_whichever_is_over() {
    everywhere(&[3], |world| {
        if world.rank() > 0 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            return world.send(&[world.rank()], 0, 1).unwrap();
        }
        let mut requests =
            Vec::from([1, 2].map(|source| world.nonblocking().recv_vec::<usize>(source, 1)));
        assert!(!requests.iter().any(Request::test));
        for (source, index) in [(2, 1), (1, 0)] {
            world.send(&[0u8; 0], source, 0).unwrap();
            let (found, result) = Request::wait_any(&mut requests).unwrap();
            assert_eq!((found, result.unwrap().0), (index, vec![source]));
        }
        assert!(Request::wait_any(&mut requests).is_none());
    });
}

#[test]
fn a_request_can_be_awaited() {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    everywhere(&[2], |world| {
        let mut future =
            pin!(async { world.nonblocking().all_reduce(vec![2.0f64], Op::Product).await });
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(product) => return assert_eq!(product.unwrap(), [4.0]),
                Poll::Pending => std::thread::park(),
            }
        }
    });
}

#[test]
fn a_scope_waits_even_for_forgotten_requests() {
    everywhere(&[1, 2], |world| {
        let peer = world.size() - 1 - world.rank();
        let (edge, mut halo, mut sum) = (vec![world.rank(); 100_000], vec![9; 100_000], [1]);
        world
            .scope(|scope| {
                std::mem::forget(scope.recv(&mut halo, peer, 0));
                scope.send(&edge, peer, 0);
                scope.all_reduce(&mut sum, Op::Sum);
                Ok(())
            })
            .unwrap();
        assert_eq!((halo, sum), (vec![peer; 100_000], [world.size()]));
        // A forgotten request keeps its communicator, so dropping ours would not be the last drop.
        world.close();
    });
}

#[test]
fn a_dropped_send_is_delivered_and_a_dropped_receive_takes_nothing() {
    everywhere(&[2], |world| {
        if world.rank() == 0 {
            world.barrier().unwrap();
            return drop(world.nonblocking().send(vec![3u8; 2 << 20], 1, 0));
        }
        drop(world.nonblocking().recv(vec![0u8; 2 << 20], 0, 0));
        assert!(world.nonblocking().recv_vec::<u8>(ANY_SOURCE, 0).cancel().unwrap().is_none());
        world.barrier().unwrap();
        assert_eq!(world.recv_vec::<u8>(0, 0).unwrap().0.len(), 2 << 20);
    });
}

#[test]
fn the_error_of_a_dropped_request_is_not_lost() {
    let world = dist_comm::Communicator::alone();
    let result = world.scope(|scope| {
        scope.send([0u8], 5, 0);
        Ok(())
    });
    assert_invalid(result, "rank 5");
    assert_invalid(world.health(), "rank 5");
}

#[test]
fn a_panic_in_a_scope_waits_for_nobody_and_names_its_rank() {
    let joined = Arc::new(Barrier::new(2));
    everywhere(&[2], move |world| {
        // A panic that came while rank 0 was still joining would fail the join instead.
        joined.wait();
        if world.rank() == 0 {
            let error = world.barrier().unwrap_err();
            return assert!(
                matches!(error.kind(), ErrorKind::PeerPanicked { peer, .. } if peer.rank == 1),
                "{error}"
            );
        }
        let mut never = vec![0u8; 1000];
        let work = || {
            world.scope::<()>(|scope| {
                scope.recv(&mut never, 0, 0);
                std::panic::resume_unwind(Box::new("on purpose"))
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
    });
}

#[test]
fn an_operators_panic_reaches_its_waiter_and_fails_the_rest() {
    everywhere(&[2], |world| {
        let rank = world.rank();
        let operator = move |left: u8, _: u8| {
            if rank == 1 { std::panic::resume_unwind(Box::new(17)) } else { left }
        };
        let request = world.nonblocking().all_reduce(vec![0u8; 1 << 20], operator);
        match catch_unwind(AssertUnwindSafe(|| request.wait().and_then(|_| world.barrier()))) {
            Ok(result) => assert_eq!((rank, result.unwrap_err().culprit()), (0, Some(1))),
            Err(payload) => assert_eq!((rank, payload.downcast_ref()), (1, Some(&17))),
        }
    });
}

#[test]
fn an_error_in_a_scope_cancels_the_receives_that_it_left_waiting() {
    everywhere(&[2], |world| {
        let mut never = [0u8];
        let result = world.scope(|scope| {
            scope.recv(&mut never, 1 - world.rank(), 0);
            world.send(&[0u8], 5, 0)
        });
        assert_invalid(result, "rank 5");
        world.barrier().unwrap();
    });
}

#[test]
fn a_buffer_whose_destructor_panics_does_not_cut_a_scope_short() {
    struct Spiteful([u8; 1]);
    impl AsMut<[u8]> for Spiteful {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl dist_comm::OutputBuffer<u8> for Spiteful {}
    impl Drop for Spiteful {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("on purpose"));
        }
    }
    everywhere(&[2], |world| {
        if world.rank() == 1 {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            return (1..=2).for_each(|tag| world.send(&[tag as u8], 0, tag).unwrap());
        }
        let mut borrowed = [0u8];
        let outcome = world.scope(|scope| {
            scope.recv(Spiteful([0]), 1, 1);
            scope.recv(&mut borrowed, 1, 2);
            world.send(&[0u8; 0], 1, 0)
        });
        assert_eq!((outcome.unwrap(), borrowed), ((), [2]));
    });
}

#[test]
fn a_receive_can_be_cancelled_or_dropped_after_its_sender_has_left() {
    everywhere(&[2], |world| {
        let part = world.duplicate().unwrap();
        if world.rank() == 0 {
            let [cancelled, dropped] = [0, 1].map(|tag| part.nonblocking().recv_vec::<u8>(1, tag));
            while !(cancelled.test() && dropped.test()) {
                std::thread::sleep(Duration::from_millis(10));
            }
            assert_eq!(cancelled.cancel().unwrap(), None);
            drop(dropped);
            part.health().unwrap();
        }
        drop(part);
        world.barrier().unwrap();
    });
}

#[test]
fn an_operator_may_own_the_last_handle() {
    for layout in LAYOUTS {
        let dropped = Arc::new(Barrier::new(2));
        run(layout, 2, move |world| {
            if world.rank() == 0 {
                let owned = world.clone();
                let add = move |left: usize, right: usize| (left + right) % (owned.size() + 1);
                drop((world.nonblocking().all_reduce(vec![1], add), world));
                dropped.wait();
                return;
            }
            dropped.wait();
            let mut sum = [1];
            world.all_reduce(&mut sum, |left: usize, right: usize| left + right).unwrap();
            assert_eq!(sum, [2]);
            let error = world.barrier().unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::PeerLeft { .. }), "{error}");
        });
    }
}
