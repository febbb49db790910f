//! Coordinates and shifts on grids of ranks.

use crate::errors::{assert_invalid, assert_mismatch};
use crate::world::everywhere;

#[test]
fn shifts_agree_with_walking_the_grid() {
    everywhere(&[6], |world| {
        let (names, lens) = (["x", "y", "z"], [2, 1, 3]);
        let rank_of = |at: [usize; 3]| at[0] * 3 + at[2];
        let own = [world.rank() / 3, 0, world.rank() % 3];
        for periods in [[true; 3], [false; 3], [true, false, false], [false, true, true]] {
            let axes = [0, 1, 2].map(|axis| (names[axis], lens[axis], periods[axis]));
            let mesh = world.periodic_mesh(&axes).unwrap();
            assert_eq!(mesh.coordinates(world.rank()).unwrap(), own);
            for (axis, (name, len, is_periodic)) in axes.into_iter().enumerate() {
                assert_eq!(mesh.axis(name).unwrap().rank(), own[axis]);
                let walk = |steps: isize| {
                    let (mut at, (edge, step)) =
                        (own, if steps < 0 { (0, len - 1) } else { (len - 1, 1) });
                    for _ in 0..steps.abs() {
                        (is_periodic || at[axis] != edge).then_some(())?;
                        at[axis] = (at[axis] + step) % len;
                    }
                    Some(rank_of(at))
                };
                for steps in -7..=7 {
                    assert_eq!(mesh.shift(name, steps).unwrap(), (walk(-steps), walk(steps)));
                    let mut at = own.map(|it| it as isize);
                    at[axis] += steps;
                    assert_eq!(mesh.rank_at(&at).unwrap(), walk(steps));
                }
                // Every length divides 6, so a remainder by 6 that is past every edge walks as far.
                for far in [isize::MIN, isize::MAX] {
                    let near = far % 6 + 6 * far.signum();
                    assert_eq!(mesh.shift(name, far).unwrap(), (walk(-near), walk(near)));
                }
            }
        }
    });
}

#[test]
fn data_goes_round_a_ring_of_any_length() {
    everywhere(&[1, 2, 3], |world| {
        let (rank, size) = (world.rank(), world.size());
        let ring = world.periodic_mesh(&[("x", size, true)]).unwrap();
        let ((source, dest), mut got) = (ring.shift("x", 1).unwrap(), [0]);
        world.send_recv(&[rank], dest.unwrap(), 0, &mut got, source.unwrap(), 0).unwrap();
        assert_eq!(got, [(rank + size - 1) % size]);
        let line = world.mesh(&[("x", size)]).unwrap();
        assert_eq!(
            line.shift("x", 1).unwrap(),
            (rank.checked_sub(1), (rank + 1 < size).then_some(rank + 1))
        );
    });
}

#[test]
fn bad_arguments_are_refused_and_periods_must_agree() {
    everywhere(&[2], |world| {
        assert_invalid(world.periodic_mesh(&[("x", 0, true)]), "one cell for each");
        assert_invalid(world.periodic_mesh(&[("x", usize::MAX, true), ("y", 2, true)]), "one cell");
        assert_invalid(world.periodic_mesh(&[("x", 2, true), ("x", 1, true)]), "two axes");
        let mesh = world.periodic_mesh(&[("x", 2, true)]).unwrap();
        assert_invalid(mesh.shift("y", 1), "no axis \"y\"");
        assert_invalid(mesh.coordinates(2), "no rank 2");
        assert_invalid(mesh.rank_at(&[0, 0]), "one for each of its 1");
        world.barrier().unwrap();
        let error = world.periodic_mesh(&[("x", 2, world.rank() == 0)]).unwrap_err();
        assert_mismatch(&error, ["mesh"; 2]);
    });
}

#[test]
fn a_mesh_with_no_axes_has_one_rank() {
    let mesh = dist_comm::Communicator::alone().periodic_mesh(&[]).unwrap();
    assert_eq!((mesh.coordinates(0).unwrap(), mesh.rank_at(&[]).unwrap()), (vec![], Some(0)));
}
