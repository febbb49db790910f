//! Recursive doubling, for small reductions: O(log N) rounds and links, in the tree order for any N.
//!
//! At distance d, two sibling subtrees swap their values. If the right one is short of ranks, the
//! left ranks that it cannot serve get its value from each other.

use super::distances;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule, Span};

/// With a root, the other ranks' buffers stay as they are.
pub(crate) fn reduce(
    size: usize,
    count: usize,
    chunk: usize,
    root: Option<usize>,
) -> Schedule<'static> {
    let write = move |index, block: &mut Block| {
        let output = Area::Output.at(piece(0..count, index, chunk));
        let mut value = output;
        for distance in distances(size) {
            let operands = swap_with_sibling(block, size, distance, value);
            match operands {
                Some((left, right)) if 2 * distance < size => value = block.combine(left, right),
                Some((left, right)) if root.is_none_or(|root| root == block.rank) => {
                    block.fold(left, Some(right), output, true);
                }
                _ => {}
            }
        }
    };
    Schedule {
        blocks: count.div_ceil(chunk),
        under_way: 2,
        hears_everyone: count > 0,
        write: Box::new(write),
    }
}

/// Returns the left and right subtrees' values, unless this rank's subtree has no sibling.
fn swap_with_sibling(
    block: &mut Block,
    size: usize,
    distance: usize,
    value: Span,
) -> Option<(Span, Span)> {
    let base = block.rank / (2 * distance) * (2 * distance);
    let middle = base + distance;
    let right_len = size.saturating_sub(middle).min(distance);
    // Each right rank serves at most two left ones.
    let served = distance.min(2 * right_len);
    let index = (block.rank - base) % distance;

    let operands = if right_len == 0 {
        None
    } else if block.rank >= middle {
        let left = block.receive_fold(base + index, distance, value.len);
        (index..served)
            .step_by(right_len)
            .for_each(|left_index| block.send(base + left_index, value));
        Some((left, value))
    } else {
        let right = block.scratch(right_len, value.len);
        if index < served {
            block.receive(middle + index % right_len, right);
        }
        if index < right_len {
            block.send(middle + index, value);
        }
        Some((value, right))
    };

    // The relay is the one place where a step depends on a transfer of its own stage. It is a tree,
    // so it cannot deadlock. It has a stage to itself only in a world that needs one.
    if !size.is_power_of_two() {
        block.next_stage();
    }
    if let Some((_, right)) = operands.filter(|_| block.rank < middle) {
        if index >= served {
            block.receive(block.rank - (served << (index / served).ilog2()), right);
        }
        let reaches = std::iter::successors(Some(served), |reach| Some(reach * 2));
        let reaches =
            reaches.take_while(|reach| index + reach < distance).filter(|&reach| index < reach);
        reaches.for_each(|reach| block.send(block.rank + reach, right));
    }
    block.next_stage();
    operands
}
