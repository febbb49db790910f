//! Reductions by ranks that have another floating-point mode than the default.
//!
//! While a mode is set, this code only moves bits, so any arithmetic that traps is the library's.

use std::arch::asm;
use std::time::Duration;

use bytemuck::Pod;
use distworld::{Communicator, Complex, Element, Located, Op, Order, Result, Shards, bf16, f16};

use super::conclude;
use crate::Outcome;

/// The default first. Then flush-to-zero, denormals-are-zero, each rounding, and traps for everything.
#[cfg(target_arch = "x86_64")]
const MODES: [u32; 7] = [0x1f80, 0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0];
/// The default first. Then flush-to-zero for both widths, each rounding, and the default NaN.
#[cfg(target_arch = "aarch64")]
const MODES: [u32; 6] = [0, 1 << 24 | 1 << 19, 1 << 22, 2 << 22, 3 << 22, 1 << 25];

fn set_mode(mode: u32) {
    // SAFETY: this is what a C library in the user's process may do at any time.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &mode);
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) u64::from(mode));
    }
}

fn mode() -> u32 {
    let mut mode = 0u64;
    // SAFETY: the instruction only stores the register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) mode);
    }
    // On x86-64 the lowest bits record past exceptions.
    mode as u32 & !0x3f
}

/// Random finite values, of which every other is subnormal or nearly so. A real number has `width` bytes.
fn values<T: Pod>(seed: usize, len: usize, width: usize) -> Vec<T> {
    let (mut random, mut values) = (fastrand::Rng::with_seed(seed as u64), vec![T::zeroed(); len]);
    for (index, real) in bytemuck::cast_slice_mut(&mut values).chunks_mut(width).enumerate() {
        random.fill(real);
        real[width - 1] &= if index % 2 == 0 { 0x80 } else { 0xbf };
        real[width - 2] &= if index % 2 == 0 && width == 8 { 0x0f } else { 0xff };
    }
    values
}

/// Each call's name, and the bytes of its result.
type Results = Vec<(String, Vec<u8>)>;

fn reduce_every_way<T: Element + Pod + Send>(
    world: &Communicator,
    ops: &[Op],
    width: usize,
    results: &mut Results,
) -> Result<()> {
    for (&op, len) in ops.iter().flat_map(|op| [(op, 3), (op, 5000)]) {
        let input = values::<T>(world.rank(), len, width);
        let mut record = |call: &str, reduce: &dyn Fn(&mut Vec<T>) -> Result<()>| {
            let mut data = input.clone();
            reduce(&mut data)?;
            let name = format!("{call} of {len} x {}, {op}", std::any::type_name::<T>());
            results.push((name, bytemuck::cast_slice(&data).to_vec()));
            Result::<()>::Ok(())
        };
        record("all_reduce", &|data| world.all_reduce(data, op))?;
        record("ascending", &|data| world.with_order(Order::Ascending).all_reduce(data, op))?;
        record("nonblocking", &|data| {
            world.nonblocking().all_reduce(data.clone(), op).wait().map(|sum| *data = sum)
        })?;
        record("shards", &|data| {
            let mut reducer = world.shard_reducer(Shards::new(7)?, op);
            reducer.shards().try_for_each(|shard| reducer.add(&values(shard, len, width)))?;
            reducer.all_reduce(data)
        })?;
        if op != Op::Mean {
            record("scan", &|data| world.scan(data, op))?;
            record("reduce_local", &|data| world.reduce_local(&values(99, len, width), data, op))?;
        }
    }
    Ok(())
}

fn reduce_everything(world: &Communicator) -> Result<Results> {
    let (ops, mut results) = ([Op::Sum, Op::Mean, Op::Product, Op::Min, Op::Max], Vec::new());

    // The caller sleeps, so that the background thread does this one.
    let subnormals = vec![f32::from_bits(1); 100_000];
    let request = world.nonblocking().all_reduce(subnormals, |left: f32, right: f32| left + right);
    std::thread::sleep(Duration::from_millis(50));
    assert!(request.wait()?.iter().all(|sum| sum.to_bits() == world.size() as u32));
    let mut sum = [f32::from_bits(1)];
    world.all_reduce(&mut sum, Op::Sum)?;
    assert_eq!(sum[0].to_bits(), world.size() as u32);
    let mut greatest = [Located::new(f32::from_bits(world.rank() as u32 + 1), world.rank())];
    world.all_reduce(&mut greatest, Op::Max)?;
    assert_eq!(greatest[0].index(), world.size() - 1);
    let mut sums = values::<f64>(world.rank(), 100, 8);
    world.all_reduce(&mut sums, |left: f64, right: f64| left + right)?;
    results.push(("a user's operator".to_owned(), bytemuck::cast_slice(&sums).to_vec()));

    reduce_every_way::<f16>(world, &ops, 2, &mut results)?;
    reduce_every_way::<bf16>(world, &ops, 2, &mut results)?;
    reduce_every_way::<f32>(world, &ops, 4, &mut results)?;
    reduce_every_way::<f64>(world, &ops, 8, &mut results)?;
    reduce_every_way::<Complex<f32>>(world, &ops[..3], 4, &mut results)?;
    Ok(results)
}

/// Each rank goes through all the modes, one step behind the next rank.
pub fn same_bits(_: &[String]) -> Outcome {
    // Any thread that the library starts would inherit this one.
    set_mode(MODES[1]);
    let world = crate::world::join()?;
    world.nonblocking().recv_vec::<u8>(world.rank(), 0).cancel()?;
    assert_eq!(mode(), MODES[1]);
    set_mode(MODES[0]);
    let expected = reduce_everything(&world)?;
    for &own in MODES.iter().cycle().skip(world.rank()).take(MODES.len()) {
        set_mode(own);
        let (results, kept) = (reduce_everything(&world), mode());
        set_mode(MODES[0]);
        assert_eq!(kept, own);
        for ((name, bits), (_, expected)) in results?.iter().zip(&expected) {
            assert!(bits == expected, "{name} has other bits in mode {own:#x}");
        }
    }
    conclude(&world)
}
