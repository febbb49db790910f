//! Which kernel of `fold.cu` serves each pair of element type and operator, and with what constants.

use dist_rdzv::guest::in_default_float_mode;
use half::{bf16, f16};

use crate::reduce::{Dtype, Op};

macro_rules! entries {
    ($($name:ident)*) => {
        /// A kernel's entry point, by its name in `fold.cu`. Those named `extreme` serve min and
        /// max.
        #[derive(Clone, Copy, Debug)]
        #[allow(non_camel_case_types)]
        pub(super) enum Entry { $($name,)* }
        pub(super) const ENTRY_NAMES: &[&str] = &[$(stringify!($name),)*];
    };
}

entries! {
    sum_u8 sum_u16 sum_u32 sum_u64 sum_f16 sum_bf16 sum_f32 sum_f64
    product_u8 product_u16 product_u32 product_u64 product_f16 product_bf16 product_f32 product_f64
    product_complex_f32 product_complex_f64
    sum_pair_f16 sum_pair_bf16 product_pair_f16 product_pair_bf16
    extreme_u8 extreme_u16 extreme_u32 extreme_u64 extreme_half extreme_f32 extreme_f64
    bit_and bit_or bit_xor
}

/// What a fold reads and writes: the ranks' elements, or partial results of the tree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operands {
    /// For each of two rows. If either is true, or `is_last` is false, there are no more rows.
    pub are_partial: [bool; 2],
    /// Whether it writes the result, and not a partial one.
    pub is_last: bool,
}

impl Operands {
    /// Of a fold that makes the whole tree.
    pub(crate) const WHOLE: Self = Self { are_partial: [false; 2], is_last: true };
}

/// The kernel and the constant arguments for one element type and operator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Variant {
    pub(super) entry: Entry,
    /// They tell apart the reductions that share a kernel, such as a sum and a mean. Each format in
    /// `fold.cu` defines what they mean to it.
    pub(super) constants: [u64; 2],
}

impl Variant {
    /// `rows` is what a mean divides by. The error says why the pair is refused.
    pub(crate) fn new(dtype: Dtype, op: Op, rows: usize) -> Result<Self, String> {
        let (entry, constants) =
            choose(dtype, op, rows).ok_or_else(|| format!("{op} is not defined for {dtype}"))?;
        Ok(Self { entry, constants })
    }

    /// Whether its partial results are f32, and so twice as wide as its elements.
    #[cfg(feature = "nccl")]
    pub(crate) fn widens(self) -> bool {
        self.pair_entry().is_some()
    }

    /// The variant for a fold that is part of this one's tree.
    pub(super) fn on(self, operands: Operands) -> Self {
        use Entry::*;
        let (Operands { are_partial: [left, right], is_last }, [scale, _]) =
            (operands, self.constants);
        if let Some(entry) = self.pair_entry().filter(|_| operands != Operands::WHOLE) {
            let are_wide = u64::from(left) | u64::from(right) << 1 | u64::from(!is_last) << 2;
            return Self { entry, constants: [scale, are_wide] };
        }
        // A mean is scaled once, at the end.
        match self.entry {
            sum_f32 if !is_last => Self { constants: [1f32.to_bits().into(), 0], ..self },
            sum_f64 if !is_last => Self { constants: [1f64.to_bits(), 0], ..self },
            _ => self,
        }
    }

    /// How much of a row of elements one thread folds.
    pub(super) fn bytes_per_thread(self) -> u64 {
        use Entry::*;
        match self.entry {
            sum_pair_f16 | sum_pair_bf16 | product_pair_f16 | product_pair_bf16 => 8,
            _ => 16,
        }
    }

    fn pair_entry(self) -> Option<Entry> {
        use Entry::*;
        match self.entry {
            sum_f16 => Some(sum_pair_f16),
            sum_bf16 => Some(sum_pair_bf16),
            product_f16 => Some(product_pair_f16),
            product_bf16 => Some(product_pair_bf16),
            _ => None,
        }
    }
}

fn choose(dtype: Dtype, op: Op, rows: usize) -> Option<(Entry, [u64; 2])> {
    use Dtype as D;
    use Entry::*;
    let (single, double) = in_default_float_mode(|| {
        let scale = if op == Op::Mean { 1.0 / rows as f64 } else { 1.0 };
        (u64::from((scale as f32).to_bits()), scale.to_bits())
    });
    let flip = if op == Op::Max { u64::MAX } else { 0 };
    let float = |sum, product, scale, extreme: Option<(Entry, u64)>| match op {
        Op::Sum | Op::Mean => Some((sum, [scale, 0])),
        Op::Product => Some((product, [scale, 0])),
        Op::Min | Op::Max => extreme.map(|(entry, infinity)| (entry, [flip, infinity])),
        Op::BitAnd | Op::BitOr | Op::BitXor => None,
    };
    let integer = |sum, product, extreme| {
        let is_signed = matches!(dtype, D::I8 | D::I16 | D::I32 | D::I64);
        let sign = u64::from(is_signed) << (8 * dtype.size() - 1);
        match op {
            Op::Sum => Some((sum, [0, 0])),
            Op::Product => Some((product, [0, 0])),
            Op::Min | Op::Max => Some((extreme, [sign ^ flip, 0])),
            Op::BitAnd => Some((bit_and, [0, 0])),
            Op::BitOr => Some((bit_or, [0, 0])),
            Op::BitXor => Some((bit_xor, [0, 0])),
            Op::Mean => None,
        }
    };
    let f16_inf = f16::INFINITY.to_bits().into();
    let bf16_inf = bf16::INFINITY.to_bits().into();
    let f32_inf = f32::INFINITY.to_bits().into();
    match dtype {
        D::U8 | D::I8 => integer(sum_u8, product_u8, extreme_u8),
        D::U16 | D::I16 => integer(sum_u16, product_u16, extreme_u16),
        D::U32 | D::I32 => integer(sum_u32, product_u32, extreme_u32),
        D::U64 | D::I64 => integer(sum_u64, product_u64, extreme_u64),
        D::F16 => float(sum_f16, product_f16, single, Some((extreme_half, f16_inf))),
        D::Bf16 => float(sum_bf16, product_bf16, single, Some((extreme_half, bf16_inf))),
        D::F32 => float(sum_f32, product_f32, single, Some((extreme_f32, f32_inf))),
        D::F64 => float(sum_f64, product_f64, double, Some((extreme_f64, f64::INFINITY.to_bits()))),
        D::ComplexF32 => float(sum_f32, product_complex_f32, single, None),
        D::ComplexF64 => float(sum_f64, product_complex_f64, double, None),
        D::Bool => match op {
            Op::Sum | Op::Max | Op::BitOr => Some((bit_or, [1, 0])),
            Op::Product | Op::Min | Op::BitAnd => Some((bit_and, [1, 0])),
            Op::BitXor => Some((bit_xor, [1, 0])),
            Op::Mean => None,
        },
    }
}
