//! Formats: how elements in memory are loaded as values to combine, and stored back. A *lane* is
//! one stored element of a vector.
//!
//! Each conversion works on a whole block of lanes, with plain loops and no closures. It gets a
//! [`Level`]'s target features only if it is inlined into that level's function, and a closure
//! might not be.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use super::combine::Scale;
use super::level::Level;

/// A way to keep values in memory. Every bit pattern is a valid `Stored`.
pub(super) trait Format {
    type Stored: Copy;
    type Value: Copy;

    fn load<L: Level, const N: usize>(level: L, lanes: [Self::Stored; N]) -> [Self::Value; N];

    /// Only [`Scaled`] uses `scale`.
    fn store<L: Level, const N: usize>(
        level: L,
        values: [Self::Value; N],
        scale: f64,
    ) -> [Self::Stored; N];
}

/// `array::map` without the closure.
macro_rules! map {
    ($input:ident, $zero:expr, |$x:ident| $body:expr) => {{
        let mut output = [$zero; N];
        for i in 0..N {
            let $x = $input[i];
            output[i] = $body;
        }
        output
    }};
}

/// Values that are combined in the type that they are stored in.
pub(super) struct Unwidened<T>(PhantomData<T>);

impl<T: bytemuck::Pod> Format for Unwidened<T> {
    type Stored = T;
    type Value = T;

    #[inline(always)]
    fn load<L: Level, const N: usize>(_: L, lanes: [T; N]) -> [T; N] {
        lanes
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(_: L, values: [T; N], _: f64) -> [T; N] {
        values
    }
}

/// The format `F`, with each value multiplied by a mean's factor before it is stored.
pub(super) struct Scaled<F>(PhantomData<F>);

impl<F: Format<Value: Scale>> Format for Scaled<F> {
    type Stored = F::Stored;
    type Value = F::Value;

    #[inline(always)]
    fn load<L: Level, const N: usize>(level: L, lanes: [F::Stored; N]) -> [F::Value; N] {
        F::load(level, lanes)
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(level: L, sums: [F::Value; N], by: f64) -> [F::Stored; N] {
        F::store(level, map!(sums, sums[0], |sum| sum.scale(by)), by)
    }
}

/// Bytes as booleans: any nonzero byte loads as 1.
pub(super) struct Bool;

impl Format for Bool {
    type Stored = u8;
    type Value = u8;

    #[inline(always)]
    fn load<L: Level, const N: usize>(_: L, lanes: [u8; N]) -> [u8; N] {
        map!(lanes, 0, |lane| lane.min(1))
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(_: L, values: [u8; N], _: f64) -> [u8; N] {
        values
    }
}

/// IEEE halves, combined as `f32`.
pub(super) struct F16;

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load<L: Level, const N: usize>(level: L, lanes: [u16; N]) -> [f32; N] {
        level.widen_f16(lanes)
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(level: L, values: [f32; N], _: f64) -> [u16; N] {
        level.narrow_f16(values)
    }
}

/// `bf16`, combined as `f32`.
pub(super) struct Bf16;

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn load<L: Level, const N: usize>(_: L, lanes: [u16; N]) -> [f32; N] {
        map!(lanes, 0.0, |lane| f32::from_bits(u32::from(lane) << 16))
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(_: L, values: [f32; N], _: f64) -> [u16; N] {
        map!(values, 0, |value| (round_any(value) >> 16) as u16)
    }
}

/// Two neighbouring `bf16` in one 32-bit lane, which can be widened and narrowed with no shuffle.
/// `store` is correct only for values computed from what `load` gave.
pub(super) struct Bf16Pair;

impl Format for Bf16Pair {
    type Stored = u32;
    type Value = [f32; 2];

    #[inline(always)]
    fn load<L: Level, const N: usize>(_: L, lanes: [u32; N]) -> [[f32; 2]; N] {
        map!(lanes, [0.0; 2], |lane| [f32::from_bits(lane << 16), f32::from_bits(lane & UPPER)])
    }

    #[inline(always)]
    fn store<L: Level, const N: usize>(_: L, values: [[f32; 2]; N], _: f64) -> [u32; N] {
        // On these targets, arithmetic gives a NaN either an empty payload or an operand's. The
        // operands came from `bf16`, so the NaN's lower half is zero, and rounding cannot carry out
        // of it and turn it into another value.
        if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            map!(values, 0, |pair| round(pair[0]) >> 16 | round(pair[1]) & UPPER)
        } else {
            map!(values, 0, |pair| round_any(pair[0]) >> 16 | round_any(pair[1]) & UPPER)
        }
    }
}

const UPPER: u32 = 0xffff_0000;

/// Rounds into the upper 16 bits, ties to even.
#[inline(always)]
fn round(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

/// Like [`round`], but keeps every NaN a NaN. An `if` here would keep the loop from being
/// vectorised.
#[inline(always)]
fn round_any(value: f32) -> u32 {
    select_unpredictable(value.is_nan(), value.to_bits() | 0x0040_0000, round(value))
}
