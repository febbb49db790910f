//! Direct exchange by stripes, for large reductions in the tree order on any number and layout of ranks.
//!
//! Each stripe has an owner, and in every group an agent. The agent collects its group's operands,
//! folds the subtrees that lie within the group, and sends those pieces to the owner, which folds the
//! rest of the tree. Results return the same way. With groups of one this is plain direct exchange.

use std::ops::Range;

use crate::backend::Parts;
use crate::backend::collective::{piece, share};
use crate::backend::schedule::step::{Area, Block, Schedule, Span};
use crate::backend::schedule::topology::{Instruction, Recipe, Topology};
use crate::reduce::left_subtree;

#[derive(Clone, Copy)]
pub(crate) struct Striped<'a> {
    pub topology: &'a Topology,
    pub recipe: &'a Recipe,
    /// The most elements of a stripe in one block.
    pub stripe_len: usize,
}

struct Stripe {
    owner: usize,
    range: Range<usize>,
}

/// Adjacent stripes that have one agent in this rank's group, and so travel inside it together.
struct Run<'a> {
    agent: usize,
    range: Range<usize>,
    stripes: &'a [Stripe],
}

impl<'a> Striped<'a> {
    /// With a root, the other ranks' buffers stay as they are.
    pub(crate) fn reduce(self, count: usize, root: Option<usize>) -> Schedule<'a> {
        let groups = &self.topology.groups;
        let lanes = groups.iter().map(Vec::len).min().unwrap_or(1);
        let owners = lanes * groups.len();
        let block_len = owners * self.stripe_len;
        let write = move |index, block: &mut Block| {
            let whole = piece(0..count, index, block_len);
            let stripe = |number: usize| Stripe {
                owner: groups[number % groups.len()][number / groups.len()],
                range: share(whole.clone(), number, owners, 1),
            };
            let stripes: Vec<_> = (0..owners).map(stripe).collect();
            let in_place = |block: &mut Block, range: Range<usize>| match root {
                Some(root) if root != block.rank => block.scratch(1, range.len()),
                _ => Area::Output.at(range),
            };
            let result = self.fold_at_owners(block, &stripes, Area::Output, in_place);
            match root {
                Some(root) => collect_at_root(block, &stripes, result, root),
                None => self.spread(block, &stripes),
            }
        };
        let hears_everyone = root.is_none() && count > 0;
        Schedule {
            blocks: count.div_ceil(block_len),
            under_way: 2,
            hears_everyone,
            write: Box::new(write),
        }
    }

    /// `parts` is in bytes, of elements of `element_size`.
    pub(crate) fn reduce_scatter(self, parts: &'a Parts, element_size: usize) -> Schedule<'a> {
        let (size, len) = (self.topology.size(), self.stripe_len);
        let part = move |rank| parts.elements(rank, element_size);
        let write = move |index, block: &mut Block| {
            let stripes: Vec<_> = (0..size)
                .map(|owner| Stripe { owner, range: piece(part(owner), index, len) })
                .collect();
            let target = |_: &mut Block, range: Range<usize>| Span {
                area: Area::Output,
                start: index * len,
                len: range.len(),
            };
            self.fold_at_owners(block, &stripes, Area::Input, target);
        };
        let (blocks, hears_everyone) =
            ((parts.longest() / element_size).div_ceil(len), parts.are_all_filled(size));
        Schedule { blocks, under_way: 2, hears_everyone, write: Box::new(write) }
    }

    /// Each part enters each other group once. Elements are bytes.
    pub(crate) fn all_gather(self, parts: &'a Parts) -> Schedule<'a> {
        let (size, len) = (self.topology.size(), self.stripe_len);
        let write = move |index, block: &mut Block| {
            let stripe = |owner| Stripe { owner, range: parts.piece(owner, index, len) };
            let stripes: Vec<_> = (0..size).map(stripe).collect();
            let input = Area::Input.at(piece(0..parts.of(block.rank).len(), index, len));
            block.copy(input, Area::Output.at(stripes[block.rank].range.clone()));
            self.spread(block, &stripes);
        };
        let (blocks, hears_everyone) = (parts.longest().div_ceil(len), parts.are_all_filled(size));
        Schedule { blocks, under_way: 2, hears_everyone, write: Box::new(write) }
    }

    fn agent(&self, group: usize, owner: usize) -> usize {
        let members = &self.topology.groups[group];
        members[self.topology.places[owner].1 % members.len()]
    }

    fn runs<'s>(&self, group: usize, stripes: &'s [Stripe]) -> Vec<Run<'s>> {
        let agent = |stripe: &Stripe| self.agent(group, stripe.owner);
        let runs = stripes.chunk_by(|left, right| {
            left.range.end == right.range.start && agent(left) == agent(right)
        });
        let run = |stripes: &'s [Stripe]| Run {
            agent: agent(&stripes[0]),
            range: stripes[0].range.start..stripes[stripes.len() - 1].range.end,
            stripes,
        };
        runs.map(run).collect()
    }

    /// Returns the result of this rank's stripe, if it owns one, in the place that `target` chose.
    fn fold_at_owners(
        &self,
        block: &mut Block,
        stripes: &[Stripe],
        source: Area,
        target: impl FnOnce(&mut Block, Range<usize>) -> Span,
    ) -> Option<Span> {
        let Topology { groups, places, .. } = self.topology;
        let (rank, group) = (block.rank, places[block.rank].0);

        let mut collected = Vec::new();
        for run in self.runs(group, stripes) {
            let own = source.at(run.range.clone());
            if run.agent == rank {
                let operand = |&member: &usize| {
                    if member == rank { own } else { block.receive_fold(member, 1, own.len) }
                };
                collected.push((run, groups[group].iter().map(operand).collect::<Vec<_>>()));
            } else {
                block.send(run.agent, own);
            }
        }
        // A world with no groups has nothing to do in the first stage.
        if groups.len() < places.len() {
            block.next_stage();
        }

        let owned = stripes.iter().find(|stripe| stripe.owner == rank);
        let mut pieces = vec![None; self.recipe.pieces.len()];
        for (piece, slot) in self.recipe.pieces.iter().zip(&mut pieces) {
            if let Some(stripe) = owned.filter(|_| piece.group != group) {
                *slot = Some(block.receive_fold(
                    self.agent(piece.group, rank),
                    piece.ranks.len(),
                    stripe.range.len(),
                ));
            }
        }
        for (run, operands) in &collected {
            for (piece, slot) in
                self.recipe.pieces.iter().zip(&mut pieces).filter(|(piece, _)| piece.group == group)
            {
                let leaves: Vec<_> =
                    piece.ranks.iter().map(|&member| operands[places[member].1]).collect();
                let value = fold_tree(block, &leaves);
                for stripe in run.stripes {
                    let part = value.part(stripe.range.start - run.range.start, stripe.range.len());
                    if stripe.owner == rank {
                        *slot = Some(part)
                    } else {
                        block.send(stripe.owner, part)
                    }
                }
            }
        }
        block.next_stage();

        let into = target(block, owned?.range.clone());
        Some(fold_recipe(block, self.recipe, pieces.into_iter().flatten(), into))
    }

    /// Owners send their results to the agents, which pass them on to their groups.
    fn spread(&self, block: &mut Block, stripes: &[Stripe]) {
        let Topology { groups, places, .. } = self.topology;
        let (rank, group) = (block.rank, places[block.rank].0);
        for stripe in stripes {
            let result = Area::Output.at(stripe.range.clone());
            if stripe.owner == rank {
                (1..groups.len()).for_each(|step| {
                    block.send(self.agent((group + step) % groups.len(), rank), result)
                });
            } else if self.agent(group, stripe.owner) == rank {
                block.receive(stripe.owner, result);
            }
        }
        block.next_stage();
        for run in self.runs(group, stripes) {
            let result = Area::Output.at(run.range);
            if run.agent == rank {
                groups[group]
                    .iter()
                    .filter(|&&member| member != rank)
                    .for_each(|&member| block.send(member, result));
            } else {
                block.receive(run.agent, result);
            }
        }
    }
}

fn collect_at_root(block: &mut Block, stripes: &[Stripe], result: Option<Span>, root: usize) {
    if block.rank == root {
        for stripe in stripes.iter().filter(|stripe| stripe.owner != root) {
            block.receive(stripe.owner, Area::Output.at(stripe.range.clone()));
        }
    } else if let Some(result) = result {
        block.send(root, result);
    }
}

fn fold_tree(block: &mut Block, leaves: &[Span]) -> Span {
    if let [only] = leaves {
        return *only;
    }
    let (left, right) = leaves.split_at(left_subtree(leaves.len()));
    let (left, right) = (fold_tree(block, left), fold_tree(block, right));
    combine_in_place(block, left, right)
}

fn fold_recipe(
    block: &mut Block,
    recipe: &Recipe,
    mut pieces: impl Iterator<Item = Span>,
    into: Span,
) -> Span {
    let mut stack = Vec::new();
    // The last combination is the final fold below.
    for instruction in &recipe.program[..(recipe.program.len() - 1).max(1)] {
        match (instruction, &stack[..]) {
            (Instruction::Combine, &[.., left, right]) => {
                stack.truncate(stack.len() - 2);
                stack.push(combine_in_place(block, left, right));
            }
            _ => stack.extend(pieces.next()),
        }
    }
    block.fold(stack[0], stack.get(1).copied(), into, true)
}

/// Overwrites an operand that is scratch of the right width, and that nothing else needs.
fn combine_in_place(block: &mut Block, left: Span, right: Span) -> Span {
    match [left, right].into_iter().find(|operand| operand.area == Area::Partial) {
        Some(into) => block.fold(left, Some(right), into, false),
        None => block.combine(left, right),
    }
}
