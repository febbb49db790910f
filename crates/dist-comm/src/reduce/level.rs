//! The instruction sets that kernels are compiled for, and the choice among them.
//!
//! A *level* is one instruction set. It compiles the loops of `pass` with its target features, and
//! supplies the `f16` conversions, for which the compiler would not find the vector instructions.

use std::sync::OnceLock;

use dist_rdzv::guest::get_or_race;
use half::f16;

use super::pass::Pass;
use super::table::{self, Table};
use super::{Dtype, Op};

/// The vector instructions that reductions use on this machine: `avx512`,
/// `avx2`, `neon` or `portable`. The choice never changes a result.
#[doc(hidden)]
pub fn vector_level() -> &'static str {
    Supported::best().name
}

/// A level that this processor can run.
#[derive(Clone, Copy)]
pub(super) struct Supported {
    pub(super) name: &'static str,
    pub(super) table: fn(Dtype, Op) -> Option<&'static Table>,
}

impl Supported {
    #[inline]
    pub(super) fn best() -> &'static Supported {
        static BEST: OnceLock<Supported> = OnceLock::new();
        get_or_race(&BEST, || Supported::all()[0])
    }

    /// The levels that this processor supports, best first. The portable one is always there.
    pub(super) fn all() -> Vec<Supported> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq");
            // To the compiler, `avx512f` implies AVX2, F16C and FMA.
            if avx2 && avx512 && has!("avx512vl") && has!("fma") {
                levels.push(Self { name: "avx512", table: table::find::<x86::Avx512> });
            }
            if avx2 {
                levels.push(Self { name: "avx2", table: table::find::<x86::Avx2> });
            }
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        levels.push(Self { name: "neon", table: table::find::<arm::Neon> });
        levels.extend([Self { name: "portable", table: table::find::<Portable> }]);
        levels
    }
}

/// An instruction set. A value of the type proves that the processor has it.
pub(super) trait Level: Copy + 'static {
    /// Runs the pass `P`, compiled for this level.
    ///
    /// # Safety
    /// The processor has this level, and the arguments are as [`Pass::run`] asks.
    unsafe fn run<P: Pass>(
        inputs: *const *const u8,
        output: *mut u8,
        copy: *mut u8,
        bytes: usize,
        scale: f64,
    );

    fn widen_f16<const N: usize>(self, lanes: [u16; N]) -> [f32; N];

    /// Rounds to nearest, ties to even.
    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N];
}

/// Defines a level from its features and its conversions of `$width` lanes.
macro_rules! level {
    (
        $name:ident, $(features: $features:literal,)? width: $width:literal,
        widen: |$lanes:ident| $widen:expr,
        narrow: |$values:ident| $narrow:expr $(,)?
    ) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl Level for $name {
            $(#[target_feature(enable = $features)])?
            unsafe fn run<P: Pass>(
                inputs: *const *const u8,
                output: *mut u8,
                copy: *mut u8,
                bytes: usize,
                scale: f64,
            ) {
                // SAFETY: the caller's promise is the one that `Pass::run` asks for.
                unsafe { P::run($name(()), inputs, output, copy, bytes, scale) }
            }

            #[inline(always)]
            fn widen_f16<const N: usize>(self, lanes: [u16; N]) -> [f32; N] {
                by_vectors!(lanes, $width, |$lanes| $widen)
            }

            #[inline(always)]
            fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N] {
                by_vectors!(values, $width, |$values| $narrow)
            }
        }
    };
}

/// Converts `N` lanes, `$width` at a time; a short last vector is padded.
macro_rules! by_vectors {
    ($input:ident, $width:literal, |$vector:ident| $convert:expr) => {{
        let mut output = [Default::default(); N];
        for index in 0..N.div_ceil($width) {
            let start = index * $width;
            let len = (N - start).min($width);
            let mut $vector = [Default::default(); $width];
            $vector[..len].copy_from_slice(&$input[start..start + len]);
            let converted: [_; $width] = $convert;
            output[start..start + len].copy_from_slice(&converted[..len]);
        }
        output
    }};
}

level! {
    Portable, width: 1,
    widen: |lanes| [f16::from_bits(lanes[0]).to_f32_const()],
    narrow: |values| [f16::from_f32_const(values[0]).to_bits()],
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Level, Pass};

    level! {
        Avx2, features: "avx2,f16c", width: 8,
        // SAFETY: `self` proves F16C; a vector and its array are the same plain bits.
        widen: |lanes| unsafe {
            transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(lanes)))
        },
        // SAFETY: as above.
        narrow: |values| unsafe {
            let values = transmute::<[f32; 8], __m256>(values);
            transmute::<__m128i, [u16; 8]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values))
        },
    }

    level! {
        Avx512, features: "avx512f,avx512bw,avx512dq,avx512vl", width: 16,
        // SAFETY: `self` proves AVX-512F; a vector and its array are the same plain bits.
        widen: |lanes| unsafe {
            transmute::<__m512, [f32; 16]>(_mm512_cvtph_ps(transmute::<[u16; 16], __m256i>(lanes)))
        },
        // SAFETY: as above.
        narrow: |values| unsafe {
            let values = transmute::<[f32; 16], __m512>(values);
            transmute::<__m256i, [u16; 16]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values))
        },
    }
}

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod arm {
    use std::arch::aarch64::*;
    use std::mem::transmute;

    use super::{Level, Pass};

    level! {
        Neon, width: 4,
        // SAFETY: the target has NEON; a vector and its array are the same plain bits.
        widen: |lanes| unsafe {
            let lanes = transmute::<[u16; 4], float16x4_t>(lanes);
            transmute::<float32x4_t, [f32; 4]>(vcvt_f32_f16(lanes))
        },
        // SAFETY: as above.
        narrow: |values| unsafe {
            let values = transmute::<[f32; 4], float32x4_t>(values);
            transmute::<float16x4_t, [u16; 4]>(vcvt_f16_f32(values))
        },
    }
}
