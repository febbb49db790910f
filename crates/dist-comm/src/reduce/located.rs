//! Values that carry their location through a minimum or a maximum.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

/// An integer or a float, and where it was found. [`Op::Min`](crate::Op::Min) and
/// [`Op::Max`](crate::Op::Max) on these give the extreme value with its index.
///
/// Of equal values, the one with the lowest index wins. As with plain floats, -0 is below +0, and a NaN
/// beats every number; of several NaNs, the one with the lowest index wins.
///
/// ```
/// # use dist_comm::{Located, Op};
/// # let world = dist_comm::Communicator::alone();
/// let mut best = [Located::new(0.25f32, world.rank())];
/// world.all_reduce(&mut best, Op::Min)?;
/// assert_eq!((best[0].value(), best[0].index()), (0.25, 0));
/// # Ok::<(), dist_comm::Error>(())
/// ```
// Packed, because a type with padding cannot travel as its bytes.
#[repr(C, packed)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[doc(alias("MINLOC", "MAXLOC", "argmin", "argmax"))]
pub struct Located<T> {
    value: T,
    index: usize,
}

impl<T: Copy> Located<T> {
    /// `index` is any number: a rank, or a position in a distributed array.
    pub const fn new(value: T, index: usize) -> Self {
        Self { value, index }
    }

    /// The value.
    pub const fn value(self) -> T {
        self.value
    }

    /// Where it was found.
    pub const fn index(self) -> usize {
        self.index
    }
}

impl<T: Pod + PartialOrd> Located<T> {
    pub(crate) fn least(self, other: Self) -> Self {
        self.extreme(other, Ordering::Less)
    }

    pub(crate) fn greatest(self, other: Self) -> Self {
        self.extreme(other, Ordering::Greater)
    }

    fn extreme(self, other: Self, wanted: Ordering) -> Self {
        let (left, right) = (self.value, other.value);
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        // Equal values have equal bytes, except for the two zeros, of which only -0 has a bit set.
        let is_all_zeros = |value: T| bytemuck::bytes_of(&value).iter().all(|&byte| byte == 0);
        let by_value = match left.partial_cmp(&right) {
            Some(order) => order.then_with(|| is_all_zeros(left).cmp(&is_all_zeros(right))),
            None if is_nan(left) && is_nan(right) => Ordering::Equal,
            None if is_nan(left) => wanted,
            None => wanted.reverse(),
        };
        let is_tie_won = by_value.is_eq() && self.index() <= other.index();
        if by_value == wanted || is_tie_won { self } else { other }
    }
}

impl<T: Copy + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Located")
            .field("value", &self.value())
            .field("index", &self.index())
            .finish()
    }
}
