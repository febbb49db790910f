//! The ascending order, values with a location, local reductions, and operators on large elements.

use dist_comm::{Communicator, Located, Op, Operator, Order, Plain, Shards, SliceOp, bf16, f16};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::model::{tree, value};
use crate::world::everywhere;

/// Checks the bits of every reduction and scan of `count` elements of `width` values. `input` has a
/// rank's value at an index, and `expected` the result there over that many ranks.
#[track_caller]
fn check_every_reduction<T: Plain>(
    world: &Communicator,
    op: impl Operator<T> + Copy + Send,
    (count, width): (usize, usize),
    input: impl Fn(usize, usize) -> T,
    expected: impl Fn(usize, usize) -> T,
) {
    let (rank, size, len) = (world.rank(), world.size(), count * width);
    let own: Vec<_> = (0..len).map(|index| input(rank, index)).collect();
    let over = |ranks| (0..len).map(|index| expected(ranks, index)).collect::<Vec<_>>();
    let check = |name: &str, actual: &[T], expected: &[T]| {
        let [actual, expected] = [actual, expected].map(bytemuck::cast_slice::<T, u8>);
        assert!(actual == expected, "{name} of {count} x {width} on rank {rank}");
    };
    let (total, root) = (over(size), count % size);

    let mut data = own.clone();
    world.all_reduce(&mut data, op).unwrap();
    check("all_reduce", &data, &total);

    let mut data = own.clone();
    world.scope(|scope| scope.reduce(&mut data, op, root).wait().map(drop)).unwrap();
    check("reduce", &data, if rank == root { &total } else { &own });

    // Uneven parts, of which the first is empty.
    let start = |rank: usize| count * (rank * rank - rank) / (size * size - size).max(1);
    let start = |rank| if rank == size { count } else { start(rank) };
    let counts: Vec<_> = (0..size).map(|rank| start(rank + 1) - start(rank)).collect();
    let mut part = vec![T::zeroed(); counts[rank] * width];
    world.reduce_scatter_v(&own, &counts, &mut part, op).unwrap();
    check("reduce_scatter_v", &part, &total[start(rank) * width..start(rank + 1) * width]);

    let mut data = own.clone();
    world.scan(&mut data, op).unwrap();
    check("scan", &data, &over(rank + 1));

    let mut data = own.clone();
    world.exclusive_scan(&mut data, op).unwrap();
    check("exclusive_scan", &data, &over(rank.max(1)));
}

/// Neither commutative nor associative, so its result shows the order exactly.
fn mix(left: u64, right: u64) -> u64 {
    (left.rotate_left(23) ^ right).wrapping_add(1).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

fn word(rank: usize, index: usize) -> u64 {
    mix(rank as u64, index as u64)
}

fn mixed(order: Order, ranks: usize, index: usize) -> u64 {
    let words = (0..ranks).map(|rank| word(rank, index));
    if order == Order::Ascending { words.reduce(mix).unwrap() } else { tree(words, mix) }
}

fn mix_slices(left: &mut [u64], right: &[u64]) {
    left.iter_mut().zip(right).for_each(|(left, &right)| *left = mix(*left, right));
}

#[test]
fn the_ascending_order_is_the_plain_loop() {
    let sum = |ranks, index| (1..ranks).fold(value(0, index), |sum, rank| sum + value(rank, index));
    let by_tree = |index| tree((0..4).map(|rank| value(rank, index)), |a, b| a + b);
    assert!((0..9).any(|index| sum(4, index) != by_tree(index)), "the inputs hide the order");
    everywhere(&[1, 3, 4, 7], move |world| {
        let world = world.with_order(Order::Ascending);
        for count in [0, 9, 513, 150_001] {
            check_every_reduction(&world, Op::Sum, (count, 1), value, sum);
            let expected = |ranks, index| mixed(Order::Ascending, ranks, index);
            check_every_reduction(&world, mix, (count / 4, 1), word, expected);
        }
        let mut shared = world.allocate(50_001).unwrap();
        shared.iter_mut().enumerate().for_each(|(index, it)| *it = value(world.rank(), index));
        world.all_reduce(&mut shared, Op::Sum).unwrap();
        assert!(shared.iter().enumerate().all(|(index, &it)| it == sum(world.size(), index)));
    });
}

#[test]
fn ascending_half_types_are_widened_and_rounded_once() {
    everywhere(&[2, 6], |world| {
        let world = world.with_order(Order::Ascending);
        for count in [3, 40_001] {
            // Ranks 0 and 2 cancel, so what the first two sums rounded away shows in a half type.
            let input = |rank, index| match rank {
                0 | 2 => bf16::from_f32((1.0 - rank as f32) * 1e9),
                _ => bf16::from_f32(value(rank, index)),
            };
            let mean = |ranks: usize, index| {
                let wide = (0..ranks).map(|rank| input(rank, index).to_f32());
                bf16::from_f32(wide.reduce(|a, b| a + b).unwrap() * (1.0 / ranks as f32))
            };
            check_every_reduction(&world, Op::Mean, (count, 1), input, mean);

            let input =
                |rank, index| f16::from_f32(1.0 + (word(rank, index) >> 54) as f32 / 1024.0);
            let product = |ranks, index| {
                f16::from_f32((0..ranks).map(|rank| input(rank, index).to_f32()).product())
            };
            check_every_reduction(&world, Op::Product, (count, 1), input, product);
        }
    });
}

#[test]
fn ranks_must_agree_on_the_ascending_order() {
    everywhere(&[4], |world| {
        let order = if world.rank() == 3 { Order::Ascending } else { Order::Tree };
        let error = world.with_order(order).all_reduce(&mut [1.0f32], Op::Sum).unwrap_err();
        assert_mismatch(&error, ["sum)", "sum, ascending order)"]);
    });
}

#[test]
fn shards_refuse_the_ascending_order_where_it_matters() {
    everywhere(&[2], |world| {
        let (world, shards) = (world.with_order(Order::Ascending), Shards::new(4).unwrap());
        let mut floats = world.shard_reducer(shards, Op::Sum);
        assert_invalid(floats.add(&[1.0f32]), "no ascending order");
        let mut integers = world.shard_reducer(shards, Op::Sum);
        integers.shards().for_each(|shard| integers.add(&[shard]).unwrap());
        let mut sum = [0];
        integers.all_reduce(&mut sum).unwrap();
        assert_eq!(sum, [6]);
    });
}

#[test]
fn the_extreme_comes_with_its_lowest_index() {
    everywhere(&[1, 2, 5], |world| {
        // Few values, so that many tie, and indices that do not follow the ranks.
        let input = |rank, index| {
            Located::new((word(rank, index) >> 62) as i16 - 2, (rank * 3 + index) % 5)
        };
        for (op, sign) in [(Op::Min, 1), (Op::Max, -1)] {
            let expected = |ranks, index| {
                let all = (0..ranks).map(|rank| input(rank, index));
                all.min_by_key(|it| (sign * it.value(), it.index())).unwrap()
            };
            for count in [2, 30_001] {
                check_every_reduction(&world, op, (count, 1), input, expected);
            }
        }
    });
}

#[test]
fn located_floats_agree_with_plain_min_and_max() {
    let world = Communicator::alone();
    let values = [f32::NEG_INFINITY, -1.0, -0.0, 0.0, 2.0, f32::INFINITY, f32::NAN, -f32::NAN];
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    for (left, right) in values.into_iter().flat_map(|left| values.map(|right| (left, right))) {
        for (op, [at_left, at_right]) in
            [Op::Min, Op::Max].into_iter().flat_map(|op| [(op, [3, 8]), (op, [8, 3])])
        {
            let (mut plain, mut best) = ([right], [Located::new(right, at_right)]);
            world.reduce_local(&[left], &mut plain, op).unwrap();
            world.reduce_local(&[Located::new(left, at_left)], &mut best, op).unwrap();
            let holders = [(left, at_left), (right, at_right)].into_iter();
            let lowest = holders.filter(|it| same(it.0, plain[0])).map(|it| it.1).min();
            assert!(same(best[0].value(), plain[0]), "{op} of {left} and {right}");
            assert_eq!(Some(best[0].index()), lowest, "{op} of {left} and {right}");
        }
    }
    assert_invalid(world.all_reduce(&mut [Located::new(1, 0)], Op::Sum), "with a location");
}

#[test]
fn located_values_of_another_type_are_a_mismatch() {
    everywhere(&[2], |world| {
        let result = match world.rank() {
            0 => world.all_reduce(&mut [Located::new(1f32, 0)], Op::Min),
            _ => world.all_reduce(&mut [Located::new(1i32, 0)], Op::Min),
        };
        assert_mismatch(&result.unwrap_err(), ["1 x located f32, min", "1 x located i32, min"]);
    });
}

#[test]
fn a_local_reduction_is_that_of_two_ranks() {
    fn check<T: Plain>(
        world: &Communicator,
        op: impl Operator<T> + Copy,
        input: impl Fn(usize, usize) -> T,
    ) {
        let of = |rank| (0..3000).map(|index| input(rank, index)).collect::<Vec<_>>();
        let (mut local, mut shared) = (of(1), of(world.rank()));
        // A different number of times on each rank, since it is no collective.
        for _ in 0..=world.rank() {
            local = of(1);
            world.reduce_local(&of(0), &mut local, op).unwrap();
        }
        world.all_reduce(&mut shared, op).unwrap();
        assert!(bytemuck::cast_slice::<T, u8>(&local) == bytemuck::cast_slice::<T, u8>(&shared));
    }
    everywhere(&[2], |world| {
        check(&world, Op::Sum, value);
        check(&world, Op::Mean, |rank, index| bf16::from_f32(value(rank, index)));
        check(&world, Op::BitXor, |rank, index| word(rank, index) & 8 == 0);
        check(&world, mix, word);
        check(&world, SliceOp::new(1000, mix_slices), word);
        assert_invalid(world.reduce_local(&[1, 2], &mut [3], Op::Sum), "the right one has 1");
        assert_invalid(world.reduce_local(&[1], &mut [3], Op::Mean), "not defined for i32");
    });
}

#[test]
fn elements_of_any_size_reduce_in_either_order() {
    everywhere(&[1, 2, 5], |world| {
        // Small; the largest that backends stage; just larger; and several chunks of those.
        let shapes = [(5000, 3), (70, 256), (0, 257), (1, 257), (7, 257), (31, 20_001)];
        for (order, (count, width)) in [Order::Tree, Order::Ascending]
            .into_iter()
            .flat_map(|order| shapes.map(|it| (order, it)))
        {
            let op = SliceOp::new(width, move |left: &mut [u64], right: &[u64]| {
                assert_eq!((left.len(), right.len()), (width, width));
                mix_slices(left, right);
            });
            let expected = |ranks, index| mixed(order, ranks, index);
            check_every_reduction(&world.with_order(order), op, (count, width), word, expected);
        }
    });
}

#[test]
fn an_element_may_be_larger_than_a_stack_and_than_the_scratch() {
    everywhere(&[3], |world| {
        let (width, rank) = ((5 << 20) + 1, world.rank() as u8);
        // Keeps the left's first half, and takes the right's second.
        let op = SliceOp::new(width, |left: &mut [u8], right: &[u8]| {
            left[width / 2..].copy_from_slice(&right[width / 2..])
        });
        let mut data = vec![rank + 1; 2 * width];
        world.all_reduce(&mut data, op).unwrap();
        assert!(data == [vec![1; width / 2], vec![3; width - width / 2]].concat().repeat(2));
    });
}

#[test]
fn shards_take_large_elements() {
    everywhere(&[2, 3], |world| {
        let mut reducer =
            world.shard_reducer(Shards::new(8).unwrap(), SliceOp::new(700, mix_slices));
        for shard in reducer.shards() {
            reducer.add(&(0..2100).map(|index| word(shard, index)).collect::<Vec<_>>()).unwrap();
        }
        let mut total = vec![0; 2100];
        reducer.all_reduce(&mut total).unwrap();
        assert!(total.into_iter().eq((0..2100).map(|index| mixed(Order::Tree, 8, index))));
    });
}

#[test]
fn bad_element_sizes_are_refused_and_different_ones_are_a_mismatch() {
    everywhere(&[2], |world| {
        let reduce = |len| world.all_reduce(&mut [0; 1200], SliceOp::new(len, mix_slices));
        assert_invalid(reduce(0), "these have 0 values");
        assert_invalid(reduce(usize::MAX), "1 byte to 1 GiB");
        assert_invalid(reduce(7), "no whole number of [u64; 7] elements");
        let error = reduce([200, 600][world.rank()]).unwrap_err();
        assert_mismatch(&error, ["6 x [u64; 200]", "2 x [u64; 600]"]);
    });
}
