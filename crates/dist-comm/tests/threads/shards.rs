//! Reductions over logical shards, against a fold in one thread.

use dist_comm::{Communicator, Op, Operator, Plain, ShardReducer, Shards, bf16};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::model::{tree, value};
use crate::world::{Layout, everywhere, run};

fn check<T: Plain>(
    world: &Communicator,
    (count, len): (usize, usize),
    op: impl Operator<T>,
    input: impl Fn(usize, usize) -> T,
    expected: impl Fn(usize) -> T,
) {
    let mut reducer = world.shard_reducer(Shards::new(count).unwrap(), op);
    let expected: Vec<_> = (0..len).map(expected).collect();
    let add_all = |reducer: &mut ShardReducer<T, _>| {
        for shard in reducer.shards() {
            reducer.add(&(0..len).map(|index| input(shard, index)).collect::<Vec<_>>()).unwrap();
        }
    };
    for _ in 0..2 {
        add_all(&mut reducer);
        let mut output = vec![T::zeroed(); len];
        reducer.all_reduce(&mut output).unwrap();
        let [ours, expected] = [&output, &expected].map(|all| bytemuck::cast_slice::<T, u8>(all));
        assert!(ours == expected, "{count} shards of {len} on {} ranks", world.size());
    }

    // The parts are uneven, and rank 0's is empty unless it is alone.
    let start = |rank: usize| len * rank.pow(2) / world.size().pow(2) * usize::from(rank != 1);
    let start = |rank| if rank == world.size() { len } else { start(rank) };
    let counts: Vec<_> = (0..world.size()).map(|rank| start(rank + 1) - start(rank)).collect();
    add_all(&mut reducer);
    let mut part = vec![T::zeroed(); counts[world.rank()]];
    reducer.reduce_scatter(&counts, &mut part).unwrap();
    let expected = &expected[start(world.rank())..][..part.len()];
    let [ours, expected] = [&part, expected].map(bytemuck::cast_slice::<T, u8>);
    assert!(ours == expected, "a part of {count} shards of {len} on {} ranks", world.size());
}

fn check_sum(world: &Communicator, count: usize, len: usize) {
    let sum = |index| tree((0..count).map(|shard| value(shard, index)), |a, b| a + b);
    check(world, (count, len), Op::Sum, value, sum);
}

#[test]
fn the_bits_are_those_of_the_tree_on_any_number_of_ranks() {
    everywhere(&[1, 2, 3, 4, 5, 8], |world| {
        for (count, len) in [(1, 5), (2, 0), (5, 1), (7, 33), (8, 100), (13, 7), (16, 3), (37, 19)]
        {
            check_sum(&world, count, len);

            let half = |shard, index| bf16::from_f32(value(shard, index));
            let sum =
                |index| tree((0..count).map(|shard| half(shard, index).to_f32()), |a, b| a + b);
            let mean = |index| bf16::from_f32(sum(index) * (1.0 / count as f64) as f32);
            check(&world, (count, len), Op::Mean, half, mean);

            // Neither commutative nor associative, so only the very tree gives this.
            let mix = |left: u64, right: u64| left.wrapping_mul(31) ^ right.rotate_left(7);
            let word = |shard: usize, index: usize| (shard * 1000 + index) as u64;
            check(&world, (count, len), mix, word, |index| {
                tree((0..count).map(|shard| word(shard, index)), mix)
            });
        }
    });
}

#[test]
fn a_long_buffer_goes_in_chunks() {
    for layout in [Layout::Shm, Layout::Pairs] {
        run(layout, 3, |world| check_sum(&world, 7, 400_001));
    }
}

#[test]
fn misuse_is_refused_by_name() {
    assert_invalid(Shards::new(0), "not 0");
    let mut reducer = Communicator::alone().shard_reducer(Shards::new(2).unwrap(), Op::Sum);
    reducer.add(&[1u8, 2]).unwrap();
    assert_invalid(reducer.add(&[1]), "has 1 elements, but the first shard's value had 2");
    assert_invalid(reducer.all_reduce(&mut [0, 0]), "shard 1 has not been added");
    (0..2).for_each(|_| reducer.add(&[3]).unwrap());
    assert_invalid(reducer.add(&[3]), "have all been added");
    let mut sum = [0];
    reducer.all_reduce(&mut sum).unwrap();
    assert_eq!(sum, [6]);
    (0..2).for_each(|_| reducer.add(&[3]).unwrap());
    assert_invalid(reducer.reduce_scatter(&[2], &mut [0, 0]), "but its counts add up to 2");
}

#[test]
fn ranks_must_agree_on_the_number_of_shards() {
    everywhere(&[2], |world| {
        let mut reducer = world.shard_reducer(Shards::new(4 + world.rank()).unwrap(), Op::Sum);
        reducer.shards().for_each(|_| reducer.add(&[1f32]).unwrap());
        let error = reducer.all_reduce(&mut [0.0]).unwrap_err();
        assert_mismatch(&error, ["4 shards", "5 shards"]);
    });
}
