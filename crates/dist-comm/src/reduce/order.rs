//! The orders in which a reduction may combine its operands.

/// The order in which a reduction combines the ranks' values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The pairwise tree on rank index, such as `((r0+r1)+(r2+r3))+r4`. The result's bits depend on
    /// the inputs alone, not on transport, host layout or message size.
    #[default]
    Tree,
    /// Whatever order is fastest. All ranks still get the same bits as each other.
    Any,
    /// The fold from rank 0 upwards, `((r0+r1)+r2)+r3`, for matching the bits of a program that sums
    /// in a loop. Like the tree's, its bits depend on the inputs alone. GPUs, MLX's ring and logical
    /// shards refuse it wherever the order could change a result.
    Ascending,
}
