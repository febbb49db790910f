//! Element types, operators, and the vector kernels that fold them.
//!
//! Knows nothing of ranks or transports: engines hand it pointers. Invariant:
//! a fold's bits depend on its operands alone, never on the vector level, the
//! length or the alignment (NaN payloads of sums and products aside).

mod combine;
mod element;
mod format;
mod kernel;
mod level;
mod op;
mod order;
mod pass;
mod plain;
mod reducer;
mod table;
#[cfg(test)]
mod tests;

pub use element::{Dtype, Element};
pub(crate) use kernel::{Kernel, Operand, Target};
pub use level::vector_level;
pub use op::Op;
pub use order::Order;
pub use plain::Plain;
pub(crate) use plain::{Writable, bytes_of};
pub(crate) use reducer::{MAX_USER_ELEMENT, Reducer, UserOp};

/// How many of `leaves`, two or more, the pairwise tree has to the left of its root.
#[inline]
pub(crate) fn left_subtree(leaves: usize) -> usize {
    leaves.next_power_of_two() / 2
}
