//! Awkward values of every element type, and device buffers that show a stray write.

use std::sync::Arc;

use distworld::device::RawSlice;
use distworld::device::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use distworld::{Dtype, Element, Op};

use super::Result;

pub const OPS: [Op; 8] =
    [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Mean, Op::BitAnd, Op::BitOr, Op::BitXor];

/// Calls a generic function for every element type.
macro_rules! for_every_type {
    ($function:ident $arguments:tt) => {
        for_every_type!($function $arguments: u8, i8, u16, i16, u32, i32, u64, i64, distworld::f16,
            distworld::bf16, f32, f64, bool, distworld::Complex<f32>, distworld::Complex<f64>)
    };
    ($function:ident $arguments:tt: $($type:ty),*) => {{ $($function::<$type> $arguments?;)* }};
}
pub(super) use for_every_type;

/// The bytes of a float, and the bits of its fraction.
fn float_format(dtype: Dtype) -> Option<(usize, u32)> {
    match dtype {
        Dtype::F16 => Some((2, 10)),
        Dtype::Bf16 => Some((2, 7)),
        Dtype::F32 | Dtype::ComplexF32 => Some((4, 23)),
        Dtype::F64 | Dtype::ComplexF64 => Some((8, 52)),
        _ => None,
    }
}

fn infinity(size: usize, fraction: u32) -> u64 {
    (u64::MAX >> (65 - 8 * size)) >> fraction << fraction
}

/// One rank's elements. All ranks have values of one kind at an index, so that subnormals meet
/// subnormals, and infinities their opposites.
pub fn values(dtype: Dtype, count: usize, rank: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed((rank as u64) << 32 | count as u64);
    let Some((size, fraction)) = float_format(dtype) else {
        let byte = |index: usize| match (index / dtype.size() % 4, random.u8(..)) {
            (0, byte) => [0, 0x7f, 0x80, 0xff][usize::from(byte % 4)],
            (1, byte) => byte | 1,
            (2, byte) if dtype == Dtype::Bool => u8::from(byte < 32) << (byte % 8),
            (_, byte) => byte,
        };
        return (0..count * dtype.size()).map(byte).collect();
    };
    let (infinity, unit) = (infinity(size, fraction), 1 << fraction);
    let one = infinity >> (fraction + 1) << fraction;
    let float = |index: usize| {
        let magnitude = match index / (dtype.size() / size) % 8 {
            0..=2 => random.u64(one - 4 * unit..one + 4 * unit),
            3 => random.u64(one - unit / 8..one + unit / 8),
            4 => random.u64(..2 * unit),
            5 => random.u64(..2),
            6 => [0, one, infinity - 1, infinity, infinity + 1, infinity + unit - 1]
                [random.usize(..6)],
            _ => random.u64(..infinity + unit),
        };
        (u64::from(random.bool()) << (8 * size - 1) | magnitude)
            .to_le_bytes()
            .into_iter()
            .take(size)
    };
    (0..count * dtype.size() / size).flat_map(float).collect()
}

/// Panics unless the bits are the same. A NaN may have any payload, unless `is_nan_exact`.
#[track_caller]
pub fn assert_bits(dtype: Dtype, is_nan_exact: bool, gpu: &[u8], cpu: &[u8], case: &str) {
    assert_eq!(gpu.len(), cpu.len(), "{case}");
    let (size, fraction) = float_format(dtype).filter(|_| !is_nan_exact).unwrap_or((1, 0));
    let is_nan = |bytes: &[u8]| {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        fraction > 0 && bits & !(1 << (8 * size - 1)) > infinity(size, fraction)
    };
    let mut pairs = gpu.chunks(size).zip(cpu.chunks(size)).enumerate();
    if let Some((index, (gpu, cpu))) = pairs.find(|(_, (a, b))| a != b && !(is_nan(a) && is_nan(b)))
    {
        panic!("{case}: at byte {} the GPU has {gpu:02x?}, and the CPU {cpu:02x?}", index * size);
    }
}

/// Elements on the GPU, between margins that nothing may write.
pub struct Fenced<T> {
    pub slice: RawSlice<T>,
    whole: CudaSlice<u8>,
    margin: usize,
}

impl<T: Element> Fenced<T> {
    const FENCE: u8 = 0x5c;

    /// Unless `is_aligned`, they are aligned only as far as `T` must be.
    pub fn new(stream: &Arc<CudaStream>, bytes: &[u8], is_aligned: bool) -> Result<Self> {
        let margin = if is_aligned { 128 } else { 128 + align_of::<T>() };
        let fence = vec![Self::FENCE; margin];
        let whole = stream.clone_htod(&[&fence, bytes, &fence].concat())?;
        let address = whole.device_ptr(stream).0 + margin as u64;
        // SAFETY: the elements are inside `whole`, which only this stream uses and frees.
        let slice = unsafe { RawSlice::new(address, bytes.len() / size_of::<T>(), stream) };
        Ok(Self { slice, whole, margin })
    }

    #[track_caller]
    pub fn read(&self) -> Result<Vec<u8>> {
        let whole = self.whole.stream().clone_dtoh(&self.whole)?;
        let (before, rest) = whole.split_at(self.margin);
        let (inside, after) = rest.split_at(rest.len() - self.margin);
        assert!(before.iter().chain(after).all(|&byte| byte == Self::FENCE), "a stray write");
        Ok(inside.to_vec())
    }
}
