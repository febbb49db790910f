//! The classic ring, pipelined and in both directions, for large all-reduces in any order. It sends
//! the fewest bytes possible, over two links.

use crate::backend::collective::{piece, share};
use crate::backend::schedule::step::{Area, Block, Schedule};

/// Partial results live in the user's buffer, so they must be no wider than its elements.
pub(crate) fn all_reduce(size: usize, count: usize, chunk: usize) -> Schedule<'static> {
    // Odd blocks go round the other way, so make at least two to use both directions.
    let block_len = (chunk * size).min(count.div_ceil(2)).max(1);
    let generate = move |index: usize, block: &mut Block| {
        let whole = piece(0..count, index, block_len);
        let (rank, forward) = (block.rank, if index.is_multiple_of(2) { 1 } else { size - 1 });
        let behind = |steps: usize| (rank + steps * (size - forward)) % size;
        let segment = |steps: usize| Area::Output.at(share(whole.clone(), behind(steps), size, 1));
        let (next, previous) = ((rank + forward) % size, behind(1));

        let scratch = block.scratch(1, whole.len().div_ceil(size));
        for step in 0..size - 1 {
            let own = segment(step + 1);
            let theirs = block.receive(previous, scratch.part(0, own.len));
            block.send(next, segment(step));
            block.next_stage();
            block.reduce(theirs, Some(own), own, step + 2 == size);
        }
        for step in 0..size - 1 {
            block.receive(previous, segment(step));
            block.send(next, segment(step + size - 1));
            block.next_stage();
        }
    };
    Schedule::new(count.div_ceil(block_len), count > 0, generate)
}
