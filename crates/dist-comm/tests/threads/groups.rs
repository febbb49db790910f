//! Communicators made from others.

use dist_comm::{Communicator, ErrorKind, Op, Transport};

use crate::errors::assert_mismatch;
use crate::world::{Layout, everywhere, run};

/// The world ranks of a group's members.
pub fn members(world: &Communicator, group: &Communicator) -> Vec<usize> {
    let mut ranks = vec![0; group.size()];
    group.all_gather(&[world.rank()], &mut ranks).unwrap();
    assert_eq!(ranks[group.rank()], world.rank());
    for rank in 0..=world.size() {
        assert_eq!(group.translate_rank(rank, world), ranks.get(rank).copied());
        assert_eq!(world.translate_rank(rank, group), ranks.iter().position(|&it| it == rank));
    }
    ranks
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    everywhere(&[6], |world| {
        let (colour, key) = [
            (Some(9), 1),
            (Some(4), 0),
            (Some(9), 0),
            (None, 0),
            (Some(9), 1),
            (Some(usize::MAX), 0),
        ][world.rank()];
        let group = world.split(colour, key).unwrap();
        let expected = [
            Some(vec![2, 0, 4]),
            Some(vec![1]),
            Some(vec![2, 0, 4]),
            None,
            Some(vec![2, 0, 4]),
            Some(vec![5]),
        ];
        assert_eq!(group.map(|group| members(&world, &group)), expected[world.rank()]);
    });
}

#[test]
fn a_host_shares_memory_within_a_mixed_world() {
    let found = run(Layout::Dealt, 5, |world| {
        let host = world.split_by_host().unwrap();
        (members(&world, &host), host.transport())
    });
    assert_eq!(found[3], (vec![1, 3], Transport::Shm));
    assert_eq!(found[4], (vec![0, 2, 4], Transport::Shm));
}

#[test]
fn a_mesh_has_a_communicator_for_each_axis() {
    everywhere(&[6], |world| {
        let mesh = world.mesh(&[("data", 2), ("pipeline", 1), ("tensor", 3)]).unwrap();
        let (row, column) = (world.rank() / 3, world.rank() % 3);
        assert_eq!(members(&world, mesh.axis("data").unwrap()), [column, column + 3]);
        assert_eq!(members(&world, mesh.axis("pipeline").unwrap()), [world.rank()]);
        assert_eq!(
            members(&world, mesh.axis("tensor").unwrap()),
            [3 * row, 3 * row + 1, 3 * row + 2]
        );
        assert!(mesh.axis("expert").is_none());
    });
}

#[test]
fn threads_use_duplicates_at_once() {
    everywhere(&[3], |world| {
        let copies: Vec<_> = (0..3).map(|_| world.duplicate().unwrap()).collect();
        std::thread::scope(|threads| {
            for (number, copy) in copies.iter().enumerate() {
                threads.spawn(move || {
                    for round in 0..40 {
                        let (mut data, mut echo) =
                            (vec![number + round; [1, 3000, 90_000][(number + round) % 3]], [0]);
                        copy.all_reduce(&mut data, Op::Sum).unwrap();
                        assert!(data.iter().all(|&sum| sum == 3 * (number + round)));
                        copy.send_recv(
                            &[number],
                            (copy.rank() + 1) % 3,
                            0,
                            &mut echo,
                            (copy.rank() + 2) % 3,
                            0,
                        )
                        .unwrap();
                        assert_eq!(echo, [number]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_subgroup_outlives_the_world_and_rank_zero() {
    everywhere(&[4], |world| {
        let rest = world.split((world.rank() > 0).then_some(0), 0).unwrap();
        drop(world);
        let Some(rest) = rest else { return };
        std::thread::sleep(std::time::Duration::from_millis(300));
        let mut data = vec![1u32; 100_000];
        rest.duplicate().unwrap().all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 3));
    });
}

#[test]
fn a_call_that_needs_a_closed_rank_names_it() {
    everywhere(&[3], |world| {
        let copy = world.duplicate().unwrap();
        if world.rank() == 1 {
            copy.close();
            assert!(matches!(copy.barrier().unwrap_err().kind(), ErrorKind::Closed));
        } else {
            let error = copy.barrier().unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::PeerLeft { peer, .. } if peer.rank == 1),
                "{error}"
            );
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_closed_rank_is_named_after_thousands_of_later_communicators() {
    // More than a process remembers.
    const LATER: usize = 4200;
    run(Layout::Shm, 2, |world| {
        let alone = world.split(Some(world.rank()), 0).unwrap().unwrap();
        let copy = world.duplicate().unwrap();
        if world.rank() == 1 {
            copy.close();
        }
        for _ in 0..LATER {
            drop((world.duplicate(), alone.duplicate(), world.subgroup(&[0, 1], 0)));
        }
        if world.rank() == 0 {
            let error = copy.barrier().unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::PeerLeft { .. }), "{error}");
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_slow_rank_finds_what_was_sent_on_communicators_that_are_long_closed() {
    everywhere(&[2], |world| {
        let mut kept = Vec::new();
        for number in 0..200 {
            let copy = world.duplicate().unwrap();
            match world.rank() {
                0 => copy.send(&[number], 1, 0).unwrap(),
                _ => kept.push((number, copy)),
            }
        }
        for (number, copy) in kept.into_iter().rev() {
            let mut got = [0];
            copy.recv(&mut got, 0, 0).unwrap();
            assert_eq!(got, [number]);
        }
    });
}

/// On shared memory, each series of calls crosses the point at which its communicator gets a segment.
#[test]
fn results_hold_while_a_communicator_changes_its_backend() {
    everywhere(&[3], |world| {
        let rank = world.rank();
        let copy = world.duplicate().unwrap();
        let calls = copy.nonblocking();
        let sums: Vec<_> = (0..80).map(|it| calls.all_reduce(vec![it + rank], Op::Sum)).collect();
        for (number, sum) in sums.into_iter().enumerate() {
            assert_eq!(sum.wait().unwrap(), [3 * number + 3]);
        }

        // Only two of the ranks know that this call is large.
        let (copy, mut sends, mut receives) = (world.duplicate().unwrap(), [0; 3], [0; 3]);
        (sends[2], receives[1]) = (usize::from(rank == 1) << 20, usize::from(rank == 2) << 20);
        let mut output = vec![0u8; receives[1]];
        copy.all_to_all_v(&vec![7; sends[2]], &sends, &mut output, &receives).unwrap();
        assert!(output.iter().all(|&byte| byte == 7));
        assert_eq!(members(&world, &copy), [0, 1, 2]);
    });
}

#[test]
fn ranks_that_disagree_at_the_call_that_earns_a_segment_get_a_mismatch() {
    everywhere(&[3], |world| {
        for (earlier, odd_rank, odd, usual) in
            [(0, 0, 1 << 20, 8), (0, 2, 1 << 20, 8), (0, 1, 8, 1 << 20), (63, 2, 9, 8)]
        {
            let copy = world.duplicate().unwrap();
            (0..earlier).for_each(|_| copy.barrier().unwrap());
            world.barrier().unwrap();
            let len = if world.rank() == odd_rank { odd } else { usual };
            let error = copy.all_reduce(&mut vec![0u8; len], Op::Sum).unwrap_err();
            assert_mismatch(&error, ["all_reduce"; 2]);
            assert!(error.to_string().contains(&format!("({odd} x u8")), "{error}");
        }
    });
}
