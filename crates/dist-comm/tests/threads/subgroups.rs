//! Communicators that only their members call for.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_comm::{ErrorKind, Fault, Op};

use crate::errors::{assert_invalid, parties};
use crate::groups::members;
use crate::world::{LAYOUTS, everywhere, join};

#[test]
fn members_get_their_order_and_the_others_stay_in_step() {
    everywhere(&[5], |world| {
        for ranks in [&[4, 0, 3][..], &[1, 4], &[2], &[0, 3, 4], &[4, 3, 2, 1, 0]] {
            if ranks.contains(&world.rank()) {
                assert_eq!(members(&world, &world.subgroup(ranks, 0).unwrap()), ranks);
            }
        }
        assert_eq!(members(&world, &world.duplicate().unwrap()), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn repeated_calls_give_distinct_communicators() {
    everywhere(&[3], |world| {
        if world.rank() != 1 {
            let pairs = [(); 3].map(|()| world.subgroup(&[2, 0], 0).unwrap());
            let peer = 1 - pairs[0].rank();
            (0..3).for_each(|number| pairs[number].send(&[number], peer, 0).unwrap());
            for number in (0..3).rev() {
                let mut got = [0];
                pairs[number].recv(&mut got, peer, 0).unwrap();
                assert_eq!(got, [number]);
            }
        }
    });
}

#[test]
fn threads_form_subgroups_at_once_under_their_own_tags() {
    everywhere(&[3], |world| {
        std::thread::scope(|threads| {
            for tag in 0..3 {
                let world = &world;
                threads.spawn(move || {
                    for _ in 0..10 {
                        let (group, mut sum) = (world.subgroup(&[1, 2, 0], tag).unwrap(), [tag]);
                        group.all_reduce(&mut sum, Op::Sum).unwrap();
                        assert_eq!(sum, [3 * tag]);
                    }
                });
            }
            (0..10).for_each(|_| world.barrier().unwrap());
        });
    });
}

#[test]
fn bad_lists_are_refused_and_change_nothing() {
    everywhere(&[2], |world| {
        if world.rank() == 0 {
            assert_invalid(world.subgroup(&[], 0), "does not list rank 0");
            assert_invalid(world.subgroup(&[1], 0), "does not list rank 0");
            assert_invalid(world.subgroup(&[0, 1, 0], 0), "rank 0 twice");
            assert_invalid(world.subgroup(&[0, 2], 0), "no rank 2");
            assert_invalid(world.subgroup(&[usize::MAX, 0], 0), "no rank");
        }
        world.subgroup(&[0, 1], 0).unwrap().barrier().unwrap();
        world.barrier().unwrap();
        world.close();
        assert!(matches!(world.subgroup(&[0, 1], 0).unwrap_err().kind(), ErrorKind::Closed));
    });
}

#[test]
fn different_orders_are_a_mismatch_that_spares_the_parent() {
    everywhere(&[4], |world| {
        if world.rank() % 2 == 1 {
            let error = world.subgroup(&[world.rank(), 4 - world.rank()], 0).unwrap_err();
            assert_eq!(parties(&error).map(|party| party.peer.rank), [1, 3], "{error}");
            assert_eq!(error.operation(), Some("subgroup"));
            assert_eq!(members(&world, &world.subgroup(&[3, 1], 0).unwrap()), [3, 1]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_member_that_never_calls_or_lists_other_ranks_is_named_by_the_timeout() {
    for layout in LAYOUTS {
        let all_know = Arc::new(Barrier::new(4));
        let options = |rank| layout.options(rank).op_timeout(Duration::from_millis(1500));
        join(4, options, move |world| {
            let world = world.unwrap();
            // Rank 1 waits for rank 2, which waits for rank 3, which never calls.
            let next = world.rank() + 1;
            let result = [2, 3].contains(&next).then(|| world.subgroup(&[world.rank(), next], 0));
            all_know.wait();
            if let Some(error) = result.map(Result::unwrap_err) {
                let ErrorKind::Timeout { missing, .. } = error.kind() else { panic!("{error}") };
                assert!(missing.iter().map(|peer| peer.rank).eq([next]), "{error}");
            }
            // A member that comes too late gets an error, at the latest from its first call.
            if world.rank() == 3 {
                assert!(world.subgroup(&[2, 3], 0).and_then(|pair| pair.barrier()).is_err());
            }
            all_know.wait();
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_member_that_has_left_is_named() {
    let is_over = Arc::new(Barrier::new(3));
    everywhere(&[4], move |world| {
        if world.rank() == 1 {
            let error = world.subgroup(&[3, 1], 0).unwrap_err();
            let is_named =
                matches!(error.kind(), ErrorKind::PeerLeft { peer, .. } if peer.rank == 3);
            assert!(is_named, "{error}");
        }
        // Ranks 0 and 2 stay, since only they can tell rank 1 that rank 3 left gracefully.
        if world.rank() != 3 {
            is_over.wait();
        }
    });
}

/// In the second case, rank 2 is a member that sees the parent fail, and so never calls.
#[test]
fn the_death_of_a_member_or_of_another_rank_ends_the_wait() {
    for (layout, ranks) in LAYOUTS.into_iter().flat_map(|it| [(it, [3, 1]), (it, [2, 1])]) {
        let fault = |rank| if rank == 3 { Fault::Die } else { Fault::None };
        let options = |rank| layout.options(rank).on_call(move |_| fault(rank));
        let all = Arc::new(Barrier::new(4));
        join(4, options, move |world| {
            let world = world.unwrap();
            all.wait();
            let result = if world.rank() == 1 {
                world.subgroup(&ranks, 0).map(drop)
            } else {
                world.barrier()
            };
            all.wait();
            let error = result.unwrap_err();
            let is_named =
                matches!(error.kind(), ErrorKind::PeerDied { peer, .. } if peer.rank == 3);
            assert!(is_named, "{error}");
        });
    }
}
