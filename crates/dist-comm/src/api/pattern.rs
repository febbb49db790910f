//! The variable-count collectives whose parts lie wherever the user says: MPI's displacements.

use std::ops::Range;

use super::Communicator;
use super::arguments::Division::Ranges;
use super::caller::Caller;
use crate::reduce::Plain;
use crate::types::Result;

/// Which collective an [`exchange`](Communicator::exchange) is, and where its parts lie.
///
/// A list has one range of elements for each rank: `displacement..displacement + count`, in MPI's
/// terms. The ranges may come in any order and leave gaps. Those of an input may overlap, and those of
/// an output may not. An empty range may lie anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "displacements")]
pub enum Pattern {
    /// Matches [`gather_v`](Communicator::gather_v).
    Gather {
        /// Where each rank's input goes. Only the root's list is used.
        output: Vec<Range<usize>>,
        /// The rank that receives.
        root: usize,
    },
    /// Matches [`scatter_v`](Communicator::scatter_v).
    Scatter {
        /// What each rank gets. Only the root's list is used.
        input: Vec<Range<usize>>,
        /// The rank that sends.
        root: usize,
    },
    /// Matches [`all_gather_v`](Communicator::all_gather_v).
    AllGather {
        /// Where each rank's input goes.
        output: Vec<Range<usize>>,
    },
    /// Matches [`all_to_all_v`](Communicator::all_to_all_v).
    AllToAll {
        /// What each rank gets.
        input: Vec<Range<usize>>,
        /// Where each rank's part goes.
        output: Vec<Range<usize>>,
    },
}

/// Collectives with displacements.
impl Communicator {
    /// A gather, scatter, all-gather or all-to-all whose parts lie where `pattern` says. The rest of
    /// `output` stays as it is.
    ///
    /// Ranks must agree on each part's length but not on its place, so another rank may pass other
    /// ranges, or make the `_v` call.
    ///
    /// ```
    /// # use dist_comm::Pattern;
    /// # let world = dist_comm::Communicator::alone();
    /// // Each rank's two values begin a row of three.
    /// let rows = (0..world.size()).map(|rank| 3 * rank..3 * rank + 2).collect();
    /// let mut table = vec![0; 3 * world.size()];
    /// world.exchange(&[7, 8], &mut table, &Pattern::AllGather { output: rows })?;
    /// assert_eq!(table[..3], [7, 8, 0]);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[track_caller]
    pub fn exchange<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        pattern: &Pattern,
    ) -> Result<()> {
        self.block_on(self.caller().exchange(input, output, pattern))
    }
}

impl Caller<'_> {
    pub(super) async fn exchange<T: Plain>(
        self,
        input: &[T],
        output: &mut [T],
        pattern: &Pattern,
    ) -> Result<()> {
        match pattern {
            Pattern::Gather { output: ranges, root } => {
                self.gather(input, output, Ranges(ranges), *root).await
            }
            Pattern::Scatter { input: ranges, root } => {
                self.scatter(input, Ranges(ranges), output, *root).await
            }
            Pattern::AllGather { output: ranges } => {
                self.all_gather(input, output, Ranges(ranges)).await
            }
            Pattern::AllToAll { input: sends, output: receives } => {
                self.all_to_all(input, output, [Ranges(sends), Ranges(receives)]).await
            }
        }
    }
}
