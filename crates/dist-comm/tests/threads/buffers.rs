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

/// The permissions and the resident kilobytes of this process's mapping that holds `address`.
#[cfg(target_os = "linux")]
fn mapping_at(address: usize) -> (String, usize) {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((start?..end?).contains(&address))
    };
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = maps.lines().skip_while(|line| holds(line) != Some(true));
    let permissions = lines.next().unwrap().split(' ').nth(1).unwrap().to_owned();
    let resident = lines.find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB")).unwrap();
    (permissions, resident.trim().parse().unwrap())
}

/// Each rank has its own mapping of both ranks' buffers, one after the other. Pages of the peer's become
/// resident in that mapping only if this rank reads them there.
#[test]
#[cfg(target_os = "linux")]
fn two_ranks_read_a_long_buffer_in_place_and_cannot_write_to_it() {
    run(Layout::Shm, 2, |world| {
        let mut buffer = world.allocate::<f32>(1_100_001).unwrap();
        let (own, bytes) = (buffer.as_ptr().addr(), size_of_val(&*buffer));
        let theirs = if world.rank() == 0 { own + bytes + bytes / 2 } else { own - bytes / 2 };
        check_sum(&world, &mut buffer[..100_000]);
        assert_eq!(mapping_at(theirs), ("r--s".to_owned(), 0), "a short sum is staged");
        check_sum(&world, &mut buffer);
        assert!(mapping_at(theirs).1 >= bytes >> 10, "{:?}", mapping_at(theirs));
    });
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
