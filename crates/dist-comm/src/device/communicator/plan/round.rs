//! The transfers and folds of each stage of one round.

use std::ops::Range;

use super::route::{Area, Level};
use super::tree::overlap;
use super::{ALIGNMENT, Fold, Plan, Target};
use crate::device::kernel::{Operands, Rows};
use crate::device::nccl::Transfer;

/// Where a rank keeps some stripes.
#[derive(Clone, Copy)]
enum Place<'a> {
    Input,
    /// The call's output, or the route's transit area for what belongs in another rank's.
    Output,
    Scratch(&'a Area),
}

/// The part of a buffer that goes through the tree together.
pub(super) struct Round<'a> {
    plan: &'a Plan,
    index: u64,
    /// Its offset and length in the output.
    start: u64,
    bytes: u64,
}

/// What one step has gathered from the stages of its rounds.
#[derive(Default)]
pub(super) struct Batch {
    pub transfers: Vec<Transfer>,
    pub folds: Vec<Fold>,
}

impl<'a> Round<'a> {
    pub(super) fn new(plan: &'a Plan, index: u64) -> Self {
        let start = index * plan.round_bytes();
        Self { plan, index, start, bytes: plan.round_bytes().min(plan.reduction.bytes - start) }
    }

    /// The first stages are the merges, with the root's last. The rest deliver the result.
    pub(super) fn add_stage(&self, stage: usize, batch: &mut Batch) {
        let (tree, levels) = (self.plan.tree, &self.plan.route.levels);
        match (stage.checked_sub(tree.depth), self.plan.reduction.target) {
            (None, _) => self.combine(tree.depth - 1 - stage, batch),
            (Some(depth), Target::All) => self.spread(levels.get(depth + 1), None, batch),
            (Some(depth), Target::Root(root)) => self.spread(levels.get(depth), Some(root), batch),
            (Some(_), Target::Parts) => self.hand_over(batch),
        }
    }

    /// Trades partial results with the other subtree of the merge at `depth`, and folds the two.
    fn combine(&self, depth: usize, batch: &mut Batch) {
        let Plan { tree, rank, reduction, ref route, .. } = *self.plan;
        let Some(Level { merge, inbox, partial }) = route.levels.get(depth) else { return };
        let place =
            |partial: &'a Option<Area>| partial.as_ref().map_or(Place::Output, Place::Scratch);
        let ours = route.levels.get(depth + 1).map_or(Place::Input, |below| place(&below.partial));
        let (is_ours_raw, is_theirs_raw) = (merge.ours.len() == 1, merge.theirs.len() == 1);
        for peer in merge.partners(rank) {
            let wanted =
                reduction.target.held_after(tree, depth, &merge.theirs, &merge.both(), peer);
            let sent = overlap(&tree.share(&merge.ours, rank), &wanted);
            let received = overlap(&tree.share(&merge.theirs, peer), &inbox.stripes);
            for run in self.runs(sent, is_ours_raw) {
                self.transfer(peer, true, ours, run, batch);
            }
            for run in self.runs(received, is_theirs_raw) {
                self.transfer(peer, false, Place::Scratch(inbox), run, batch);
            }
        }
        let mut sides = [(ours, !is_ours_raw), (Place::Scratch(inbox), !is_theirs_raw)];
        if merge.theirs.start < merge.ours.start {
            sides.reverse();
        }
        let operands = Operands { are_partial: sides.map(|side| side.1), is_last: depth == 0 };
        for run in self.runs(inbox.stripes.clone(), is_ours_raw || depth == 0) {
            let [left, right] = sides.map(|side| self.address(side.0, run.start));
            let (rows, out) =
                (Rows::pair(left, right, self.len(&run)), self.address(place(partial), run.start));
            batch.folds.push(Fold { rows, out, operands });
        }
    }

    /// Undoes a merge's halving: each subtree that has a rank which wants the result gets the
    /// stripes of it that the other one holds.
    fn spread(&self, level: Option<&Level>, root: Option<usize>, batch: &mut Batch) {
        let Some(Level { merge, .. }) = level else { return };
        let Plan { tree, rank, .. } = *self.plan;
        for peer in merge.partners(rank) {
            for (from, to, side) in [(rank, peer, &merge.theirs), (peer, rank, &merge.ours)] {
                if root.is_none_or(|root| side.contains(&root)) {
                    let stripes = overlap(&tree.share(&merge.both(), from), &tree.share(side, to));
                    self.transfer(peer, from == rank, Place::Output, stripes, batch);
                }
            }
        }
    }

    /// The ranks beyond the first full subtree hold no share of the result, so they are sent their parts.
    fn hand_over(&self, batch: &mut Batch) {
        let Plan { tree, rank, .. } = *self.plan;
        let peer = rank ^ (tree.stripes() / 2);
        if peer < tree.size {
            let stripe = tree.reverse(rank.max(peer));
            self.transfer(peer, rank < peer, Place::Output, stripe..stripe + 1, batch);
        }
    }

    fn transfer(
        &self,
        peer: usize,
        is_send: bool,
        place: Place<'_>,
        stripes: Range<usize>,
        batch: &mut Batch,
    ) {
        let width = if let Place::Scratch(area) = place { area.width } else { 1 };
        let bytes = self.len(&stripes) * width;
        if bytes > 0 {
            let address = self.address(place, stripes.start);
            batch.transfers.push(Transfer { peer, is_send, address, bytes });
        }
    }

    /// Cuts `stripes` into runs that are contiguous in memory, and drops the empty ones. Only the
    /// stripes of a reduce-scatter lie apart, and only in its input and its output.
    fn runs(&self, stripes: Range<usize>, is_users: bool) -> impl Iterator<Item = Range<usize>> {
        let are_apart = is_users && self.plan.reduction.target == Target::Parts;
        let len = if are_apart { 1 } else { stripes.len().max(1) };
        stripes.step_by(len).map(move |first| first..first + len).filter(|run| self.len(run) > 0)
    }

    fn address(&self, place: Place<'_>, stripe: usize) -> u64 {
        let Plan { tree, rank, reduction, ref route, .. } = *self.plan;
        let area = match (place, reduction.target) {
            (Place::Scratch(area), _) => area,
            (Place::Input, Target::Parts) => {
                return reduction.input
                    + tree.reverse(stripe) as u64 * reduction.bytes
                    + self.start;
            }
            (Place::Input, _) => return reduction.input + self.start + self.edge(stripe),
            (Place::Output, Target::Parts) if stripe == tree.reverse(rank) => {
                return reduction.output + self.start;
            }
            (Place::Output, Target::Parts) => &route.transit,
            (Place::Output, Target::Root(root)) if root != rank => &route.transit,
            (Place::Output, _) => return reduction.output + self.start + self.edge(stripe),
        };
        let copy = self.plan.scratch + area.offset(self.index) * self.plan.stripe_bytes;
        copy + self.len(&(area.stripes.start..stripe)) * area.width
    }

    fn len(&self, stripes: &Range<usize>) -> u64 {
        if stripes.is_empty() { 0 } else { self.edge(stripes.end) - self.edge(stripes.start) }
    }

    /// How many bytes come before a stripe. A buffer's last stripes may be short or empty. In a
    /// reduce-scatter a stripe is a piece of one rank's part, and is empty if there is no such rank.
    fn edge(&self, stripe: usize) -> u64 {
        if self.plan.reduction.target == Target::Parts {
            return self.plan.tree.ranks_before(stripe) as u64 * self.bytes;
        }
        let stride = self.bytes.div_ceil(self.plan.tree.stripes() as u64);
        self.bytes.min(stripe as u64 * stride.next_multiple_of(ALIGNMENT))
    }
}
