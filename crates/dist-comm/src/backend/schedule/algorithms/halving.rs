//! Recursive halving and then doubling (Rabenseifner's algorithm), for large all-reduces when N is
//! a power of two. It sends the fewest bytes possible, over log N links. Halving by distances 1, 2,
//! 4, ..., rather than the usual reverse, gives the tree order.

use crate::backend::collective::{piece, share};
use crate::backend::schedule::step::{Area, Block, Schedule};

/// Partial results live in the user's buffer, so they must be no wider than its elements.
pub(crate) fn all_reduce(size: usize, count: usize, block_len: usize) -> Schedule<'static> {
    let generate = move |index, block: &mut Block| {
        let mut kept = piece(0..count, index, block_len);
        let mut levels = Vec::new();
        for level in 0..size.ilog2() {
            let (partner, side) = (block.rank ^ 1 << level, block.rank >> level & 1);
            let given = Area::Output.at(share(kept.clone(), 1 - side, 2, 1));
            kept = share(kept, side, 2, 1);
            let own = Area::Output.at(kept.clone());
            let theirs = block.receive_subtree(partner, 1, own.len);
            block.send(partner, given);
            block.next_stage();
            let (left, right) = if side == 0 { (own, theirs) } else { (theirs, own) };
            block.reduce(left, Some(right), own, level + 1 == size.ilog2());
            levels.push((partner, own, given));
        }
        for (partner, own, given) in levels.into_iter().rev() {
            block.receive(partner, given);
            block.send(partner, own);
            block.next_stage();
        }
    };
    Schedule::new(count.div_ceil(block_len), count.min(block_len) >= size, generate)
}
