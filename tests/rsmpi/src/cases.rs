//! What a correct program may rely on. It needs 4 ranks.

use std::sync::atomic::{AtomicUsize, Ordering};

use mpi::collective::{SystemOperation, UserOperation, reduce_local_into};
use mpi::datatype::{MutView, PartitionMut, UserDatatype, View};
use mpi::environment::Universe;
use mpi::point_to_point::send_receive_into;
use mpi::request::{CancelGuard, multiple_scope, scope};
use mpi::topology::{Color, CommunicatorRelation, GroupRelation, IntoTopology, SimpleCommunicator};
use mpi::traits::*;
use num_complex::Complex64;

use crate::Particle;

pub fn run(mut universe: Universe) {
    let world = universe.world();
    assert_eq!(world.size(), 4);
    universe.set_buffer_size(16 << 20);
    let cases = [
        matching,
        buffered,
        signatures,
        empty_datatypes,
        structs,
        operations,
        collections,
        threads,
        groups,
        grids,
        attributes,
    ];
    for case in cases {
        case(&world.duplicate());
    }
    early_leavers(&world);
    assert!(mpi::is_initialized() && !mpi::is_finalized() && mpi::initialize().is_none());
    drop(universe);
    assert!(mpi::is_finalized());
    println!("all cases passed");
}

/// In rsmpi 0.8.2, `wait_some` gives a request the status of another, and `get_name` reads a buffer that
/// is gone.
fn is_rsmpi_itself() -> bool {
    env!("CARGO_PKG_NAME") == "on-open-mpi"
}

fn neighbours(world: &SimpleCommunicator) -> [mpi::topology::Process<'_>; 2] {
    [3, 1].map(|steps| world.process_at_rank((world.rank() + steps) % 4))
}

/// Receives match in the order in which they were posted, and long messages do not overtake short ones.
fn matching(world: &SimpleCommunicator) {
    let [left, right] = neighbours(world);
    let messages = [(5, vec![1; 100_000]), (6, vec![2; 3]), (5, vec![3; 1]), (6, vec![])];
    let mut buffers = vec![vec![0; 100_001]; 4];
    let statuses = scope(|scope| {
        let tags = [Some(6), None, Some(6), None];
        let receives =
            Vec::from_iter(buffers.iter_mut().zip(tags).map(|(buffer, tag)| match tag {
                Some(tag) => left.immediate_receive_into_with_tag(scope, buffer, tag),
                None => world.any_process().immediate_receive_into(scope, buffer),
            }));
        world.barrier();
        messages.iter().for_each(|(tag, data)| right.send_with_tag(data, *tag));
        Vec::from_iter(receives.into_iter().map(|receive| receive.wait()))
    });
    for ((buffer, status), index) in buffers.iter().zip(statuses).zip([1, 0, 3, 2]) {
        let (tag, data) = &messages[index];
        let count = status.count(i32::equivalent_datatype());
        assert_eq!(
            (status.source_rank(), status.tag(), count),
            (left.rank(), *tag, data.len() as i32)
        );
        assert!(buffer.starts_with(data) && buffer[data.len()..].iter().all(|&rest| rest == 0));
    }

    let mut value = 0;
    scope(|scope| drop(CancelGuard::from(left.immediate_receive_into(scope, &mut value))));
    world.barrier();
    right.send(&7);
    assert_eq!((value, left.receive::<i32>().0), (0, 7));
}

/// Every rank sends first, which only buffering allows.
fn buffered(world: &SimpleCommunicator) {
    let ([left, right], mut data) = (neighbours(world), vec![0u64; 200_000]);
    for round in 0..3 {
        data.fill(round);
        right.buffered_send(&data);
    }
    for round in 0..3 {
        assert_eq!(left.receive_vec::<u64>().0, vec![round; data.len()]);
    }
}

/// The two ends of a call lay out the same primitives differently.
fn signatures(world: &SimpleCommunicator) {
    #[derive(Debug, Default, Equivalence, PartialEq)]
    #[mpi(crate = "::mpi")]
    #[repr(C, packed)]
    struct Two((bool, f64, f64), u16, Particle);

    let ([left, right], rank) = (neighbours(world), world.rank());
    let (sent, mut two) = ([Particle::new(rank), Particle::new(9)], Two::default());
    let status = send_receive_into(&sent, &right, &mut two, &left);
    let Particle { is_alive, position: [x, y], kind } = Particle::new(left.rank());
    assert_eq!(two, Two((is_alive, x, y), kind, Particle::new(9)));
    assert_eq!(
        [Particle::equivalent_datatype(), Two::equivalent_datatype()].map(|it| status.count(it)),
        [2, 1]
    );

    // The root's column becomes a row on the other ranks.
    let mut matrix = Vec::from_iter((0..12).map(|cell| if rank == 0 { cell } else { -1 }));
    let column = UserDatatype::vector(3, 1, 4, &i32::equivalent_datatype());
    if rank == 0 {
        // SAFETY: the column lies within the matrix.
        let mut view = unsafe { MutView::with_count_and_datatype(&mut matrix[1..], 1, &column) };
        world.process_at_rank(0).broadcast_into(&mut view);
    } else {
        world.process_at_rank(0).broadcast_into(&mut matrix[..3]);
        assert_eq!(matrix[..4], [1, 5, 9, -1]);
    }

    let cells = Vec::from_iter(0..12);
    // SAFETY: as above.
    let view = unsafe { View::with_count_and_datatype(&cells, 1, &column) };
    let mut packed = vec![
        0;
        (world.pack_size(1, &column) + world.pack_size(1, &Particle::equivalent_datatype()))
            as usize
    ];
    let middle = world.pack_into(&view, &mut packed, 0);
    world.pack_into(&Particle::new(3), &mut packed, middle);
    let (mut row, mut particle) = ([0; 3], Particle::default());
    // SAFETY: those types were packed there.
    unsafe { world.unpack_into(&packed, &mut particle, world.unpack_into(&packed, &mut row, 0)) };
    assert_eq!((row, particle), ([0, 4, 8], Particle::new(3)));
}

/// Parts in reverse order, with a gap before each.
fn structs(world: &SimpleCommunicator) {
    let of = |rank: i32| Vec::from_iter((0..rank).map(|index| Particle::new(10 * rank + index)));
    let (own, mut all) = (of(world.rank()), vec![Particle::new(-1); 10]);
    let mut parts = PartitionMut::new(&mut all, [0, 1, 2, 3], [0, 8, 5, 1]);
    scope(|scope| world.immediate_all_gather_varcount_into(scope, &own, &mut parts).wait());
    let gap = || vec![Particle::new(-1)];
    assert_eq!(all, [gap(), of(3), gap(), of(2), gap(), of(1), gap()].concat());
}

fn operations(world: &SimpleCommunicator) {
    let rank = world.rank();
    // It does not commute: the digits come out in the order of the ranks.
    let append = UserOperation::associative(|left, right| {
        let (left, right): (&[Particle], &mut [Particle]) =
            (left.downcast().unwrap(), right.downcast().unwrap());
        for (left, right) in left.iter().zip(right) {
            right.position[0] += left.position[0] * 10f64.powi(right.kind.into());
            right.kind += left.kind;
        }
    });
    // A prime number of elements, and one with many divisors.
    for count in [1009, 1200] {
        let own = vec![Particle { kind: 1, ..Particle::new(rank + 1) }; count];
        let mut result = vec![Particle::default(); count];
        world.all_reduce_into(&own, &mut result, &append);
        assert!(result.iter().all(|it| (it.position[0], it.kind) == (1234.0, 4)));
        world.scan_into(&own, &mut result, &append);
        assert!(
            result.iter().all(|it| it.position[0] == [1.0, 12.0, 123.0, 1234.0][rank as usize])
        );
        reduce_local_into(&own, &mut result, &append);
        assert_eq!(result[count - 1].position[0], [11.0, 212.0, 3123.0, 41234.0][rank as usize]);
    }

    let mut before = 0;
    world.exclusive_scan_into(&(rank + 1), &mut before, SystemOperation::sum());
    assert_eq!(before, rank * (rank + 1) / 2);
    let logical = [
        SystemOperation::logical_and(),
        SystemOperation::logical_or(),
        SystemOperation::logical_xor(),
    ];
    for (op, expected) in logical.into_iter().zip([[1, 0, 0], [1, 1, 0], [0, 1, 0]]) {
        let mut result = [9i32; 3];
        world.all_reduce_into(&[256 << rank, 512 * rank, 0], &mut result, op);
        assert_eq!(result, expected);
    }
    let mut product = Complex64::default();
    world.all_reduce_into(&Complex64::I, &mut product, SystemOperation::product());
    assert_eq!(product, Complex64::ONE);
}

fn collections(world: &SimpleCommunicator) {
    let ([left, right], values) = (neighbours(world), Vec::from_iter(0..50));
    let (mut received, mut seen) = (vec![0; 50], Vec::new());
    multiple_scope(100, |scope, requests| {
        for (tag, value) in (0..).zip(&mut received) {
            requests.add(left.immediate_receive_into_with_tag(scope, value, tag));
        }
        assert!(requests.test_any().is_none() && !requests.test_all(&mut Vec::new()));
        world.barrier();
        for value in values.iter().rev() {
            requests.add(right.immediate_synchronous_send_with_tag(scope, value, *value));
        }
        seen.extend(requests.wait_any());
        let mut some = Vec::new();
        while requests.incomplete() > 0 {
            requests.wait_some(&mut some);
            seen.extend_from_slice(&some);
        }
    });
    seen.sort_by_key(|(index, ..)| *index);
    assert!(seen.iter().map(|(index, ..)| *index).eq(0..100));
    assert!(seen[..50].iter().all(|&(index, _, value)| *value == index as i32));
    if !is_rsmpi_itself() {
        assert!(seen[..50].iter().all(|&(_, status, value)| status.tag() == *value));
    }
}

/// With a matched probe, each message goes to exactly one thread.
fn threads(_: &SimpleCommunicator) {
    let work = || {
        let world = SimpleCommunicator::world();
        let [left, right] = neighbours(&world);
        let round = |len| {
            right.send(&vec![len as u8; len]);
            let (data, _) = left.matched_probe().matched_receive_vec::<u8>();
            assert!(data.iter().all(|&byte| usize::from(byte) == data.len()));
            data.len()
        };
        (1..=100).map(round).sum::<usize>()
    };
    let sums = [(); 3].map(|()| std::thread::spawn(work)).map(|thread| thread.join().unwrap());
    assert_eq!(sums.iter().sum::<usize>(), 3 * 5050);
}

fn groups(world: &SimpleCommunicator) {
    let (rank, all) = (world.rank(), world.group());
    let reversed = world.split_by_color_with_key(Color::with_value(0), -rank).unwrap();
    assert_eq!(
        (reversed.rank(), world.compare(&reversed)),
        (3 - rank, CommunicatorRelation::Similar)
    );
    assert_eq!(world.split_shared(-rank).compare(&reversed), CommunicatorRelation::Congruent);
    assert_eq!(all.translate_ranks(&[0, 1], &reversed.group().exclude(&[3])), [None, Some(2)]);
    let union = all.include(&[2, 0]).union(&all.include(&[3, 2]));
    assert_eq!(union.compare(&all.include(&[2, 0, 3])), GroupRelation::Identical);
    let three = if rank == 1 { None } else { reversed.split_by_subgroup_with_tag(&union, 4) };
    assert_eq!(
        three.as_ref().map(|it| it.rank()),
        [Some(1), None, Some(0), Some(2)][rank as usize]
    );
    assert_eq!(world.split_by_subgroup_collective(&union).map(|it| it.rank()), union.rank());

    let alone = SimpleCommunicator::self_comm();
    assert_eq!((alone.size(), alone.group().translate_rank(0, &all)), (1, Some(rank)));
    if !is_rsmpi_itself() {
        assert_eq!([alone.get_name(), reversed.get_name()], ["MPI_COMM_SELF", ""]);
    }
}

fn grids(world: &SimpleCommunicator) {
    let grid =
        world.create_cartesian_communicator(&[2, 1, 2], &[false, true, true], false).unwrap();
    let (row, column) = (grid.rank() / 2, grid.rank() % 2);
    assert_eq!(grid.get_layout().coords, [row, 0, column]);
    assert_eq!(grid.coordinates_to_rank(&[1, 7, -1]), 3);
    assert_eq!(grid.shift(0, -1), [(Some(2 + column), None), (None, Some(column))][row as usize]);
    let IntoTopology::Cartesian(copy) = grid.duplicate().into_topology() else {
        panic!("it lost its grid")
    };
    let line = copy.subgroup(&[false, true, true]);
    assert_eq!((line.rank(), line.get_layout().dims), (column, vec![1, 2]));
    let three = world.create_cartesian_communicator(&[3], &[false], false);
    assert_eq!(three.map(|it| it.size()), (world.rank() < 3).then_some(3));
}

fn attributes(world: &SimpleCommunicator) {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    #[derive(Clone)]
    struct Counted(i32);
    impl CommAttribute for Counted {
        const CLONE_ON_DUP: bool = true;
    }
    impl Drop for Counted {
        fn drop(&mut self) {
            DROPS.fetch_add(1, Ordering::Relaxed);
        }
    }

    let mut first = world.duplicate();
    first.set_attr(Counted(1));
    first.set_attr(Counted(2));
    let second = first.duplicate();
    assert_eq!(
        [world, &first, &second].map(|it| it.get_attr::<Counted>().map(|it| it.0)),
        [None, Some(2), Some(2)]
    );
    drop((first, second));
    assert_eq!(DROPS.load(Ordering::Relaxed), 3);
}

/// A rank that owns nothing describes that with a datatype of no blocks.
fn empty_datatypes(world: &SimpleCommunicator) {
    let (cells, mut all) = ([f64::from(world.rank())], [0.0; 2]);
    let owned = &[0][..world.rank() as usize % 2];
    let datatype = UserDatatype::indexed_block(1, owned, &f64::equivalent_datatype());
    // SAFETY: it has at most the one cell.
    let view = unsafe { View::with_count_and_datatype(&cells, 1, &datatype) };
    world.all_gather_varcount_into(
        &view,
        &mut PartitionMut::new(&mut all, [0, 1, 0, 1], [0, 0, 1, 1]),
    );
    assert_eq!(all, [1.0, 3.0]);
}

/// Rank 0 polls for a message that ranks 1 and 2 end without sending, and waits for one of rank 3's beside it.
fn early_leavers(world: &SimpleCommunicator) {
    let pause = || std::thread::sleep(std::time::Duration::from_millis(300));
    if world.rank() == 3 {
        world.process_at_rank(0).receive::<u8>();
        pause();
        world.process_at_rank(0).send(&3);
    }
    if world.rank() != 0 {
        return;
    }
    let mut values = [0; 3];
    scope(|scope| {
        let sources = (1..).map(|rank| world.process_at_rank(rank));
        let mut requests = Vec::from_iter(
            values.iter_mut().zip(sources).map(|(it, from)| from.immediate_receive_into(scope, it)),
        );
        pause();
        let polled = requests.remove(0).test().unwrap_err();
        world.process_at_rank(3).send(&0u8);
        assert_eq!(mpi::request::wait_any(&mut requests).unwrap().0, 1);
        requests.into_iter().chain([polled]).for_each(|request| drop(CancelGuard::from(request)));
    });
    assert_eq!(values, [0, 0, 3]);
}
