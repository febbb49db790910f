//! Collectives on bytes whose element type is chosen at run time.

use bytemuck::cast_slice;
use dist_comm::{Communicator, Dtype, Op, Operator, Pattern, Plain, Shards, SliceOp};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::model::value;
use crate::world::everywhere;

/// Makes every collective on `input`, in which an element is `width` values, and returns each output's
/// bytes. Every buffer begins one value into its allocation, so bytes are misaligned.
fn every_call<T: Plain>(world: &Communicator, input: &[T], width: usize) -> Vec<Vec<u8>>
where
    Op: Operator<T>,
{
    let (rank, size) = (world.rank(), world.size());
    let each = input.len() / width / size;
    let (own, counts) = (&input[..each * width], vec![each; size]);
    let reversed: Vec<_> = (0..size).rev().map(|rank| rank * each..(rank + 1) * each).collect();
    let pattern = Pattern::AllToAll { input: reversed.clone(), output: reversed };
    let mut outputs = Vec::new();
    let mut call = |start: &[T], call: &dyn Fn(&mut [T]) -> dist_comm::Result<()>| {
        let mut buffer = [&[T::zeroed()], start].concat();
        call(&mut buffer[1..]).unwrap();
        outputs.push(cast_slice(&buffer[1..]).to_vec());
    };
    call(input, &|data| world.all_reduce(data, Op::Mean));
    call(input, &|data| world.reduce(data, Op::Sum, 1));
    call(input, &|data| world.scan(data, Op::Mean));
    call(input, &|data| world.exclusive_scan(data, Op::Max));
    call(input, &|data| world.reduce_local(input, data, Op::Product));
    call(input, &|data| world.broadcast(data, 1));
    call(own, &|output| world.reduce_scatter(input, output, Op::Sum));
    call(own, &|output| world.reduce_scatter_v(input, &counts, output, Op::Min));
    call(input, &|output| world.all_gather(own, output));
    call(input, &|output| world.all_gather_v(own, output, &counts));
    call(input, &|output| world.gather(own, output, 0));
    call(input, &|output| world.gather_v(own, output, &counts, 1));
    call(own, &|output| world.scatter(input, output, 0));
    call(own, &|output| world.scatter_v(input, &counts, output, 1));
    call(input, &|output| world.all_to_all(input, output));
    call(input, &|output| world.all_to_all_v(input, &counts, output, &counts));
    call(input, &|output| world.exchange(input, output, &pattern));
    call(input, &|data| world.scope(|it| it.all_reduce(data, Op::Sum).wait().map(drop)));
    call(input, &|output| world.scope(|it| it.all_gather_v(own, output, &counts).wait().map(drop)));
    call(input, &|data| {
        let mut vec = if rank == 1 { input.to_vec() } else { vec![T::zeroed()] };
        world.broadcast_vec(&mut vec, 1).map(|()| data.copy_from_slice(&vec))
    });
    call(input, &|data| {
        let mut shared = world.allocate(each * size)?;
        shared.copy_from_slice(input);
        world.all_reduce(&mut shared, Op::Sum).map(|()| data.copy_from_slice(&shared))
    });
    call(input, &|output| {
        let mut reducer = world.shard_reducer(Shards::new(7)?, Op::Mean);
        reducer.shards().try_for_each(|_| reducer.add(input))?;
        reducer.all_reduce(output)
    });
    outputs
}

#[test]
fn bytes_with_a_dtype_match_the_typed_call() {
    everywhere(&[2, 3], |world| {
        for each in [0, 3, 20_011] {
            let input: Vec<_> =
                (0..each * world.size()).map(|it| value(world.rank(), it)).collect();
            let (typed, bytes) =
                (every_call(&world, &input, 1), [&[0], cast_slice(&input)].concat());
            // The setting is only for bytes, so the typed ranks may have any.
            for parity in [0, 1] {
                let mixed = match world.rank() % 2 == parity {
                    true => every_call::<u8>(&world.with_dtype(Dtype::F32), &bytes[1..], 4),
                    false => every_call(&world.with_dtype(Dtype::I16), &input, 1),
                };
                assert_eq!((0..typed.len()).find(|&call| mixed[call] != typed[call]), None);
            }
        }
    });
}

#[test]
fn a_part_of_an_element_is_refused() {
    everywhere(&[2], |world| {
        let (floats, root) = (world.with_dtype(Dtype::F32), world.rank());
        let (six, mut eight) = ([0u8; 6], [0u8; 8]);
        for result in [
            floats.all_reduce(&mut [0u8; 6], Op::Sum),
            floats.scan(&mut [0u8; 6], Op::Sum),
            floats.broadcast(&mut [0u8; 6], 0),
            floats.broadcast_vec(&mut six.to_vec(), root),
            floats.reduce_scatter(&eight, &mut [0; 6], Op::Sum),
            floats.reduce_local(&six, &mut [0; 6], Op::Sum),
            floats.all_gather(&six, &mut eight),
            floats.gather(&six, &mut eight, 0),
            floats.all_to_all(&six, &mut eight),
            floats.all_to_all_v(&eight, &[1, 1], &mut [0; 6], &[1, 0]),
            floats.nonblocking().reduce(six.to_vec(), Op::Sum, 0).wait().map(drop),
            floats.shard_reducer(Shards::new(2).unwrap(), Op::Sum).add(&six),
        ] {
            assert_invalid(result, "6 bytes are no whole number of f32");
        }
        assert_invalid(floats.all_reduce(&mut eight, Op::BitOr), "not defined for f32");
        assert_invalid(floats.all_reduce(&mut eight, |left: u8, _: u8| left), "this handle's f32");
        world.barrier().unwrap();
    });
}

#[test]
fn another_dtype_is_a_mismatch() {
    everywhere(&[2], |world| {
        let dtype = [Dtype::F32, Dtype::I32][world.rank()];
        let error = world.with_dtype(dtype).broadcast(&mut [0u8; 8], 0).unwrap_err();
        assert_mismatch(&error, ["2 x f32", "2 x i32"]);
    });
}

#[test]
fn a_function_on_a_dtypes_bytes_matches_the_typed_one() {
    everywhere(&[2], |world| {
        let mut data = [world.rank() as u32 + 300];
        let add = SliceOp::new(4, |left: &mut [u8], right: &[u8]| {
            let [a, b] = [&*left, right].map(bytemuck::pod_read_unaligned::<u32>);
            left.copy_from_slice(&(a + b).to_ne_bytes());
        });
        match world.rank() {
            0 => world.all_reduce(&mut data, |a: u32, b: u32| a + b).unwrap(),
            _ => world
                .with_dtype(Dtype::U32)
                .all_reduce(bytemuck::bytes_of_mut(&mut data), add)
                .unwrap(),
        }
        assert_eq!(data, [601]);
    });
}

#[cfg(feature = "serde")]
#[test]
fn the_librarys_own_bytes_have_no_dtype() {
    everywhere(&[3], |world| {
        let world = if world.rank() == 1 { world } else { world.with_dtype(Dtype::F64) };
        let mut text = "ab".repeat(world.rank());
        assert_eq!(world.all_gather_value(&text).unwrap(), ["", "ab", "abab"]);
        world.broadcast_value(&mut text, 2).unwrap();
        assert_eq!(text, "abab");
        assert_eq!(world.duplicate().unwrap().size(), 3);
    });
}

#[test]
fn bytes_match_only_bytes_of_their_signature() {
    everywhere(&[2], |world| {
        let (peer, same) = (1 - world.rank(), world.with_signature(u32::MAX));
        same.send(b"abc", peer, 0).unwrap();
        world.send(&[1u32, 2], peer, 1).unwrap();
        assert_eq!(same.recv_vec::<u8>(peer, 0).unwrap().0, b"abc");
        let status = same.probe(peer, 1).unwrap();
        assert_eq!((status.count, status.bytes), (2, 8));
        assert_eq!(same.recv_vec::<u32>(peer, 1).unwrap().0, [1, 2]);
        world.barrier().unwrap();

        let differing = world.with_signature(0xa0 + world.rank() as u32);
        let error = differing.broadcast(&mut [0u8; 3], 0).unwrap_err();
        assert_mismatch(&error, ["3 bytes of signature a0", "3 bytes of signature a1"]);
    });
}

#[test]
fn an_operator_on_slices_hides_no_difference_of_type() {
    fn reduce(typed: dist_comm::Communicator) -> dist_comm::Error {
        let keep_left = dist_comm::SliceOp::new(8, |_: &mut [u8], _: &[u8]| {});
        typed.all_reduce(&mut [0u8; 16], keep_left).unwrap_err()
    }
    everywhere(&[2], |world| {
        let error = reduce(world.with_dtype([Dtype::I32, Dtype::F32][world.rank()]));
        assert_mismatch(&error, ["2 x [i32; 2]", "2 x [f32; 2]"]);
    });
    everywhere(&[2], |world| {
        let error = reduce(world.with_signature(1 + world.rank() as u32));
        assert_mismatch(&error, ["2 x signature"; 2]);
    });
}
