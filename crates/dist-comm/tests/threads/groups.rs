//! Communicators made from others.

use dist_comm::{Communicator, ErrorKind, Op, Transport};

use crate::world::{Layout, everywhere, run};

/// The world ranks of a group's members.
fn members(world: &Communicator, group: &Communicator) -> Vec<usize> {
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
