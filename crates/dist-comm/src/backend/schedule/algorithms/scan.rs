//! Scans by recursive doubling. Each prefix is reduced by the pairwise tree of its own length.

use super::distances;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule};

pub(crate) fn scan(size: usize, count: usize, chunk: usize, inclusive: bool) -> Schedule<'static> {
    let generate = move |index, block: &mut Block| {
        let (rank, output) = (block.rank, Area::Output.at(piece(0..count, index, chunk)));
        // `total` is the value of this rank's whole subtree, and `prefix` that of the subtree's
        // ranks up to this one.
        let (mut total, mut prefix) = (output, inclusive.then_some(output));
        for distance in distances(size) {
            let (partner, is_right) = (rank ^ distance, rank & distance != 0);
            // Only ranks further right ever need the total of the two subtrees.
            let is_total_needed = (rank / (2 * distance) + 1) * 2 * distance < size;
            let theirs = (is_right || is_total_needed)
                .then(|| block.receive_subtree(partner, distance, output.len));
            if partner < size && (!is_right || is_total_needed) {
                block.send(partner, total);
            }
            block.next_stage();

            let Some(theirs) = theirs else { continue };
            if is_total_needed {
                let (left, right) = if is_right { (theirs, total) } else { (total, theirs) };
                total = block.combine(left, right);
            }
            if is_right && rank < 2 * distance {
                block.reduce(theirs, prefix, output, true);
            } else if is_right {
                prefix = Some(prefix.map_or(theirs, |prefix| block.combine(theirs, prefix)));
            }
        }
    };
    Schedule::new(count.div_ceil(chunk), false, generate)
}
