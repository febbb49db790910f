//! Compares the GPU's reductions with the host's, bit for bit.

use distworld::device::{DeviceComm, Gpu};
use distworld::{Backend, Comm, Dtype, Element, ErrorKind, Op, bf16, f16, testing};

use super::data::{Fenced, OPS, assert_bits, for_every_type, values};
use super::{Rank, Result};

/// Three whole packs of the narrowest type, and part of another.
const ROW: usize = 53;

/// The kernel alone, for more rows than there could be ranks on a GPU.
pub fn fold(is_full: bool) -> Result {
    let gpu = Gpu::open(0)?;
    let counts = if is_full { (1..=33).collect() } else { vec![1, 2, 3, 4, 5, 8, 14, 29] };
    for rows in counts {
        // The CPU's results come from a world of as many threads.
        let results = testing::World::new(rows).backend(Backend::Shm).threads(|world| -> Result {
            for_every_type!(fold_type(&gpu, &world));
            Ok(())
        });
        results.into_iter().flatten().collect::<Result>()?;
    }
    Ok(())
}

fn fold_type<T: Element>(gpu: &Gpu, world: &Comm) -> Result {
    let (stream, rows, dtype) = (gpu.context().default_stream(), world.size(), T::DTYPE);
    // Rows whose starts are aligned and rows whose starts are not, and once more than a block.
    let long = (rows == 2 && size_of::<T>() == 4).then_some((1040, true));
    for (count, is_aligned) in
        [(ROW.next_multiple_of(16), true), (ROW, false)].into_iter().chain(long)
    {
        for op in OPS {
            let mut expected = values(dtype, count, world.rank());
            let on_cpu = reduce_on_cpu(world, &mut expected, dtype, op);
            if world.rank() > 0 {
                continue;
            }
            let input: Vec<_> = (0..rows).flat_map(|row| values(dtype, count, row)).collect();
            let input = Fenced::<T>::new(&stream, &input, is_aligned)?;
            let mut output = Fenced::<T>::new(&stream, &vec![0; expected.len()], is_aligned)?;
            let on_gpu = gpu.fold(&input.slice, &mut output.slice, op, &stream);
            let case = format!("{op} of {rows} rows of {count} x {dtype}");
            if both_took(on_cpu, on_gpu, &case) {
                assert_bits(dtype, is_nan_exact(op, rows), &output.read()?, &expected, &case);
            }
        }
    }
    Ok(())
}

pub fn reductions(me: &Rank, is_full: bool) -> Result {
    // The least scratch that a communicator keeps is 3 to 4 KiB on 3 or 4 ranks.
    let cramped =
        DeviceComm::new(&me.world, me.world.device_options().scratch_bytes(128 * me.size))?;
    // No element; gathered whole; one round; and several, of which the last has empty stripes.
    let sizes = [0, 80, 512 * me.size, 2048 * me.size + 176];
    if is_full || me.size == 3 {
        for_every_type!(compare(me, &cramped, &OPS, if is_full { &sizes } else { &sizes[2..3] }));
    }
    for_every_type!(compare(me, &cramped, &[Op::Sum, Op::Mean], &sizes): f32, bf16);
    for_every_type!(compare(me, &cramped, &[Op::Product, Op::Mean], &[sizes[3] + 2]): f16, bf16);
    Ok(())
}

/// Sums that take several times the scratch, so that exchanges and folds overlap.
pub fn rounds(me: &Rank, is_full: bool) -> Result {
    let scratch = if is_full { 64 << 20 } else { 16 << 10 };
    let gpus = DeviceComm::new(&me.world, me.world.device_options().scratch_bytes(scratch))?;
    for_every_type!(compare(me, &gpus, &[Op::Sum], &[scratch / 2 * 5 + 20]): f32);
    for_every_type!(compare(me, &gpus, &[Op::Mean], &[scratch + 6]): bf16);
    Ok(())
}

fn compare<T: Element>(me: &Rank, gpus: &DeviceComm, ops: &[Op], sizes: &[usize]) -> Result {
    let (dtype, stream) = (T::DTYPE, &me.stream);
    for (index, (&op, &bytes)) in
        ops.iter().flat_map(|op| sizes.iter().map(move |s| (op, s))).enumerate()
    {
        // Ranks need not be aligned alike.
        let (count, is_aligned) = (bytes / size_of::<T>(), !(index + me.rank).is_multiple_of(3));
        let case = |call| format!("{call}({count} x {dtype}, {op}) on rank {}", me.rank);
        let check = |gpu: &[u8], cpu: &[u8], call| {
            assert_bits(dtype, is_nan_exact(op, me.size), gpu, cpu, &case(call));
        };
        let own = values(dtype, count, me.rank);
        let mut expected = own.clone();
        let on_cpu = reduce_on_cpu(&me.world, &mut expected, dtype, op);

        let mut everywhere = Fenced::<T>::new(stream, &own, is_aligned)?;
        if !both_took(
            on_cpu,
            gpus.all_reduce(&mut everywhere.slice, op, stream),
            &case("all_reduce"),
        ) {
            continue;
        }
        let (root, mut rooted) = (index % me.size, Fenced::<T>::new(stream, &own, is_aligned)?);
        gpus.reduce(&mut rooted.slice, op, root, stream)?;
        let each = count / me.size * size_of::<T>();
        let input = Fenced::<T>::new(stream, &own[..each * me.size], is_aligned)?;
        let mut part = Fenced::<T>::new(stream, &vec![0; each], is_aligned)?;
        gpus.reduce_scatter(&input.slice, &mut part.slice, op, stream)?;
        gpus.wait()?;

        check(&everywhere.read()?, &expected, "all_reduce");
        check(&rooted.read()?, if me.rank == root { &expected } else { &own }, "reduce");
        check(&part.read()?, &expected[me.rank * each..][..each], "reduce_scatter");
        assert!(input.read()? == own[..each * me.size], "{}", case("the input of reduce_scatter"));
    }
    Ok(())
}

fn reduce_on_cpu(world: &Comm, bytes: &mut [u8], dtype: Dtype, op: Op) -> distworld::Result<()> {
    // A world of one leaves its data alone, even a byte that is no `bool`.
    if dtype == Dtype::Bool && world.size() == 1 {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    world.all_reduce_bytes(bytes, dtype, op)
}

/// Panics unless both took the call, or both refused it.
fn both_took(cpu: distworld::Result<()>, gpu: distworld::Result<()>, case: &str) -> bool {
    let is_refusal =
        |error: &distworld::Error| matches!(error.kind(), ErrorKind::InvalidArgument(_));
    match (&cpu, &gpu) {
        (Ok(()), Ok(())) => true,
        (Err(cpu), Err(gpu)) if is_refusal(cpu) && is_refusal(gpu) => false,
        _ => panic!("{case}: the CPU gave {cpu:?}, and the GPU {gpu:?}"),
    }
}

/// Every NaN that a minimum or a maximum compares becomes the same one.
fn is_nan_exact(op: Op, ranks: usize) -> bool {
    matches!(op, Op::Min | Op::Max) && ranks > 1
}
