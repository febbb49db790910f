//! Direct exchange by stripes, for large reductions in the tree order on any number and layout of ranks.
//!
//! A block is cut into *stripes*. Each stripe has an *owner*, the rank that computes its result,
//! and in every subgroup a local *leader*. The leader collects its subgroup's operands for the
//! stripe, reduces the subtrees that lie within the subgroup, and sends their values to the owner,
//! which reduces the rest of the tree. Results return the same way. With subgroups of one rank,
//! this is a plain direct exchange.

use std::ops::Range;

use crate::backend::Parts;
use crate::backend::collective::{piece, share};
use crate::backend::schedule::step::{Area, Block, Schedule, Span};
use crate::backend::schedule::topology::{Instruction, ReductionPlan, Topology};
use crate::reduce::left_subtree;

#[derive(Clone, Copy)]
pub(crate) struct Striped<'a> {
    pub topology: &'a Topology,
    pub plan: &'a ReductionPlan,
    /// The most elements of a stripe in one block.
    pub stripe_len: usize,
}

struct Stripe {
    owner: usize,
    range: Range<usize>,
}

/// Adjacent stripes that have the same leader in this rank's subgroup, and so travel to and from it
/// as one transfer.
struct StripeRun<'a> {
    leader: usize,
    range: Range<usize>,
    stripes: &'a [Stripe],
}

impl<'a> Striped<'a> {
    /// With a root, the other ranks' buffers stay as they are.
    pub(crate) fn reduce(self, count: usize, root: Option<usize>) -> Schedule<'a> {
        let subgroups = &self.topology.subgroups;
        let per_subgroup = subgroups.iter().map(Vec::len).min().unwrap_or(1);
        let owners = per_subgroup * subgroups.len();
        let block_len = owners * self.stripe_len;
        let generate = move |index, block: &mut Block| {
            let whole = piece(0..count, index, block_len);
            let stripe = |number: usize| Stripe {
                owner: subgroups[number % subgroups.len()][number / subgroups.len()],
                range: share(whole.clone(), number, owners, 1),
            };
            let stripes: Vec<_> = (0..owners).map(stripe).collect();
            let in_place = |block: &mut Block, range: Range<usize>| match root {
                Some(root) if root != block.rank => block.scratch(1, range.len()),
                _ => Area::Output.at(range),
            };
            let result = self.reduce_at_owners(block, &stripes, Area::Output, in_place);
            match root {
                Some(root) => gather(block, &stripes, result, root),
                None => self.distribute(block, &stripes),
            }
        };
        Schedule::new(count.div_ceil(block_len), root.is_none() && count > 0, generate)
    }

    /// `parts` is in bytes, of elements of `element_size`.
    pub(crate) fn reduce_scatter(self, parts: &'a Parts, element_size: usize) -> Schedule<'a> {
        let (size, len) = (self.topology.size(), self.stripe_len);
        let part = move |rank| parts.elements(rank, element_size);
        let generate = move |index, block: &mut Block| {
            let stripe = |owner| Stripe { owner, range: piece(part(owner), index, len) };
            let stripes: Vec<_> = (0..size).map(stripe).collect();
            let start = index * len;
            let target = |_: &mut Block, own: Range<_>| Area::Output.at(start..start + own.len());
            self.reduce_at_owners(block, &stripes, Area::Input, target);
        };
        let blocks = (parts.longest() / element_size).div_ceil(len);
        Schedule::new(blocks, parts.are_all_filled(size), generate)
    }

    /// Each part is sent to each other subgroup once. Elements are bytes.
    pub(crate) fn all_gather(self, parts: &'a Parts, is_in_place: bool) -> Schedule<'a> {
        let (size, len) = (self.topology.size(), self.stripe_len);
        let generate = move |index, block: &mut Block| {
            let stripe = |owner| Stripe { owner, range: parts.piece(owner, index, len) };
            let stripes: Vec<_> = (0..size).map(stripe).collect();
            if !is_in_place {
                let input = Area::Input.at(piece(0..parts.of(block.rank).len(), index, len));
                block.copy(input, Area::Output.at(stripes[block.rank].range.clone()));
            }
            self.distribute(block, &stripes);
        };
        Schedule::new(parts.longest().div_ceil(len), parts.are_all_filled(size), generate)
    }

    /// The local leader in `subgroup` for the stripes of `owner`.
    fn leader(&self, subgroup: usize, owner: usize) -> usize {
        let members = &self.topology.subgroups[subgroup];
        members[self.topology.coords[owner].1 % members.len()]
    }

    fn runs<'s>(&self, subgroup: usize, stripes: &'s [Stripe]) -> Vec<StripeRun<'s>> {
        let leader = |stripe: &Stripe| self.leader(subgroup, stripe.owner);
        let runs = stripes.chunk_by(|left, right| {
            left.range.end == right.range.start && leader(left) == leader(right)
        });
        let run = |stripes: &'s [Stripe]| StripeRun {
            leader: leader(&stripes[0]),
            range: stripes[0].range.start..stripes[stripes.len() - 1].range.end,
            stripes,
        };
        runs.map(run).collect()
    }

    /// Reduces every stripe onto its owner. If this rank owns one, returns its result, which is in
    /// the span that `target` chose.
    fn reduce_at_owners(
        &self,
        block: &mut Block,
        stripes: &[Stripe],
        source: Area,
        target: impl FnOnce(&mut Block, Range<usize>) -> Span,
    ) -> Option<Span> {
        let Topology { subgroups, coords, .. } = self.topology;
        let (rank, subgroup) = (block.rank, coords[block.rank].0);

        let mut collected = Vec::new();
        for run in self.runs(subgroup, stripes) {
            let own = source.at(run.range.clone());
            if run.leader == rank {
                let operand = |&member: &usize| {
                    if member == rank { own } else { block.receive_subtree(member, 1, own.len) }
                };
                collected.push((run, subgroups[subgroup].iter().map(operand).collect::<Vec<_>>()));
            } else {
                block.send(run.leader, own);
            }
        }
        // If every subgroup is a single rank, the first stage is empty and is left out.
        if subgroups.len() < coords.len() {
            block.next_stage();
        }

        let owned = stripes.iter().find(|stripe| stripe.owner == rank);
        let mut values = vec![None; self.plan.subtrees.len()];
        for (subtree, slot) in self.plan.subtrees.iter().zip(&mut values) {
            if let Some(stripe) = owned.filter(|_| subtree.subgroup != subgroup) {
                let (from, leaves) = (self.leader(subtree.subgroup, rank), subtree.ranks.len());
                *slot = Some(block.receive_subtree(from, leaves, stripe.range.len()));
            }
        }
        for (run, operands) in &collected {
            let slots = self.plan.subtrees.iter().zip(&mut values);
            for (subtree, slot) in slots.filter(|(subtree, _)| subtree.subgroup == subgroup) {
                let leaves = subtree.ranks.iter().map(|&member| operands[coords[member].1]);
                let value = reduce_tree(block, &leaves.collect::<Vec<_>>());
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
        run_plan(block, self.plan, values.into_iter().flatten(), into);
        Some(into)
    }

    /// Owners send their results to the local leaders, which pass them on to their subgroups.
    fn distribute(&self, block: &mut Block, stripes: &[Stripe]) {
        let Topology { subgroups, coords, .. } = self.topology;
        let (rank, subgroup) = (block.rank, coords[block.rank].0);
        for stripe in stripes {
            let result = Area::Output.at(stripe.range.clone());
            if stripe.owner == rank {
                let others = (1..subgroups.len()).map(|step| (subgroup + step) % subgroups.len());
                others.for_each(|other| block.send(self.leader(other, rank), result));
            } else if self.leader(subgroup, stripe.owner) == rank {
                block.receive(stripe.owner, result);
            }
        }
        block.next_stage();
        for run in self.runs(subgroup, stripes) {
            let result = Area::Output.at(run.range);
            if run.leader == rank {
                let others = subgroups[subgroup].iter().filter(|&&member| member != rank);
                others.for_each(|&member| block.send(member, result));
            } else {
                block.receive(run.leader, result);
            }
        }
    }
}

fn gather(block: &mut Block, stripes: &[Stripe], result: Option<Span>, root: usize) {
    if block.rank == root {
        for stripe in stripes.iter().filter(|stripe| stripe.owner != root) {
            block.receive(stripe.owner, Area::Output.at(stripe.range.clone()));
        }
    } else if let Some(result) = result {
        block.send(root, result);
    }
}

fn reduce_tree(block: &mut Block, leaves: &[Span]) -> Span {
    if let [only] = leaves {
        return *only;
    }
    let (left, right) = leaves.split_at(left_subtree(leaves.len()));
    let (left, right) = (reduce_tree(block, left), reduce_tree(block, right));
    combine_in_place(block, left, right)
}

/// Combines the `values` of the plan's subtrees into a final result.
fn run_plan(
    block: &mut Block,
    plan: &ReductionPlan,
    mut values: impl Iterator<Item = Span>,
    into: Span,
) {
    let mut stack = Vec::new();
    // Stop before the last `Combine`, which is the final reduction below.
    for instruction in &plan.program[..(plan.program.len() - 1).max(1)] {
        match (instruction, &stack[..]) {
            (Instruction::Combine, &[.., left, right]) => {
                stack.truncate(stack.len() - 2);
                stack.push(combine_in_place(block, left, right));
            }
            _ => stack.extend(values.next()),
        }
    }
    block.reduce(stack[0], stack.get(1).copied(), into, true);
}

/// Like [`Block::combine`], but reuses the scratch of an operand that is a partial result. Nothing
/// else may need that operand afterwards.
fn combine_in_place(block: &mut Block, left: Span, right: Span) -> Span {
    let partial = [left, right].into_iter().find(|operand| operand.area == Area::Partial);
    let Some(into) = partial else { return block.combine(left, right) };
    block.reduce(left, Some(right), into, false);
    into
}
