//! What a split costs, when it gets its segment, and events that come before it or after it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_env::Backend;

use super::run;
use crate::api::Communicator;
use crate::backend::LACKS_MEMORY;
use crate::reduce::Op;
use crate::types::{ContextId, Derived, ErrorKind, Options};

fn shm() -> Options {
    Options::default().backend(Backend::Shm)
}

fn check_sum(comm: &Communicator, len: usize) {
    let mut data = vec![comm.rank() + 1; len];
    comm.all_reduce(&mut data, Op::Sum).unwrap();
    assert!(data.iter().all(|&sum| sum == comm.size() * (comm.size() + 1) / 2));
}

fn wait_for_failure(comm: &Communicator) -> ErrorKind {
    loop {
        match comm.health() {
            Ok(()) => std::thread::sleep(Duration::from_millis(1)),
            Err(error) => return error.kind().clone(),
        }
    }
}

/// The context of the first `duplicate` of `world`.
fn first_child(world: &Communicator) -> ContextId {
    world.group().context.derive(Derived::Split(0), 0)
}

#[test]
fn short_lived_communicators_leave_the_control_thread_alone() {
    const ROUNDS: usize = 300;
    run(2, shm(), |world| {
        let sent = || world.comm().process.control.commands_sent.load(Ordering::Relaxed);
        let before = sent();
        for _ in 0..ROUNDS {
            drop(world.split(Some(0), 1 - world.rank()).unwrap());
            check_sum(&world.duplicate().unwrap(), 1);
            check_sum(&world.subgroup(&[1, 0], 0).unwrap(), 1);
        }
        // Opening the link takes a command, and so does a call that stalls on a busy machine.
        assert!(sent() - before < ROUNDS / 4, "{} commands", sent() - before);
    });
}

#[test]
fn a_segment_is_earned_by_many_calls_a_large_one_or_a_buffer() {
    run(3, shm(), |world| {
        assert!(world.comm().has_segment());
        let [many, large, buffer] = [(); 3].map(|()| world.duplicate().unwrap());
        for call in 1..=70 {
            check_sum(&many, 1);
            assert_eq!(many.comm().has_segment(), call >= 64);
        }
        check_sum(&large, 1 << 16);
        buffer.allocate::<u8>(1).unwrap();
        assert!(large.comm().has_segment() && buffer.comm().has_segment());
    });
}

#[test]
fn all_ranks_stay_on_the_links_if_one_cannot_have_the_segment() {
    for unlucky in 0..3 {
        run(3, shm(), move |world| {
            LACKS_MEMORY.set(world.rank() == unlucky);
            let copy = world.duplicate().unwrap();
            for len in [1, 1 << 16, 1, 1 << 16] {
                check_sum(&copy, len);
                assert!(!copy.comm().has_segment());
            }
            assert_eq!(copy.allocate::<u8>(5).unwrap().len(), 5);
        });
    }
}

#[test]
fn a_withdrawal_that_came_before_the_communicator_fails_it() {
    run(3, shm(), |world| {
        if world.rank() == 2 {
            world.comm().withdraw(first_child(&world), &ErrorKind::Closed);
        }
        // Events travel in order, so one that comes later shows that the withdrawal has arrived.
        let marker = world.subgroup(&[0, 1, 2], 0);
        if world.rank() == 2 {
            marker.as_ref().unwrap().comm().fail_with(ErrorKind::Closed);
        }
        marker.iter().for_each(|marker| drop(wait_for_failure(marker)));
        let kind = wait_for_failure(&world.duplicate().unwrap());
        assert!(matches!(&kind, ErrorKind::PeerFailed { peer, .. } if peer.rank == 2), "{kind}");
        world.barrier().unwrap();
    });
}

#[test]
fn a_withdrawal_for_the_loss_of_another_rank_blames_that_one() {
    run(3, shm(), |world| {
        if world.rank() == 1 {
            world.plan_duplicate().unwrap();
            let (peer, silence) = (world.group().peer(2), Duration::from_secs(3));
            world.comm().withdraw(first_child(&world), &ErrorKind::PeerSilent { peer, silence });
        } else {
            // The rank that was taken for lost knows better.
            let kind = wait_for_failure(&world.duplicate().unwrap());
            assert_eq!(kind.culprit(), Some(if world.rank() == 0 { 2 } else { 1 }), "{kind}");
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_shrink_does_not_wait_for_the_ranks_that_withdrew() {
    let all_done = Arc::new(Barrier::new(5));
    run(5, shm(), move |world| {
        if [1, 3].contains(&world.rank()) {
            // They take part in the gather, and never form the communicator.
            world.plan_duplicate().unwrap();
            world.comm().withdraw(first_child(&world), &ErrorKind::Closed);
        } else {
            let copy = world.duplicate().unwrap();
            assert!(matches!(copy.barrier().unwrap_err().kind(), ErrorKind::PeerFailed { .. }));
            let rest = copy.shrink().unwrap();
            assert_eq!((rest.rank(), rest.size()), (world.rank() / 2, 3));
            check_sum(&rest, 1);
        }
        all_done.wait();
    });
}
