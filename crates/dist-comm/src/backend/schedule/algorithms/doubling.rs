//! Recursive doubling, for small reductions: O(log N) rounds and links, in the tree order for any N.
//!
//! At distance d, two sibling subtrees of d ranks swap their values. If N is no power of two, the
//! last right subtree has fewer ranks. Each of those sends to at most two ranks on the left, which
//! then forward the value to the rest of their subtree.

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
    let generate = move |index, block: &mut Block| {
        let output = Area::Output.at(piece(0..count, index, chunk));
        let mut value = output;
        for distance in distances(size) {
            let operands = swap_with_sibling(block, size, distance, value);
            match operands {
                Some((left, right)) if 2 * distance < size => value = block.combine(left, right),
                Some((left, right)) if root.is_none_or(|root| root == block.rank) => {
                    block.reduce(left, Some(right), output, true);
                }
                _ => {}
            }
        }
    };
    Schedule::new(count.div_ceil(chunk), count > 0, generate)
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
    // How many of the left ranks get the value straight from a right rank.
    let served = distance.min(2 * right_len);
    let index = (block.rank - base) % distance;

    let operands = if right_len == 0 {
        None
    } else if block.rank >= middle {
        let left = block.receive_subtree(base + index, distance, value.len);
        (index..served).step_by(right_len).for_each(|to| block.send(base + to, value));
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

    // Forwarding is the one place where a step depends on a transfer of its own stage. It follows a
    // binomial tree, which has no cycle, so it cannot deadlock. If N is a power of two nothing is
    // forwarded, and it needs no stage.
    if !size.is_power_of_two() {
        block.next_stage();
    }
    if let Some((_, right)) = operands.filter(|_| block.rank < middle) {
        if index >= served {
            block.receive(block.rank - (served << (index / served).ilog2()), right);
        }
        let steps = std::iter::successors(Some(served), |step| Some(step * 2));
        let steps = steps.take_while(|step| index + step < distance).filter(|&step| index < step);
        steps.for_each(|step| block.send(block.rank + step, right));
    }
    block.next_stage();
    operands
}
