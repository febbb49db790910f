//! The reduction operators.

use std::fmt;

/// How a reduction combines the ranks' elements.
///
/// | Elements | Operators |
/// |---|---|
/// | Integers, `bool` | All but `Mean` |
/// | Floats | `Sum`, `Product`, `Min`, `Max`, `Mean` |
/// | [`Located`](crate::Located) integers and floats | `Min`, `Max` |
/// | Complex | `Sum`, `Product`, `Mean` |
///
/// Any other pair is refused. The variants' numbers are no part of the API.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Integers wrap. For `bool`, or. Half types are added as `f32` and rounded once.
    Sum = 1,
    /// Integers wrap. For `bool`, and. Half types are multiplied as `f32` and rounded once.
    Product,
    /// The least. Any NaN gives NaN, and -0 is below +0.
    Min,
    /// The greatest. Any NaN gives NaN, and +0 is above -0.
    Max,
    /// The sum times the reciprocal of the number of values that were summed.
    Mean,
    /// Bitwise and.
    BitAnd,
    /// Bitwise or.
    BitOr,
    /// Bitwise exclusive or.
    BitXor,
}

impl Op {
    /// Every operator, in the order of the variants' numbers.
    pub(super) const ALL: [Op; 8] =
        [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Mean, Op::BitAnd, Op::BitOr, Op::BitXor];

    /// The inverse of `as u8`.
    pub(crate) fn from_code(code: u8) -> Option<Op> {
        Self::ALL.get(usize::from(code).checked_sub(1)?).copied()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Op::Sum => "sum",
            Op::Product => "product",
            Op::Min => "min",
            Op::Max => "max",
            Op::Mean => "mean",
            Op::BitAnd => "bit-and",
            Op::BitOr => "bit-or",
            Op::BitXor => "bit-xor",
        })
    }
}
