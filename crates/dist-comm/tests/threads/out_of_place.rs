//! Reductions from one buffer to another, against the same calls in place.

use dist_comm::{Communicator, Op, Operator, SliceOp};

use crate::errors::assert_invalid;
use crate::world::{everywhere, on_a_pair};

const UNTOUCHED: f32 = -7.0;

/// Their sum depends on its order.
fn operand(rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index % 1013) as f32 + 0.1) / (rank * 3 + 1) as f32).collect()
}

/// Makes each call in place, and then with only the ranks that `is_apart` out of place.
fn compare(world: &Communicator, len: usize, op: impl Operator<f32> + Copy, is_apart: bool) {
    let (rank, root, input) = (world.rank(), world.size() / 2, operand(world.rank(), len));
    for call in 0..4 {
        let in_place = || {
            let mut data = input.clone();
            match call {
                0 => world.all_reduce(&mut data, op),
                1 => world.reduce(&mut data, op, root),
                2 => world.scan(&mut data, op),
                _ => world.exclusive_scan(&mut data, op),
            }
            .map(|()| data)
        };
        let expected = in_place().unwrap();
        if !is_apart {
            assert!(in_place().unwrap() == expected, "call {call} of {len}");
            continue;
        }
        let mut output = vec![UNTOUCHED; len];
        match call {
            0 => world.all_reduce_into(&input, &mut output, op),
            1 => world.reduce_into(&input, &mut output, op, root),
            2 => world.scan_into(&input, &mut output, op),
            _ => world.exclusive_scan_into(&input, &mut output, op),
        }
        .unwrap();
        let has_result = [true, rank == root, true, rank > 0][call];
        let expected = if has_result { expected } else { vec![UNTOUCHED; len] };
        assert!(output == expected, "call {call} of {len}");
    }
}

#[test]
fn they_match_the_calls_in_place_and_give_their_bits() {
    everywhere(&[1, 2, 3], |world| {
        for len in [0, 3, 5000, 700_001] {
            compare(&world, len, Op::Mean, true);
            compare(&world, len.min(5000), Op::Sum, world.rank() == 1);
        }
        let add = SliceOp::new(1000, |left: &mut [f32], right: &[f32]| {
            left.iter_mut().zip(right).for_each(|(left, right)| *left += right)
        });
        compare(&world, 5000, add, true);
    });
}

#[test]
fn one_may_be_started_and_a_rank_with_no_result_needs_no_output() {
    on_a_pair(|world| {
        let (calls, rank) = (world.nonblocking(), world.rank());
        let (input, room) = (|| vec![rank as u32 + 1], || vec![0; rank]);
        let all = calls.all_reduce_into(input(), vec![0], Op::Sum);
        let rooted = calls.reduce_into(input(), room(), Op::Sum, 1);
        let scanned = calls.scan_into(input(), vec![0], Op::Sum);
        let below = calls.exclusive_scan_into(input(), room(), Op::Sum);
        assert_eq!(all.wait().unwrap(), (input(), vec![3]));
        assert_eq!(rooted.wait().unwrap().1, vec![3; rank]);
        assert_eq!(scanned.wait().unwrap().1, [1 + 2 * rank as u32]);
        assert_eq!(below.wait().unwrap().1, vec![1; rank]);
    });
}

#[test]
fn an_output_of_another_length_is_refused() {
    let reason = "the input's length is 2, but the output's is 1";
    let alone = Communicator::alone;
    assert_invalid(alone().all_reduce_into(&[1, 2], &mut [0], Op::Sum), reason);
    assert_invalid(alone().reduce_into(&[1, 2], &mut [0], Op::Sum, 0), reason);
    assert_invalid(alone().scan_into(&[1, 2], &mut [0], Op::Sum), reason);
}
