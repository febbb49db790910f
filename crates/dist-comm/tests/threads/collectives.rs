//! Every collective against a plain model, on every layout.

use dist_comm::{Complex, Dtype, ErrorKind, Op, Order, Transport, bf16, f16};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::model::tree;
use crate::world::{Layout, everywhere, run};

/// Empty, inside a line, around each engine's thresholds, and several chunks with a ragged end.
const LENGTHS: [usize; 7] = [0, 1, 9, 513, 20_011, 70_001, 600_007];

fn value(rank: usize, index: usize) -> u32 {
    (rank as u32 + 1)
        .wrapping_mul(0x9e37_79b9)
        .wrapping_add((index as u32).wrapping_mul(0x85eb_ca6b))
        .rotate_left(index as u32 % 13)
}

fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| value(rank, index)).collect()
}

/// Of many magnitudes and both signs, so that any other order rounds differently.
fn float(rank: usize, index: usize) -> f32 {
    let bits = value(rank, index);
    (bits >> 8) as f32 / (1 << (12 + bits % 12)) as f32 * if bits & 16 == 0 { 1.0 } else { -1.0 }
}

fn float_sum(ranks: usize, index: usize) -> f32 {
    tree((0..ranks).map(|rank| float(rank, index)), |left, right| left + right)
}

#[track_caller]
fn assert_bits(actual: &[f32], expected: impl Fn(usize) -> f32) {
    let wrong =
        (0..actual.len()).find(|&index| actual[index].to_bits() != expected(index).to_bits());
    assert_eq!(wrong, None, "the first wrong element of {}", actual.len());
}

/// Uneven, with some empty.
fn count(from: usize, to: usize, scale: usize) -> usize {
    (from * 2 + to + 1) % 4 * scale
}

#[test]
fn outputs_larger_than_the_caches_arrive_whole() {
    run(Layout::Shm, 2, |world| {
        let (each, rank) = ((9 << 20) + 3, world.rank() as u8);
        let part = |from: u8, to: u8| [from, to, 7].repeat(each / 3);
        let mut output = vec![0; 2 * each];
        world.all_gather(&part(rank, 9), &mut output).unwrap();
        assert!(output == [part(0, 9), part(1, 9)].concat());
        world.all_to_all(&[part(rank, 0), part(rank, 1)].concat(), &mut output).unwrap();
        assert!(output == [part(0, rank), part(1, rank)].concat());
    });
}

#[test]
fn float_reductions_follow_the_tree() {
    everywhere(&[1, 2, 3, 4, 7], |world| {
        let (rank, size) = (world.rank(), world.size());
        for len in [0, 1, 9, 513, 20_011, 150_001] {
            let own: Vec<_> = (0..len).map(|index| float(rank, index)).collect();
            let sums: Vec<_> = (0..len).map(|index| float_sum(size, index)).collect();

            let mut data = own.clone();
            world.all_reduce(&mut data, Op::Mean).unwrap();
            assert_bits(&data, |index| sums[index] * (1.0 / size as f32));

            let (mut data, root) = (own.clone(), len % size);
            world.reduce(&mut data, Op::Sum, root).unwrap();
            assert_bits(&data, |index| if rank == root { sums[index] } else { own[index] });

            let mut part = vec![0.0; len / size];
            world.reduce_scatter(&own[..len / size * size], &mut part, Op::Sum).unwrap();
            assert_bits(&part, |index| sums[rank * (len / size) + index]);

            let mut data = own.clone();
            world.scan(&mut data, Op::Sum).unwrap();
            assert_bits(&data, |index| float_sum(rank + 1, index));

            let mut data = own.clone();
            world.exclusive_scan(&mut data, Op::Sum).unwrap();
            assert_bits(&data, |index| float_sum(rank.max(1), index));
        }
    });
}

#[test]
fn half_types_are_widened_and_rounded_once() {
    everywhere(&[2, 5], |world| {
        let (rank, size) = (world.rank(), world.size());
        for len in [3, 1000, 150_001] {
            let narrow = |rank, index| bf16::from_f32(float(rank, index));
            let wide_sum = |ranks, index| {
                tree((0..ranks).map(|rank| narrow(rank, index).to_f32()), |a, b| a + b)
            };
            let own: Vec<_> = (0..len).map(|index| narrow(rank, index)).collect();
            let (mut sums, mut prefixes) = (own.clone(), own);
            world.all_reduce(&mut sums, Op::Sum).unwrap();
            world.scan(&mut prefixes, Op::Sum).unwrap();
            assert!((0..len).all(|index| sums[index] == bf16::from_f32(wide_sum(size, index))));
            assert!(
                (0..len).all(|index| prefixes[index] == bf16::from_f32(wide_sum(rank + 1, index)))
            );
        }
    });
}

#[test]
fn every_kind_of_element_reduces() {
    everywhere(&[3], |world| {
        let rank = world.rank();
        let (mut wraps, mut bits, mut flags) = ([100i8], [1u64 << rank], [rank == 1, false]);
        let (mut half, mut complex) = ([f16::from_f32(rank as f32)], [Complex::new(0.0f64, 2.0)]);
        let mut bytes = [&[0][..], &(rank as i16 - 1).to_ne_bytes()].concat();
        world.all_reduce(&mut wraps, Op::Sum).unwrap();
        world.all_reduce(&mut bits, Op::BitXor).unwrap();
        world.all_reduce(&mut flags, Op::BitOr).unwrap();
        world.all_reduce(&mut half, Op::Max).unwrap();
        world.all_reduce(&mut complex, Op::Product).unwrap();
        world.all_reduce_bytes(&mut bytes[1..], Dtype::I16, Op::Min).unwrap();
        assert_eq!((wraps, bits, flags, half), ([44], [7], [true, false], [f16::from_f32(2.0)]));
        assert_eq!((complex, &bytes[1..]), ([Complex::new(0.0, -8.0)], &(-1i16).to_ne_bytes()[..]));
        assert_eq!((world.any(rank == 2).unwrap(), world.any(false).unwrap()), (true, false));
        assert_eq!((world.all(rank != 2).unwrap(), world.all(true).unwrap()), (false, true));
    });
}

#[test]
fn any_order_gives_all_ranks_one_close_result() {
    everywhere(&[3, 4], |world| {
        let (rank, size, len) = (world.rank(), world.size(), 300_001);
        let mut data: Vec<_> = (0..len).map(|index| float(rank, index)).collect();
        world.with_order(Order::Any).all_reduce(&mut data, Op::Sum).unwrap();
        assert!((0..len).all(|index| (data[index] - float_sum(size, index)).abs() < 0.01));
        let mut first = data.clone();
        world.broadcast(&mut first, 0).unwrap();
        assert_bits(&data, |index| first[index]);
    });
}

#[test]
fn a_users_operator_is_applied_in_rank_order() {
    // Composing affine maps is associative but does not commute. Three words are no divisor of a line.
    let compose = |[a, b, n]: [u32; 3], [c, d, m]: [u32; 3]| {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d), n + m]
    };
    everywhere(&[2, 4, 5], move |world| {
        for len in [1, 30_001] {
            let map = |rank, index| [value(rank, index) | 1, value(rank, index + 1), 1];
            let mut data: Vec<_> = (0..len).map(|index| map(world.rank(), index)).collect();
            world.with_order(Order::Any).all_reduce(&mut data, compose).unwrap();
            assert!((0..len).all(|index| Some(data[index])
                == (0..world.size()).map(|rank| map(rank, index)).reduce(compose)));
        }
    });
}

#[test]
fn data_moves_to_the_right_places() {
    everywhere(&[1, 2, 3, 5], |world| {
        let (rank, size) = (world.rank(), world.size());
        for len in LENGTHS {
            let (own, root) = (values(rank, len), len % size);
            let mut data = own.clone();
            world.broadcast(&mut data, root).unwrap();
            assert!(data == values(root, len));

            let (len, own) = (len / 4, &own[..len / 4]);
            let all: Vec<_> = (0..size).flat_map(|rank| values(rank, len)).collect();
            let mut output = vec![0; len * size];
            world.all_gather(own, &mut output).unwrap();
            assert!(output == all);

            let mut output = vec![0; if rank == root { len * size } else { 0 }];
            world.gather(own, &mut output, root).unwrap();
            assert!(rank != root || output == all);

            let mut part = vec![0; len];
            world.scatter(&output, &mut part, root).unwrap();
            assert!(part == own);

            let input: Vec<_> = (0..size).flat_map(|to| values(rank * size + to, len)).collect();
            let mut output = vec![0; len * size];
            world.all_to_all(&input, &mut output).unwrap();
            assert!(
                output.into_iter().eq((0..size).flat_map(|from| values(from * size + rank, len)))
            );
        }
        let mut flags = [rank == 0, rank != 0];
        world.broadcast(&mut flags, 0).unwrap();
        assert_eq!(flags, [true, false]);
    });
}

#[test]
fn counts_may_vary_and_be_zero() {
    everywhere(&[1, 2, 5], |world| {
        let (rank, size) = (world.rank(), world.size());
        for scale in [0, 1, 30_011] {
            let (counts, root) =
                ((0..size).map(|rank| count(0, rank, scale)).collect::<Vec<_>>(), size / 2);
            let all: Vec<_> = (0..size).flat_map(|rank| values(rank, counts[rank])).collect();
            let own = values(rank, counts[rank]);

            let mut output = vec![0; all.len()];
            world.all_gather_v(&own, &mut output, &counts).unwrap();
            assert!(output == all);

            let mut data = vec![0; all.len()];
            data[counts[..rank].iter().sum()..][..own.len()].copy_from_slice(&own);
            match rank % 3 {
                0 => world.all_gather_in_place(&mut data, &counts).unwrap(),
                1 => data = world.nonblocking().all_gather_in_place(data, &counts).wait().unwrap(),
                _ => world.all_gather_v(&own, &mut data, &counts).unwrap(),
            }
            assert!(data == all);

            let (mut output, known) =
                if rank == root { (vec![0; all.len()], &counts[..]) } else { (vec![], &[][..]) };
            world.gather_v(&own, &mut output, known, root).unwrap();
            assert!(rank != root || output == all);

            let mut part = vec![0; own.len()];
            world.scatter_v(&output, known, &mut part, root).unwrap();
            assert!(part == own);

            world.reduce_scatter_v(&all, &counts, &mut part, Op::Sum).unwrap();
            assert!(part.into_iter().eq(own.iter().map(|value| value.wrapping_mul(size as u32))));

            let sends: Vec<_> = (0..size).map(|to| count(rank, to, scale)).collect();
            let receives: Vec<_> = (0..size).map(|from| count(from, rank, scale)).collect();
            let input: Vec<_> =
                (0..size).flat_map(|to| values(rank * size + to, sends[to])).collect();
            let mut output = vec![0; receives.iter().sum()];
            world.all_to_all_v(&input, &sends, &mut output, &receives).unwrap();
            assert!(
                output
                    .into_iter()
                    .eq((0..size).flat_map(|from| values(from * size + rank, receives[from])))
            );
        }
    });
}

#[test]
fn bad_arguments_are_refused_and_change_nothing() {
    everywhere(&[1, 2], |world| {
        let size = world.size();
        let refusals = [
            (world.all_reduce(&mut [1i32], Op::Mean), "mean is not defined for i32"),
            (world.all_reduce(&mut [1.0f32], Op::BitOr), "not defined for f32"),
            (world.all_reduce_bytes(&mut [0; 7], Dtype::F32, Op::Sum), "7 bytes"),
            (
                world.all_reduce(&mut [[0u8; 4096]], |left: [u8; 4096], _: [u8; 4096]| left),
                "these have 4096",
            ),
            (world.broadcast(&mut [0u8], 2), "root 2"),
            (world.all_gather(&[0u8; 2], &mut [0; 3]), "the output has 3 elements, but needs 2"),
            (world.all_gather_v(&[0u8], &mut [0; 3], &[1, 1, 1]), "3 counts"),
            (world.all_gather_v(&[0u8], &mut [0], &vec![usize::MAX; size]), "add up to"),
            (world.send(&[0u8], 2, 0), "no rank 2"),
            (world.mesh(&[("data", 3)]).map(drop), "one cell for each"),
        ];
        for (result, text) in refusals {
            assert_invalid(result, text);
        }
        let mut one = [1];
        world.all_reduce(&mut one, Op::Sum).unwrap();
        assert_eq!(one, [size]);
    });
}

#[test]
fn the_transport_follows_the_layout() {
    let describe = |layout| {
        run(layout, 3, |world| (world.transport(), world.local_rank(), world.local_size()))[2]
    };
    assert_eq!(describe(Layout::Shm), (Transport::Shm, 2, 3));
    assert_eq!(describe(Layout::Tcp), (Transport::Tcp, 2, 3));
    assert_eq!(describe(Layout::Dealt), (Transport::Mixed, 1, 2));
}

#[test]
fn a_vec_takes_the_length_of_the_roots() {
    everywhere(&[1, 3], |world| {
        for (root, len) in LENGTHS.into_iter().enumerate() {
            let root = root % world.size();
            let mut data = values(world.rank(), if world.rank() == root { len } else { 9 });
            world.broadcast_vec(&mut data, root).unwrap();
            assert!(data == values(root, len));
        }
        let refused = world.broadcast_vec(&mut vec![0u8], world.size()).unwrap_err();
        assert!(matches!(refused.kind(), ErrorKind::InvalidArgument(_)), "{refused}");
    });
    everywhere(&[2], |world| {
        let error = match world.rank() {
            0 => world.broadcast_vec(&mut vec![1u32], 0).unwrap_err(),
            _ => world.broadcast_vec(&mut vec![1f32], 0).unwrap_err(),
        };
        assert_mismatch(&error, ["n x u32", "broadcast_vec(n x f32, root 0)"]);
    });
}

#[cfg(feature = "serde")]
#[test]
fn serde_values_travel() {
    everywhere(&[1, 3], |world| {
        let own = |rank: usize| (format!("rank {rank}"), vec![Some(rank as f64); rank * 1000]);
        let mut value = own(world.rank());
        assert!(world.all_gather_value(&value).unwrap().into_iter().eq((0..world.size()).map(own)));
        world.broadcast_value(&mut value, world.size() - 1).unwrap();
        assert_eq!(value, own(world.size() - 1));
    });
}
