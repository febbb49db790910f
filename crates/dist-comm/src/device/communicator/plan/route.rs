//! The way that every round of a reduction takes through one rank: its merges, and the areas of the
//! scratch memory that each of them uses. Lengths are in stripes, so they hold for any round.

use std::ops::Range;

use super::Target;
use super::tree::{Merge, Tree};

/// A place in the scratch for a run of stripes. Rounds that overlap take its copies in turn.
#[derive(Clone, Default)]
pub(super) struct Area {
    pub stripes: Range<usize>,
    /// 2 where half types are held as f32, and otherwise 1.
    pub width: u64,
    offset: u64,
    copies: u64,
}

impl Area {
    /// Where the copy for the round with this index begins, in stripes from the start of the scratch.
    pub(super) fn offset(&self, round: u64) -> u64 {
        self.offset + round % self.copies * self.len()
    }

    fn len(&self) -> u64 {
        self.stripes.len() as u64 * self.width
    }
}

/// A merge, with the memory that this rank needs for it.
pub(super) struct Level {
    pub merge: Merge,
    /// Takes the other subtree's partial result, for the stripes that this rank holds afterwards.
    pub inbox: Area,
    /// Takes the fold of the two, unless that can go in the call's output.
    pub partial: Option<Area>,
}

pub(super) struct Route {
    /// From the root down.
    pub levels: Vec<Level>,
    /// Holds the finished stripes that this rank only passes on.
    pub transit: Area,
    /// How much scratch all this takes.
    pub stripes: u64,
}

impl Route {
    pub(super) fn new(
        tree: Tree,
        rank: usize,
        target: Target,
        widens: bool,
        is_pipelined: bool,
    ) -> Self {
        let mut used = 0;
        // An area needs a copy for each round that enters it while an earlier one is still there.
        let mut allocate = |stripes, is_partial: bool, copies: usize| {
            let copies = if is_pipelined { copies as u64 } else { 1 };
            let area =
                Area { stripes, width: 1 + u64::from(widens && is_partial), offset: used, copies };
            used += copies * area.len();
            area
        };
        let level = |(depth, merge): (usize, Merge)| {
            let held = target.held_after(tree, depth, &merge.ours, &merge.both(), rank);
            // An inbox is filled by one step's exchange, and its fold is over two steps later.
            let inbox = allocate(held.clone(), merge.theirs.len() > 1, 2);
            // A partial result is read by the exchange and the fold of the step after the next.
            let is_in_output = depth == 0 || target == Target::All && !widens;
            Level { merge, inbox, partial: (!is_in_output).then(|| allocate(held, true, 3)) }
        };
        let levels: Vec<_> = tree.merges(rank).into_iter().enumerate().map(level).collect();
        let passed_on = match target {
            Target::All => None,
            Target::Root(_) => levels.last(),
            Target::Parts => levels.first(),
        };
        // Finished stripes stay from the last fold until the last stage.
        let copies = target.stages(tree) - tree.depth + 1;
        let transit = passed_on.map(|level| allocate(level.inbox.stripes.clone(), false, copies));
        Self { levels, transit: transit.unwrap_or_default(), stripes: used }
    }

    /// The most scratch that any rank's route takes, in stripes.
    pub(super) fn longest(tree: Tree, target: Target, widens: bool, is_pipelined: bool) -> u64 {
        let need = |rank| Self::new(tree, rank, target, widens, is_pipelined).stripes;
        tree.leaders().map(need).fold(1, u64::max)
    }
}
