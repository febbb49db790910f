//! Compares the kernels, at every level that this machine supports, with a scalar reduction that
//! shares no code with them.

use std::ptr;

use half::{bf16, f16};
use num_complex::Complex;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::level::Supported;
use super::{Dtype, Element, Kernel, Op, Operand, Target, vector_level};

/// One element, in the type that it is combined in.
#[derive(Debug, Clone, Copy)]
enum Value {
    Int(i128),
    Bool(bool),
    Single(f32),
    Double(f64),
    Complex32(Complex<f32>),
    Complex64(Complex<f64>),
}

fn decode(dtype: Dtype, bytes: &[u8]) -> Value {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        Dtype::U8 => Value::Int(read::<u8>(bytes).into()),
        Dtype::I8 => Value::Int(read::<i8>(bytes).into()),
        Dtype::U16 => Value::Int(read::<u16>(bytes).into()),
        Dtype::I16 => Value::Int(read::<i16>(bytes).into()),
        Dtype::U32 => Value::Int(read::<u32>(bytes).into()),
        Dtype::I32 => Value::Int(read::<i32>(bytes).into()),
        Dtype::U64 => Value::Int(read::<u64>(bytes).into()),
        Dtype::I64 => Value::Int(read::<i64>(bytes).into()),
        Dtype::F16 => Value::Single(read::<f16>(bytes).to_f32()),
        Dtype::Bf16 => Value::Single(read::<bf16>(bytes).to_f32()),
        Dtype::F32 => Value::Single(read(bytes)),
        Dtype::F64 => Value::Double(read(bytes)),
        Dtype::Bool => Value::Bool(bytes[0] != 0),
        Dtype::ComplexF32 => Value::Complex32(read(bytes)),
        Dtype::ComplexF64 => Value::Complex64(read(bytes)),
    }
}

/// Appends `value` as a `dtype`, with all NaNs alike.
fn encode(dtype: Dtype, value: Value, out: &mut Vec<u8>) {
    let single = |x: f32| if x.is_nan() { f32::NAN } else { x };
    let double = |x: f64| if x.is_nan() { f64::NAN } else { x };
    match (value, dtype.size()) {
        (Value::Int(x), 1) => out.push(x as u8),
        (Value::Int(x), 2) => out.extend((x as u16).to_ne_bytes()),
        (Value::Int(x), 4) => out.extend((x as u32).to_ne_bytes()),
        (Value::Int(x), _) => out.extend((x as u64).to_ne_bytes()),
        (Value::Bool(x), _) => out.push(x.into()),
        (Value::Single(x), _) => match dtype {
            Dtype::F16 => out.extend(f16::from_f32(single(x)).to_ne_bytes()),
            Dtype::Bf16 => out.extend(bf16::from_f32(single(x)).to_ne_bytes()),
            _ => out.extend(single(x).to_ne_bytes()),
        },
        (Value::Double(x), _) => out.extend(double(x).to_ne_bytes()),
        (Value::Complex32(x), _) => out.extend(bytemuck::bytes_of(&[x.re, x.im].map(single))),
        (Value::Complex64(x), _) => out.extend(bytemuck::bytes_of(&[x.re, x.im].map(double))),
    }
}

fn combine(op: Op, left: Value, right: Value) -> Value {
    macro_rules! float {
        ($a:ident, $b:ident) => {
            match op {
                Op::Min | Op::Max if $a.is_nan() || $b.is_nan() => $a + $b,
                Op::Min => std::cmp::min_by($a, $b, |a, b| a.total_cmp(b)),
                Op::Max => std::cmp::max_by($a, $b, |a, b| a.total_cmp(b)),
                _ => arithmetic!($a, $b),
            }
        };
    }
    macro_rules! arithmetic {
        ($a:ident, $b:ident) => {
            if op == Op::Product { $a * $b } else { $a + $b }
        };
    }
    match (left, right) {
        (Value::Int(a), Value::Int(b)) => Value::Int(match op {
            Op::Sum | Op::Mean => a + b,
            Op::Product => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
        }),
        (Value::Bool(a), Value::Bool(b)) => Value::Bool(match op {
            Op::Product | Op::Min | Op::BitAnd => a && b,
            Op::BitXor => a != b,
            _ => a || b,
        }),
        (Value::Single(a), Value::Single(b)) => Value::Single(float!(a, b)),
        (Value::Double(a), Value::Double(b)) => Value::Double(float!(a, b)),
        (Value::Complex32(a), Value::Complex32(b)) => Value::Complex32(arithmetic!(a, b)),
        (Value::Complex64(a), Value::Complex64(b)) => Value::Complex64(arithmetic!(a, b)),
        _ => unreachable!("operands of one type"),
    }
}

/// Combine neighbours, carry an odd last one, and repeat.
fn tree(op: Op, mut values: Vec<Value>) -> Value {
    while values.len() > 1 {
        let pair = |pair: &[Value]| pair.get(1).map_or(pair[0], |&b| combine(op, pair[0], b));
        values = values.chunks(2).map(pair).collect();
    }
    values[0]
}

fn mean(sum: Value, ranks: usize) -> Value {
    match sum {
        Value::Single(x) => Value::Single(x * (1.0 / ranks as f32)),
        Value::Double(x) => Value::Double(x * (1.0 / ranks as f64)),
        Value::Complex32(x) => Value::Complex32(x * (1.0 / ranks as f32)),
        Value::Complex64(x) => Value::Complex64(x * (1.0 / ranks as f64)),
        _ => unreachable!("only floats have a mean"),
    }
}

fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64)
}

fn is_complex(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::ComplexF32 | Dtype::ComplexF64)
}

fn is_defined(dtype: Dtype, op: Op) -> bool {
    match op {
        Op::Sum | Op::Product => true,
        Op::Min | Op::Max => !is_complex(dtype),
        Op::Mean => is_float(dtype) || is_complex(dtype),
        Op::BitAnd | Op::BitOr | Op::BitXor => !is_float(dtype) && !is_complex(dtype),
    }
}

fn pairs() -> impl Iterator<Item = (Dtype, Op)> {
    Dtype::ALL.into_iter().flat_map(|dtype| Op::ALL.map(|op| (dtype, op)))
}

fn partial_type(dtype: Dtype, op: Op) -> Dtype {
    let widens = matches!(dtype, Dtype::F16 | Dtype::Bf16) && !matches!(op, Op::Min | Op::Max);
    if widens { Dtype::F32 } else { dtype }
}

/// A xorshift generator: proptest's own is too slow for arrays in a debug build.
struct Rng(u64);

impl Rng {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.next() >> 20) as usize % bound
    }

    /// Appends a random element. Most are near 1, so that their sums and products round but stay
    /// finite. About one in `rarity` is a special value or arbitrary bits.
    fn element(&mut self, dtype: Dtype, rarity: usize, out: &mut Vec<u8>) {
        const SPECIAL: [f64; 12] = {
            let (inf, nan) = (f64::INFINITY, f64::NAN);
            [0.0, -0.0, 0.0, -0.0, inf, -inf, nan, 65504.0, 3.38e38, 6e-8, -1e-40, 5e-324]
        };
        let odd = self.below(rarity) == 0;
        if is_complex(dtype) {
            let part = if dtype == Dtype::ComplexF32 { Dtype::F32 } else { Dtype::F64 };
            self.element(part, rarity, out);
            self.element(part, rarity, out);
        } else if dtype == Dtype::Bool {
            let usual = out.len() / dtype.size() % 2 == 1;
            out.push(if usual != odd { 1 << self.below(8) } else { 0 });
        } else if !is_float(dtype) {
            // Odd factors keep a long product from becoming zero.
            let edge = [0, -1, i128::from(i64::MIN) >> (64 - 8 * dtype.size())][self.below(3)];
            encode(dtype, Value::Int(if odd { edge } else { i128::from(self.next() | 1) }), out);
        } else if odd && self.below(2) == 0 {
            out.extend(&self.next().to_ne_bytes()[..dtype.size()]);
        } else {
            let usual = (self.next() as f64 / u64::MAX as f64 + 0.5) * [1.0, -1.0][self.below(2)];
            let x = if odd { SPECIAL[self.below(SPECIAL.len())] } else { usual };
            let value = if dtype.size() == 8 { Value::Double(x) } else { Value::Single(x as f32) };
            encode(dtype, value, out);
        }
    }
}

/// An array at an arbitrary alignment, between guard bytes.
#[derive(Clone, PartialEq)]
struct Array {
    memory: Vec<u8>,
    start: usize,
}

impl Array {
    const GUARD: usize = 64;

    fn new(bytes: &[u8], misalignment: usize) -> Array {
        let start = Self::GUARD + misalignment;
        Array { memory: [&vec![0xa5; start], bytes, &[0xa5; Self::GUARD]].concat(), start }
    }

    fn bytes(&self) -> &[u8] {
        &self.memory[self.start..self.memory.len() - Self::GUARD]
    }

    fn ptr(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }
}

/// Reduces one random layout of arrays at every level, and checks every byte in and around them.
fn check(dtype: Dtype, op: Op, count: usize, operands: usize, seed: u64) {
    let mut rng = Rng(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
    let type_of = |partial| if partial { partial_type(dtype, op) } else { dtype };
    let ranks = operands + rng.below(3);
    let partials_in_four = [0, 0, 1, 2, 4][rng.below(5)];
    let partial: Vec<bool> = (0..operands).map(|_| rng.below(4) < partials_in_four).collect();
    let to_partial = rng.below(3) == 0;
    let result_type = type_of(to_partial);

    let mut arrays = Vec::new();
    for &partial in &partial {
        let mut bytes = Vec::new();
        (0..count).for_each(|_| rng.element(type_of(partial), operands + 1, &mut bytes));
        arrays.push(Array::new(&bytes, rng.below(16)));
    }
    let mut expected = Vec::new();
    for i in 0..count {
        let column = arrays.iter().zip(&partial).map(|(array, &partial)| {
            let dtype = type_of(partial);
            decode(dtype, &array.bytes()[i * dtype.size()..][..dtype.size()])
        });
        let reduced = tree(op, column.collect());
        let is_mean = op == Op::Mean && !to_partial;
        encode(result_type, if is_mean { mean(reduced, ranks) } else { reduced }, &mut expected);
    }

    // Each destination is an operand of its width, or an array of its own.
    let mut destination = |rng: &mut Rng| {
        let index = rng.below(2 * operands);
        if partial.get(index).is_some_and(|&partial| type_of(partial) == result_type) {
            return index;
        }
        arrays.push(Array::new(&vec![0x5a; expected.len()], rng.below(16)));
        arrays.len() - 1
    };
    let target = destination(&mut rng);
    let copy = (rng.below(2) == 0).then(|| destination(&mut rng));

    for level in Supported::all() {
        let case = format!("{} {dtype} {op}, {operands} x {count}, seed {seed}", level.name);
        let kernel = Kernel::at_level(&level, dtype, op, ranks).unwrap();
        let mut after = arrays.clone();
        let ptrs: Vec<_> = after.iter_mut().map(Array::ptr).collect();
        let operand = |i: usize| Operand { ptr: ptrs[i], partial: partial[i] };
        let copy_ptr = copy.map_or(ptr::null_mut(), |copy| ptrs[copy]);
        let to = Target { ptr: ptrs[target], copy: copy_ptr, partial: to_partial };
        // SAFETY: every array has `count` elements, and only equal widths alias.
        unsafe { kernel.reduce(count, operands, operand, to) };

        let result = after[target].bytes();
        let size = result_type.size();
        for (i, (got, expected)) in result.chunks(size).zip(expected.chunks(size)).enumerate() {
            let mut got = got.to_vec();
            if is_float(dtype) || is_complex(dtype) {
                let value = decode(result_type, &std::mem::take(&mut got));
                encode(result_type, value, &mut got);
            }
            assert_eq!(got, expected, "{case}: element {i}");
        }
        for (index, (before, after)) in arrays.iter().zip(&after).enumerate() {
            let written = index == target || Some(index) == copy;
            let bytes = if written { result } else { before.bytes() };
            let intact = *after == Array::new(bytes, before.start - Array::GUARD);
            assert!(intact, "{case}: array {index} has the wrong bytes in or around it");
        }
    }
}

/// Reduces raw arrays to a final result.
fn reduce<T: Element>(level: &Supported, op: Op, arrays: &[&[T]]) -> Vec<T> {
    let mut result = arrays[0].to_vec();
    assert!(arrays.iter().all(|array| array.len() == result.len()));
    let kernel = Kernel::at_level(level, T::DTYPE, op, arrays.len()).unwrap();
    let operand = |i: usize| Operand { ptr: arrays[i].as_ptr().cast(), partial: false };
    let target = Target { ptr: result.as_mut_ptr().cast(), copy: ptr::null_mut(), partial: false };
    // SAFETY: all have the same length, and the result is an array of its own.
    unsafe { kernel.reduce(arrays[0].len(), arrays.len(), operand, target) };
    result
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_reduction_matches_the_scalar_tree(
        (dtype, op) in prop::sample::select(
            pairs().filter(|&(dtype, op)| is_defined(dtype, op)).collect::<Vec<_>>()
        ),
        (count, operands) in prop_oneof![
            (0..200usize, 1..=70usize),
            (0..600usize, 1..=9usize),
            (2000..6000usize, 2..=6usize),
        ],
        seed: u64,
    ) {
        check(dtype, op, count, operands, seed);
    }
}

#[test]
fn every_pass_matches_the_scalar_tree() {
    for (dtype, op) in pairs().filter(|&(dtype, op)| is_defined(dtype, op)) {
        // Types that widen have many more passes to reach.
        let layouts = if partial_type(dtype, op) == dtype { 8 } else { 40 };
        for operands in 1..=5 {
            for layout in 0..layouts {
                let count = [1, 2, 67, 131][layout % 4];
                check(dtype, op, count, operands, (operands * 100 + layout) as u64);
            }
        }
    }
}

#[test]
fn deep_trees_cross_tiles() {
    for operands in [7, 8, 15, 16, 17, 31, 63, 64, 70] {
        check(Dtype::Bf16, Op::Mean, 1501, operands, operands as u64);
        check(Dtype::ComplexF64, Op::Product, 401, operands, operands as u64);
    }
}

#[test]
fn every_half_value_is_summed_and_rounded_as_the_half_crate_does() {
    macro_rules! sweep {
        ($half:ty) => {
            let all: Vec<$half> = (0..=u16::MAX).map(<$half>::from_bits).collect();
            // Neighbours make ties; the strides pair far exponents and NaN payloads.
            for (stride, shift) in [(1, 1), (1, 0x8003), (40503, 7)] {
                let other: Vec<_> =
                    (0..all.len()).map(|i| all[(i * stride + shift) % 65536]).collect();
                for level in Supported::all() {
                    let sums = reduce(&level, Op::Sum, &[&all, &other]);
                    for ((a, b), got) in all.iter().zip(&other).zip(sums) {
                        let sum = <$half>::from_f32(a.to_f32() + b.to_f32());
                        let same = got.to_bits() == sum.to_bits() || got.is_nan() && sum.is_nan();
                        assert!(same, "{}: {a} + {b} gave {got}", level.name);
                    }
                }
            }
        };
    }
    sweep!(f16);
    sweep!(bf16);
}

#[test]
fn min_and_max_give_the_same_bits_in_any_order() {
    let nans = [0x7fc0_0001, 0xffc1_0000, 0x7f80_0001].map(f32::from_bits);
    let values = [&nans[..], &[0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY]].concat();
    let column = |period: usize| (0..729).map(|i| values[i / period % 9]).collect::<Vec<_>>();
    let (a, b, c) = (column(1), column(9), column(81));
    for level in Supported::all() {
        for op in [Op::Min, Op::Max] {
            let bits = |arrays: [&[f32]; 3]| -> Vec<u32> {
                reduce(&level, op, &arrays).into_iter().map(f32::to_bits).collect()
            };
            assert_eq!(bits([&a, &b, &c]), bits([&c, &a, &b]), "{} {op}", level.name);
            assert_eq!(bits([&a, &b, &c]), bits([&b, &a, &c]), "{} {op}", level.name);
        }
        assert!(reduce(&level, Op::Min, &[&[0.0f32], &[-0.0]])[0].is_sign_negative());
        assert!(reduce(&level, Op::Max, &[&[-0.0f32], &[0.0]])[0].is_sign_positive());
    }
}

#[test]
fn only_defined_pairs_have_a_kernel() {
    for (dtype, op) in pairs() {
        let kernel = Kernel::new(dtype, op, 2);
        assert_eq!(kernel.is_some(), is_defined(dtype, op), "{dtype} {op}");
        let Some(kernel) = kernel else { continue };
        let rounds = (is_float(dtype) || is_complex(dtype)) && !matches!(op, Op::Min | Op::Max);
        assert_eq!(kernel.order_free(), !rounds, "{dtype} {op}");
        assert_eq!(kernel.raw_size(), dtype.size(), "{dtype} {op}");
        assert_eq!(kernel.partial_size(), partial_type(dtype, op).size(), "{dtype} {op}");
    }
}

#[test]
fn codes_and_type_ids_name_the_right_types() {
    for (dtype, op) in pairs() {
        assert_eq!(Dtype::from_code(dtype as u8), Some(dtype));
        assert_eq!(Op::from_code(op as u8), Some(op));
    }
    assert_eq!([0, 16].map(Dtype::from_code), [None; 2]);
    assert_eq!([0, 9].map(Op::from_code), [None; 2]);
    assert_eq!(Dtype::of::<bf16>(), Some(Dtype::Bf16));
    assert_eq!(Dtype::of::<Complex<f64>>(), Some(Dtype::ComplexF64));
    assert_eq!(Dtype::of::<usize>().map(Dtype::size), Some(size_of::<usize>()));
    assert_eq!(Dtype::of::<[u8; 4]>(), None);
}

#[test]
fn the_best_level_is_chosen_and_the_others_are_named_as_skipped() {
    let levels: Vec<_> = Supported::all().iter().map(|level| level.name).collect();
    let best_first = ["avx512", "avx2", "neon", "portable"];
    assert_eq!(Some(vector_level()), best_first.into_iter().find(|name| levels.contains(name)));
    for name in best_first.iter().filter(|name| !levels.contains(name)) {
        eprintln!("skipped: the {name} kernels, which this processor cannot run");
    }
}
