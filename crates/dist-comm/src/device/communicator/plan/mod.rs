//! Plans a reduction in the order of the pairwise tree, as steps of NCCL operations and folds. It
//! computes with device addresses, and touches no memory.
//!
//! Ranks at distances 1, 2, 4, ... halve their data and fold, and then double the result back. So a
//! rank has few peers, and the ranks of a node fold before anything crosses the network, with no
//! need to know the layout. `tree` says who holds what, `route` where it lies, and `round` what moves.
//!
//! A buffer that does not fit the scratch memory goes in *rounds*, which form a pipeline: each step
//! starts a round, and exchanges for all that are under way. Its folds run beside the next step's
//! exchange, so a round goes on only in the step after that.

mod round;
mod route;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use crate::device::kernel::{Operands, Rows};
use crate::device::nccl::{Operation, Transfer};
use round::{Batch, Round};
use route::Route;
use tree::Tree;

/// Stripes begin on a GPU's cache line, and so on an element of any type.
pub(crate) const ALIGNMENT: u64 = 128;
pub(crate) const DEFAULT_SCRATCH: usize = 64 << 20;
/// A short reduction gathers all ranks' data in one step, and folds it at once. It may gather this
/// much for each step that it saves: about what a fast link moves while NCCL launches one.
const GATHERED_PER_STEP: u64 = 512 << 10;

/// Which ranks get the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target {
    All,
    Root(usize),
    /// Each rank gets its own part, as in a reduce-scatter.
    Parts,
}

impl Target {
    fn stages(self, tree: Tree) -> usize {
        match self {
            Self::All => (2 * tree.depth).saturating_sub(1),
            Self::Root(_) => 2 * tree.depth,
            Self::Parts => tree.depth + usize::from(!tree.size.is_power_of_two()),
        }
    }

    /// The stripes that `rank` holds once its subtree `side` has merged into `both`, at `depth`.
    ///
    /// If all ranks want the result, the root's two subtrees swap their shares whole, and both
    /// fold. That moves no more than halving and doubling again would, and saves a stage.
    fn held_after(
        self,
        tree: Tree,
        depth: usize,
        side: &Range<usize>,
        both: &Range<usize>,
        rank: usize,
    ) -> Range<usize> {
        tree.share(if depth == 0 && self == Self::All { side } else { both }, rank)
    }
}

/// One rank's arguments of a reduction.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub target: Target,
    /// For [`Target::Parts`], a part of `bytes` for each rank. Otherwise the same as `output`.
    pub input: u64,
    pub output: u64,
    pub bytes: u64,
    /// Whether partial results are twice as wide as the elements.
    pub widens: bool,
}

/// An operation, and the folds that need it. All ranks' operations of one step match.
#[derive(Debug)]
pub(crate) struct Step {
    pub operation: Operation,
    pub folds: Vec<Fold>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fold {
    pub rows: Rows,
    pub out: u64,
    pub operands: Operands,
}

/// Plans for one rank. All ranks have the same amount of scratch, and no less than
/// [`least_scratch`](Self::least_scratch).
#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub rank: usize,
    pub size: usize,
    pub scratch: u64,
    pub scratch_bytes: u64,
}

impl Planner {
    /// Enough for any reduction, in stripes of [`ALIGNMENT`].
    pub(crate) fn least_scratch(size: usize) -> u64 {
        let need = |target| Route::longest(Tree::new(size), target, true, true);
        [Target::All, Target::Root(0), Target::Parts].map(need).into_iter().fold(0, u64::max)
            * ALIGNMENT
    }

    pub(crate) fn plan(self, reduction: Reduction) -> Plan {
        let Self { rank, size, scratch, scratch_bytes } = self;
        let (tree, Reduction { target, widens, .. }) = (Tree::new(size), reduction);
        let in_mode = |is_pipelined| {
            let room = scratch_bytes / Route::longest(tree, target, widens, is_pipelined);
            let route = Route::new(tree, rank, target, widens, is_pipelined);
            let stripe_bytes = room / ALIGNMENT * ALIGNMENT;
            Plan { tree, rank, reduction, route, scratch, scratch_bytes, stripe_bytes }
        };
        Some(in_mode(false)).filter(|plan| plan.rounds() <= 1).unwrap_or_else(|| in_mode(true))
    }

    /// Swaps a byte with each peer of a large reduction, which makes NCCL connect them.
    pub(crate) fn greeting(self) -> Operation {
        let merges = Tree::new(self.size).merges(self.rank);
        let peers = merges.iter().flat_map(|merge| merge.partners(self.rank));
        let byte = |index: usize| self.scratch + index as u64..self.scratch + index as u64 + 1;
        let pair = |peer| Transfer::pair(peer, byte(self.rank), byte(peer));
        Operation::Exchange(peers.flat_map(pair).collect())
    }
}

/// How many bytes `rank` sends to each rank, in an `all_reduce` in tree order that is too long to
/// gather. `widens` is true of half types. It needs no GPU.
pub fn all_reduce_traffic(rank: usize, size: usize, bytes: u64, widens: bool) -> Vec<u64> {
    let planner = Planner { rank, size, scratch: 0, scratch_bytes: DEFAULT_SCRATCH as u64 };
    let plan = planner.plan(Reduction { target: Target::All, input: 0, output: 0, bytes, widens });
    let mut sent = vec![0; size];
    for step in plan.steps() {
        let Operation::Exchange(transfers) = step.operation else { continue };
        transfers.iter().filter(|end| end.is_send).for_each(|send| sent[send.peer] += send.bytes);
    }
    sent
}

/// One rank's part in one reduction.
pub(crate) struct Plan {
    tree: Tree,
    rank: usize,
    reduction: Reduction,
    route: Route,
    scratch: u64,
    scratch_bytes: u64,
    /// The length of a stripe in a full round.
    stripe_bytes: u64,
}

impl Plan {
    /// If so, a step's operation must wait only for the folds of the steps before the previous one.
    /// Otherwise it waits for all earlier folds. Operations run in order, and so do folds.
    pub(crate) fn is_pipelined(&self) -> bool {
        self.rounds() > 1 && self.at_once().is_none()
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = Step> {
        let at_once = self.at_once();
        let stages = if at_once.is_some() { 0 } else { self.reduction.target.stages(self.tree) };
        // How many steps after its start a round reaches a stage. The first `depth` stages fold.
        let skipped = if self.is_pipelined() { self.tree.depth } else { 0 };
        let delay = move |stage: usize| (stage + stage.min(skipped)) as u64;
        let step = move |index: u64| {
            let mut batch = Batch::default();
            for stage in 0..stages {
                let round = index.checked_sub(delay(stage)).filter(|&round| round < self.rounds());
                round.inspect(|&round| Round::new(self, round).add_stage(stage, &mut batch));
            }
            Step { operation: Operation::Exchange(batch.transfers), folds: batch.folds }
        };
        let steps = stages.checked_sub(1).map_or(0, |last| self.rounds() + delay(last));
        at_once.into_iter().chain((0..steps).map(step))
    }

    /// The one step of a reduction that is short, or has one rank.
    fn at_once(&self) -> Option<Step> {
        let Reduction { target, input, output, bytes, .. } = self.reduction;
        let (rank, size) = (self.rank as u64, self.tree.size as u64);
        let (stride, offset) =
            if target == Target::Parts { (size * bytes, rank * bytes) } else { (bytes, 0) };
        let saved = (target.stages(self.tree) as u64).saturating_sub(1);
        let (operation, first) = if size == 1 {
            (Operation::Exchange(Vec::new()), input)
        } else if stride <= self.scratch_bytes.min(saved * GATHERED_PER_STEP) / size {
            let gather = Operation::AllGather { input, output: self.scratch, bytes: stride };
            (gather, self.scratch + offset)
        } else {
            return None;
        };
        let rows = Rows { first, stride, count: self.tree.size, bytes, second: None };
        let fold = Fold { rows, out: output, operands: Operands::WHOLE };
        let is_wanted = !matches!(target, Target::Root(root) if root != self.rank);
        Some(Step { operation, folds: Vec::from_iter(is_wanted.then_some(fold)) })
    }

    fn rounds(&self) -> u64 {
        self.reduction.bytes.div_ceil(self.round_bytes())
    }

    /// How much of the output a full round covers.
    fn round_bytes(&self) -> u64 {
        let is_one_stripe = self.reduction.target == Target::Parts;
        self.stripe_bytes * if is_one_stripe { 1 } else { self.tree.stripes() as u64 }
    }
}
