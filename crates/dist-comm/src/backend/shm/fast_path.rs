//! A short cut for calls of one round whose peers are there already, or nearly.
//!
//! Such a call costs two trips of a cache line, and setting up a future that could wait for long would
//! cost more than those. Each arm does the same first round as its collective, which takes over if need be.

use super::round::{Operands, Own, RoundView};
use super::{movement, reductions};
use crate::backend::Collective;
use crate::reduce::Reducer;
use crate::sys::copy_shared;

/// No cell is smaller.
const SHORT: usize = crate::reduce::MAX_USER_ELEMENT;

/// Returns whether the call is done. It runs no code of the user's, and takes microseconds at most.
#[inline(always)]
pub(super) fn attempt(view: &mut RoundView<'_>, work: &mut Collective<'_>) -> bool {
    let (rank, size) = (view.step.rank, view.step.size);
    match work {
        Collective::Barrier => view.try_next_round(),
        Collective::Reduce { data, reducer: reducer @ Reducer::BuiltIn(..), root: None }
            if reductions::is_small(view, data.len(), false) =>
        {
            view.post(data);
            then(view, |view| view.fold(reducer, size, Operands::Posts, Own::Replace(data), false))
        }
        Collective::ReduceScatter {
            input,
            output,
            parts,
            reducer: reducer @ Reducer::BuiltIn(..),
        } if parts.longest() <= SHORT => {
            view.hand_out(input, |peer| parts.of(peer));
            let own = Own::Into(&input[parts.of(rank)], output);
            then(view, |view| view.fold(reducer, size, Operands::Trays { offset: 0 }, own, false))
        }
        Collective::Broadcast { data, root } if data.len() <= SHORT && *root == rank => {
            view.post(data);
            view.try_next_round()
        }
        Collective::Broadcast { data, root } if data.len() <= SHORT => {
            then(view, |view| copy_shared(data, view.posted(*root, data.len())))
        }
        Collective::AllGather { input, output, parts } if parts.longest() <= SHORT => {
            view.post(input);
            output[parts.of(rank)].copy_from_slice(input);
            then(view, |view| movement::collect_posts(view, output, |peer| parts.of(peer)))
        }
        Collective::Exchange { input, sends, output, receives, longest: Some(..=SHORT) } => {
            view.hand_out(input, |peer| sends.of(peer));
            then(view, |view| {
                movement::collect_trays(view, &input[sends.of(rank)], output, |peer| {
                    receives.of(peer)
                })
            })
        }
        _ => false,
    }
}

#[inline(always)]
fn then<'a>(view: &mut RoundView<'a>, finish: impl FnOnce(&mut RoundView<'a>)) -> bool {
    view.try_next_round().then(|| finish(view)).is_some()
}
