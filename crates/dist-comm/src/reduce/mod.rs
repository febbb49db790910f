//! Element types, operators, and the vector kernels that reduce arrays of them.
//!
//! Knows nothing of ranks or transports: backends hand it pointers. Its terms are:
//!
//! - The *pairwise tree* combines neighbours (0,1), (2,3), ..., carries an odd last operand
//!   unchanged, and repeats.
//! - A *raw* element is one as the user holds it.
//! - A *partial* result is the value of a subtree, not yet scaled for a mean or rounded. It is an
//!   `f32` for sums and products of the half types, and otherwise has the raw type.
//!
//! Invariant: a reduction's bits depend on its operands alone, never on the instruction set, the
//! length, the alignment or the thread's floating-point mode (NaN payloads of sums and products
//! aside).

mod combine;
mod element;
mod format;
mod kernel;
mod level;
mod located;
mod op;
mod order;
mod pass;
mod plain;
mod reducer;
mod slices;
mod table;
#[cfg(test)]
mod tests;

pub use element::{Dtype, Element};
pub(crate) use kernel::{Kernel, Operand, Target};
pub use level::vector_level;
pub use located::Located;
pub use op::Op;
pub use order::Order;
pub use plain::Plain;
pub(crate) use plain::{Writable, bytes_of};
pub(crate) use reducer::{MAX_USER_ELEMENT, Reducer, UserOp};

/// How many leaves are in the left subtree of a pairwise tree of `leaves`, which is two or more.
#[inline]
pub(crate) fn left_subtree(leaves: usize) -> usize {
    leaves.next_power_of_two() / 2
}
