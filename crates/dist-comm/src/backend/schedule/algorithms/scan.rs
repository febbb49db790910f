//! Prefix reductions by recursive doubling. Each prefix is folded in the tree order of its own length.

use super::distances;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule};

pub(crate) fn scan(
    size: usize,
    count: usize,
    chunk: usize,
    is_inclusive: bool,
) -> Schedule<'static> {
    let write = move |index, block: &mut Block| {
        let (rank, output) = (block.rank, Area::Output.at(piece(0..count, index, chunk)));
        // The fold of this rank's whole subtree, and that of its ranks up to this one.
        let (mut total, mut prefix) = (output, is_inclusive.then_some(output));
        for distance in distances(size) {
            let (partner, is_right) = (rank ^ distance, rank & distance != 0);
            // Only ranks further right ever need the total of the two subtrees.
            let is_total_needed = (rank / (2 * distance) + 1) * 2 * distance < size;
            let theirs = (is_right || is_total_needed)
                .then(|| block.receive_fold(partner, distance, output.len));
            if partner < size && (!is_right || is_total_needed) {
                block.send(partner, total);
            }
            block.next_stage();

            let Some(theirs) = theirs else { continue };
            if is_total_needed {
                total = if is_right {
                    block.combine(theirs, total)
                } else {
                    block.combine(total, theirs)
                };
            }
            if is_right && rank < 2 * distance {
                block.fold(theirs, prefix, output, true);
            } else if is_right {
                prefix = Some(prefix.map_or(theirs, |prefix| block.combine(theirs, prefix)));
            }
        }
    };
    Schedule {
        blocks: count.div_ceil(chunk),
        under_way: 2,
        hears_everyone: false,
        write: Box::new(write),
    }
}
