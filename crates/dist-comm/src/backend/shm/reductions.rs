//! Reductions in shared memory. A rank that reduces an element reads every rank's raw operand for it,
//! so the order is always the pairwise tree's.

use super::round::{OperandsIn, RoundView};
use super::rounds;
use crate::backend::collective::{piece, share};
use crate::backend::reduce_buffers::Own;
use crate::backend::{Input, OpResult, Parts, ReduceBuffers};
use crate::reduce::Reducer;
use crate::sys::{copy_shared, swap_shared};

const LINE: usize = 64;

/// Whether reading every peer's whole buffer costs less than a second round.
#[inline]
pub(super) fn is_small(view: &RoundView<'_>, len: usize, is_oversubscribed: bool) -> bool {
    let worth_a_round = if is_oversubscribed { 64 << 10 } else { 2 << 10 };
    len <= LINE
        || (len <= view.segment.layout.staging && len * (view.group.size() - 1) <= worth_a_round)
}

/// One round, after which each rank that wants the result reduces all of the buffer by itself.
#[inline]
pub(super) async fn reduce_whole(
    view: &mut RoundView<'_>,
    data: &mut ReduceBuffers<'_>,
    reducer: &Reducer<'_>,
    root: Option<usize>,
) -> OpResult {
    view.write_slot(data.operand());
    view.next_round().await?;
    if root.is_none_or(|root| root == view.group.rank) {
        let own = data.own(0..data.len());
        view.reduce(reducer, view.group.size(), OperandsIn::Slots, own, false);
    }
    Ok(())
}

/// The buffer goes in chunks, each divided into a stripe for every rank. In one round a rank reduces
/// its stripe of one chunk, collects the others' results for the chunk before, and stages its
/// operands for the chunk after.
pub(super) async fn reduce_striped(
    view: &mut RoundView<'_>,
    data: &mut ReduceBuffers<'_>,
    reducer: &Reducer<'_>,
    root: Option<usize>,
) -> OpResult {
    let (rank, size, len) = (view.group.rank, view.group.size(), data.len());
    // With two ranks a staging buffer carries operands one way and results the other, in two halves.
    let halves = if view.only_peer().is_some() { 2 } else { 1 };
    let room = view.segment.layout.staging / halves;
    let grain = grain(reducer);
    let chunk_len = room / grain * grain * size;
    let chunks = rounds(len, chunk_len);
    let stripe =
        |chunk: usize, owner: usize| share(piece(0..len, chunk, chunk_len), owner, size, grain);
    let offset = |chunk: usize| chunk % halves * room;
    let wants_result = root.is_none_or(|root| root == rank);

    for round in 0..chunks + 2 {
        if let Some(chunk) = round.checked_sub(1).filter(|&chunk| chunk < chunks) {
            let own = stripe(chunk, rank);
            let own = if wants_result { data.own(own) } else { Own::Keep(&data.operand()[own]) };
            view.reduce(reducer, size, OperandsIn::Staging(offset(chunk)), own, root != Some(rank));
        }
        for peer in view.peers() {
            // With two ranks the next operand goes exactly where the last result lies, so one pass swaps
            // them. The last chunk is left out, because its stripes may be shorter.
            if view.only_peer().is_some() && wants_result && (2..chunks - 1).contains(&round) {
                let (result, operand) =
                    data.result_and_operand(stripe(round - 2, peer), stripe(round, peer));
                swap_shared(result, view.staging(peer, offset(round), operand.len()), operand);
                continue;
            }
            if let Some(chunk) = round.checked_sub(2).filter(|_| wants_result) {
                let result = &mut data.output[stripe(chunk, peer)];
                copy_shared(result, view.shared_result(peer, offset(chunk), result.len()));
            }
            if round < chunks {
                let operand = &data.operand()[stripe(round, peer)];
                copy_shared(view.staging(peer, offset(round), operand.len()), operand);
            }
        }
        if round <= chunks {
            view.next_round().await?;
        }
    }
    Ok(())
}

pub(super) async fn reduce_scatter(
    view: &mut RoundView<'_>,
    input: &Input<'_>,
    output: &mut [u8],
    parts: &Parts,
    reducer: &Reducer<'_>,
) -> OpResult {
    let per_round = whole_elements(view.segment.layout.staging, reducer);
    for round in 0..rounds(parts.longest(), per_round) {
        view.scatter(input, |peer| parts.piece(peer, round, per_round));
        view.next_round().await?;
        let result = piece(0..output.len(), round, per_round);
        let own =
            Own::Into(&input[parts.piece(view.group.rank, round, per_round)], &mut output[result]);
        view.reduce(reducer, view.group.size(), OperandsIn::Staging(0), own, false);
    }
    Ok(())
}

pub(super) async fn scan(
    view: &mut RoundView<'_>,
    data: &mut ReduceBuffers<'_>,
    reducer: &Reducer<'_>,
    is_inclusive: bool,
) -> OpResult {
    let per_round = whole_elements(view.segment.layout.staging, reducer);
    let prefix = view.group.rank + usize::from(is_inclusive);
    for round in 0..rounds(data.len(), per_round) {
        let range = piece(0..data.len(), round, per_round);
        if view.group.rank + 1 < view.group.size() {
            view.write_slot(&data.operand()[range.clone()]);
        }
        view.next_round().await?;
        if prefix > 0 {
            view.reduce(reducer, prefix, OperandsIn::Slots, data.own(range), false);
        }
    }
    Ok(())
}

/// Stripes begin at multiples of this, so that two ranks share neither an element nor, if possible, a line.
pub(super) fn grain(reducer: &Reducer<'_>) -> usize {
    if LINE.is_multiple_of(reducer.raw_size()) { LINE } else { reducer.raw_size() }
}

fn whole_elements(room: usize, reducer: &Reducer<'_>) -> usize {
    room - room % reducer.raw_size()
}
