//! Buffers that the library allocates give the same results as any others.

use dist_comm::{Communicator, ErrorKind, Op};

use crate::model::{tree, value};
use crate::world::{Layout, everywhere, run};

fn check_sum(world: &Communicator, data: &mut [f32]) {
    data.iter_mut().enumerate().for_each(|(index, place)| *place = value(world.rank(), index));
    world.all_reduce(data, Op::Sum).unwrap();
    let sum = |index| tree((0..world.size()).map(|rank| value(rank, index)), |a, b| a + b);
    assert!(data.iter().enumerate().all(|(index, got)| got.to_bits() == sum(index).to_bits()));
}

#[test]
fn any_part_of_a_buffer_sums_in_the_tree_order() {
    everywhere(&[1, 2, 3, 5], |world| {
        let mut buffer = world.allocate::<f32>(200_000).unwrap();
        assert!(buffer.len() == 200_000 && buffer.iter().all(|&zero| zero == 0.0));
        for len in [0, 3, 20_001, 199_000] {
            let start = 1 + 7 * world.rank();
            buffer[start + len] = -1.0;
            check_sum(&world, &mut buffer[start..start + len]);
            assert_eq!((buffer[0], buffer[start + len]), (0.0, -1.0));
        }
        assert!(world.allocate::<u8>(0).unwrap().is_empty());
    });
}

#[test]
fn two_ranks_read_a_long_buffer_in_place() {
    run(Layout::Shm, 2, |world| check_sum(&world, &mut world.allocate(1_100_001).unwrap()));
}

#[test]
fn ranks_may_pass_buffers_of_different_kinds() {
    run(Layout::Shm, 3, |world| {
        let [mut first, mut second] = [0; 2].map(|_| world.allocate::<f32>(50_000).unwrap());
        let mut plain = vec![0.0; 50_000];
        check_sum(&world, if world.rank() == 1 { &mut plain } else { &mut first });
        check_sum(&world, if world.rank() == 2 { &mut second } else { &mut first });
        drop(first);
        check_sum(&world, &mut plain);
        check_sum(&world, &mut second);
        world.close();
        second.fill(1.0);
    });
}

#[test]
fn an_impossible_size_is_an_error_on_every_rank_that_spoils_nothing() {
    everywhere(&[2], |world| {
        let refused = world.allocate::<u64>(usize::MAX).unwrap_err();
        assert!(matches!(refused.kind(), ErrorKind::InvalidArgument(_)), "{refused}");
        let denied = world.allocate::<u8>(1 << 60).unwrap_err();
        assert!(matches!(denied.kind(), ErrorKind::System { .. }), "{denied}");
        check_sum(&world, &mut world.allocate(30_000).unwrap());
    });
}
