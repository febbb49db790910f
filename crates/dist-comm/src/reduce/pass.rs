//! A *pass* is the loop behind every kernel: it reads one to four arrays, combines them, and writes
//! the result.
//!
//! A block of every input is loaded before any of the output is stored. So the
//! output may be an input, and the compiler needs no alias check to use vectors.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use super::combine::Combine;
use super::format::Format;
use super::level::Level;

/// One loop over a fixed number of input arrays.
pub(super) trait Pass {
    /// # Safety
    /// `inputs` points at as many pointers as the pass has inputs, each readable
    /// for `bytes`. `output`, and `copy` unless it is null, are writable for as many
    /// lanes. Each is an input of the same lane width, or overlaps no input.
    unsafe fn run<L: Level>(
        level: L,
        inputs: *const *const u8,
        output: *mut u8,
        copy: *mut u8,
        bytes: usize,
        scale: f64,
    );
}

/// The pairwise tree over `K` inputs (1 to 4), in blocks of `N` lanes.
pub(super) struct Tree<In, C, Out, const K: usize, const N: usize>(PhantomData<(In, C, Out)>);

impl<In, C, Out, const K: usize, const N: usize> Pass for Tree<In, C, Out, K, N>
where
    In: Format,
    C: Combine<In::Value>,
    Out: Format<Value = In::Value>,
{
    #[inline(always)]
    unsafe fn run<L: Level>(
        level: L,
        inputs: *const *const u8,
        output: *mut u8,
        copy: *mut u8,
        bytes: usize,
        scale: f64,
    ) {
        // SAFETY: this pass has `K` inputs.
        let inputs = unsafe { inputs.cast::<[*const In::Stored; K]>().read() };
        let lanes = bytes / size_of::<In::Stored>();
        let mut at = 0;
        while lanes - at >= N {
            // SAFETY: lanes `at..at + N` lie within the `bytes` that the caller guarantees.
            unsafe { Self::block::<L, N>(level, inputs, output.cast(), copy.cast(), at, scale) };
            at += N;
        }
        while at < lanes {
            // SAFETY: lane `at` lies within the `bytes` that the caller guarantees.
            unsafe { Self::block::<L, 1>(level, inputs, output.cast(), copy.cast(), at, scale) };
            at += 1;
        }
    }
}

impl<In, C, Out, const K: usize, const N: usize> Tree<In, C, Out, K, N>
where
    In: Format,
    C: Combine<In::Value>,
    Out: Format<Value = In::Value>,
{
    /// # Safety
    /// Every pointer but a null `copy` is valid for lanes `at..at + M`.
    #[inline(always)]
    unsafe fn block<L: Level, const M: usize>(
        level: L,
        inputs: [*const In::Stored; K],
        output: *mut Out::Stored,
        copy: *mut Out::Stored,
        at: usize,
        scale: f64,
    ) {
        macro_rules! input {
            ($index:literal) => {{
                let lanes = inputs[$index % K].wrapping_add(at).cast::<[In::Stored; M]>();
                // SAFETY: in bounds by the caller's promise, and any bits are a valid lane.
                In::load(level, unsafe { lanes.read_unaligned() })
            }};
        }
        let mut values = input!(0);
        if const { K >= 2 } {
            values = Self::combine(values, input!(1));
        }
        if const { K == 3 } {
            values = Self::combine(values, input!(2));
        }
        if const { K == 4 } {
            values = Self::combine(values, Self::combine(input!(2), input!(3)));
        }
        let lanes = Out::store(level, values, scale);
        // SAFETY: in bounds by the caller's promise.
        unsafe {
            output.add(at).cast::<[Out::Stored; M]>().write_unaligned(lanes);
            if !copy.is_null() {
                copy.add(at).cast::<[Out::Stored; M]>().write_unaligned(lanes);
            }
        }
        // The fence emits no instruction. This block is vector code already, and the fence keeps
        // the compiler from vectorising the loop around it again, which would add alias checks.
        compiler_fence(Ordering::Release);
    }

    #[inline(always)]
    fn combine<const M: usize>(mut left: [In::Value; M], right: [In::Value; M]) -> [In::Value; M] {
        for i in 0..M {
            left[i] = C::combine(left[i], right[i]);
        }
        left
    }
}

/// A pass over `K` inputs and an output of 16-bit elements. `Pairs` handles the elements two at a
/// time, and `Last` handles the last one if their number is odd.
pub(super) struct Paired<Pairs, Last, const K: usize>(PhantomData<(Pairs, Last)>);

impl<Pairs: Pass, Last: Pass, const K: usize> Pass for Paired<Pairs, Last, K> {
    #[inline(always)]
    unsafe fn run<L: Level>(
        level: L,
        inputs: *const *const u8,
        output: *mut u8,
        copy: *mut u8,
        bytes: usize,
        scale: f64,
    ) {
        let paired = bytes & !3;
        // SAFETY: the two passes split the caller's range at `paired`.
        unsafe {
            Pairs::run(level, inputs, output, copy, paired, scale);
            if paired < bytes {
                let mut last = inputs.cast::<[*const u8; K]>().read();
                for input in &mut last {
                    *input = input.add(paired);
                }
                let copy = if copy.is_null() { copy } else { copy.add(paired) };
                Last::run(level, last.as_ptr(), output.add(paired), copy, 2, scale);
            }
        }
    }
}
