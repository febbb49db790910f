//! A short cut for calls of one round whose peers are there already, or nearly.
//!
//! Such a call costs two trips of a cache line, and setting up a future that could wait for long would
//! cost more than those. Each arm does the same first round as its collective, which takes over if need be.

use super::desk::{Desk, Operands, Own};
use super::{moves, reductions};
use crate::engine::{Collective, Reducer};
use crate::sys::copy_shared;

/// No cell is smaller.
const SHORT: usize = crate::engine::MAX_USER_ELEMENT;

/// Returns whether the call is done. It runs no code of the user's, and takes microseconds at most.
#[inline(always)]
pub(super) fn attempt(desk: &mut Desk<'_>, work: &mut Collective<'_>) -> bool {
    let (rank, size) = (desk.step.rank, desk.step.size);
    match work {
        Collective::Barrier => desk.try_next_round(),
        Collective::Reduce { data, reducer: reducer @ Reducer::BuiltIn(..), root: None }
            if reductions::is_small(desk, data.len(), false) =>
        {
            desk.post(data);
            then(desk, |desk| desk.fold(reducer, size, Operands::Posts, Own::Replace(data), false))
        }
        Collective::ReduceScatter {
            input,
            output,
            parts,
            reducer: reducer @ Reducer::BuiltIn(..),
        } if parts.longest() <= SHORT => {
            desk.hand_out(input, |peer| parts.of(peer));
            let own = Own::Into(&input[parts.of(rank)], output);
            then(desk, |desk| desk.fold(reducer, size, Operands::Trays { offset: 0 }, own, false))
        }
        Collective::Broadcast { data, root } if data.len() <= SHORT && *root == rank => {
            desk.post(data);
            desk.try_next_round()
        }
        Collective::Broadcast { data, root } if data.len() <= SHORT => {
            then(desk, |desk| copy_shared(data, desk.posted(*root, data.len())))
        }
        Collective::AllGather { input, output, parts } if parts.longest() <= SHORT => {
            desk.post(input);
            output[parts.of(rank)].copy_from_slice(input);
            then(desk, |desk| moves::collect_posts(desk, output, |peer| parts.of(peer)))
        }
        Collective::Exchange { input, sends, output, receives, longest: Some(..=SHORT) } => {
            desk.hand_out(input, |peer| sends.of(peer));
            then(desk, |desk| {
                moves::collect_trays(desk, &input[sends.of(rank)], output, |peer| receives.of(peer))
            })
        }
        _ => false,
    }
}

#[inline(always)]
fn then<'a>(desk: &mut Desk<'a>, finish: impl FnOnce(&mut Desk<'a>)) -> bool {
    desk.try_next_round().then(|| finish(desk)).is_some()
}
