//! The bits of reductions, against a fold that each rank makes alone.

use std::any::type_name;
use std::ops::{Add, Mul};

use distworld::{Communicator, Element, Op, Order, Request, bf16, f16};

use crate::Outcome;
use crate::data::{PERIOD, assert_bits, pattern, tile, tree};

/// Empty, fewer than the ranks, around a cache line and a page, and on to several ragged blocks.
const LENGTHS: [usize; 11] = [0, 1, 2, 7, 9, 17, 513, 4099, 20_011, 65_537, 600_007];

/// Of many magnitudes and both signs, so that another order rounds differently.
fn rough(bits: usize) -> f32 {
    ((bits >> 8) as f32 - 8e6) / (1 << (16 + bits % 13)) as f32
}

/// Every rank's pattern.
fn inputs<T>(world: &Communicator, value: impl Fn(usize) -> T) -> Vec<Vec<T>> {
    (0..world.size()).map(|rank| pattern(&[rank], &value)).collect()
}

fn check<T: Element>(world: &Communicator, op: Op, own: &[T], expected: &[T]) -> Outcome {
    for len in LENGTHS {
        let mut data = tile(own, len);
        world.all_reduce(&mut data, op)?;
        assert_bits(&data, &tile(expected, len), format_args!("{op} of {}", type_name::<T>()));
    }
    Ok(())
}

fn check_fold<T: Element>(
    world: &Communicator,
    op: Op,
    value: impl Fn(usize) -> T,
    combine: impl Fn(T, T) -> T,
) -> Outcome {
    let inputs = inputs(world, value);
    check(world, op, &inputs[world.rank()], &tree(&inputs, combine))
}

/// A half type's pattern on this rank, and the world's sum times `scale`, rounded once.
fn halves<T: Copy + Into<f32>>(
    world: &Communicator,
    round: fn(f32) -> T,
    scale: f32,
) -> (Vec<T>, Vec<T>) {
    let wide = inputs(world, |bits| round(rough(bits)).into());
    let own = wide[world.rank()].iter().map(|&value| round(value)).collect();
    (own, tree(&wide, f32::add).into_iter().map(|sum| round(sum * scale)).collect())
}

pub fn reductions(world: &Communicator) -> Outcome {
    in_tree_order(world)?;
    other_reductions(world)?;
    in_any_order(&world.with_order(Order::Any))
}

fn in_tree_order(world: &Communicator) -> Outcome {
    let mut floats = inputs(world, rough);
    let sums = tree(&floats, f32::add);
    floats.rotate_left(1);
    assert!(world.size() < 3 || tree(&floats, f32::add) != sums, "order must matter here");

    check_fold(world, Op::Sum, rough, f32::add)?;
    check_fold(world, Op::Product, |bits| f64::from(rough(bits)) / 3.0, f64::mul)?;
    check_fold(world, Op::Max, rough, f32::max)?;
    check_fold(world, Op::Sum, |bits| bits as i16, i16::wrapping_add)?;
    let (own, sums) = halves(world, f16::from_f32, 1.0);
    check(world, Op::Sum, &own, &sums)?;
    let (own, means) = halves(world, bf16::from_f32, 1.0 / world.size() as f32);
    check(world, Op::Mean, &own, &means)
}

/// The calls that give a rank only some of the tree.
fn other_reductions(world: &Communicator) -> Outcome {
    let (rank, size, floats) = (world.rank(), world.size(), inputs(world, rough));
    let first = |ranks: usize| tree(&floats[..ranks], f32::add);
    for len in [1, 513, 150_001] {
        let (own, root) = (tile(&floats[rank], len), len % size);
        let mut data = own.clone();
        world.reduce(&mut data, Op::Sum, root)?;
        assert_bits(
            &data,
            &if rank == root { tile(&first(size), len) } else { own.clone() },
            "reduce",
        );

        let mut data = own.clone();
        world.scan(&mut data, Op::Sum)?;
        assert_bits(&data, &tile(&first(rank + 1), len), "scan");

        let mut data = own.clone();
        world.exclusive_scan(&mut data, Op::Sum)?;
        assert_bits(&data, &tile(&first(rank.max(1)), len), "exclusive_scan");

        let each = len.div_ceil(size);
        let mut part = vec![0.0; each];
        world.reduce_scatter(&tile(&floats[rank], each * size), &mut part, Op::Sum)?;
        assert_bits(
            &part,
            &tile(&first(size), each * size)[rank * each..][..each],
            "reduce_scatter",
        );
    }
    Ok(())
}

/// Sums that no order rounds are exact. Others are close, and the same on every rank.
fn in_any_order(world: &Communicator) -> Outcome {
    check_fold(world, Op::Sum, |bits| (bits % 100_000) as f32, f32::add)?;
    let floats = inputs(world, rough);
    let sums = tree(&floats, f32::add);
    let magnitudes = tree(&inputs(world, |bits| rough(bits).abs()), f32::add);
    for len in LENGTHS {
        let mut data = tile(&floats[world.rank()], len);
        world.all_reduce(&mut data, Op::Sum)?;
        for index in (0..len).step_by(1 + len / 1000) {
            let bound = world.size() as f32 * f32::EPSILON * magnitudes[index % PERIOD];
            assert!(
                (data[index] - sums[index % PERIOD]).abs() <= bound,
                "element {index} of {len}"
            );
        }
        let mut first = data.clone();
        world.broadcast(&mut first, 0)?;
        assert_bits(&data, &first, "this rank's sum against rank 0's");
    }
    Ok(())
}

/// One buffer, and the same elements cut up in several ways.
pub fn buckets(world: &Communicator) -> Outcome {
    let floats = inputs(world, rough);
    in_buckets(world, &floats[world.rank()], &tree(&floats, f32::add))?;
    let (own, sums) = halves(world, bf16::from_f32, 1.0);
    in_buckets(world, &own, &sums)
}

fn in_buckets<T: Element>(world: &Communicator, own: &[T], sums: &[T]) -> Outcome {
    const LEN: usize = 400_009;
    let cuts: [&[usize]; 3] = [&[LEN], &[8, LEN - 8], &[4096, 1, 0, 100_003, 30_001, 265_908]];
    for lens in cuts {
        let (mut blocking, mut nonblocking) = (tile(own, LEN), tile(own, LEN));
        for bucket in cut(&mut blocking, lens) {
            world.all_reduce(bucket, Op::Sum)?;
        }
        world.scope(|scope| {
            let buckets = cut(&mut nonblocking, lens).into_iter();
            Request::wait_all(buckets.map(|bucket| scope.all_reduce(bucket, Op::Sum))).map(drop)
        })?;
        for data in [blocking, nonblocking] {
            assert_bits(&data, &tile(sums, LEN), format_args!("{} in {lens:?}", type_name::<T>()));
        }
    }
    Ok(())
}

fn cut<'a, T>(mut data: &'a mut [T], lens: &[usize]) -> Vec<&'a mut [T]> {
    lens.iter().map(|&len| data.split_off_mut(..len).expect("the buckets fit")).collect()
}
