//! Reductions in shared memory. Whoever folds has every rank's raw operand, so the order is the tree's.

use super::round::{Operands, Own, RoundView};
use super::rounds;
use crate::backend::collective::{piece, share};
use crate::backend::{OpError, Parts};
use crate::reduce::Reducer;
use crate::sys::{copy_shared, swap_shared};

const LINE: usize = 64;

/// Whether reading every peer's whole buffer costs less than a second round.
#[inline]
pub(super) fn is_small(view: &RoundView<'_>, len: usize, is_oversubscribed: bool) -> bool {
    let worth_a_round = if is_oversubscribed { 64 << 10 } else { 2 << 10 };
    len <= LINE || (len <= view.segment.layout.tray && len * (view.step.size - 1) <= worth_a_round)
}

#[inline]
pub(super) async fn reduce_whole(
    view: &mut RoundView<'_>,
    data: &mut [u8],
    reducer: &Reducer<'_>,
    root: Option<usize>,
) -> Result<(), OpError> {
    view.post(data);
    view.next_round().await?;
    if root.is_none_or(|root| root == view.step.rank) {
        view.fold(reducer, view.step.size, Operands::Posts, Own::Replace(data), false);
    }
    Ok(())
}

/// The buffer goes in chunks, each divided into a stripe for every rank. In one round a rank folds
/// its stripe of one chunk, collects the others' results for the chunk before, and hands out its
/// operands for the chunk after.
pub(super) async fn reduce_striped(
    view: &mut RoundView<'_>,
    data: &mut [u8],
    reducer: &Reducer<'_>,
    root: Option<usize>,
) -> Result<(), OpError> {
    let (rank, size, len) = (view.step.rank, view.step.size, data.len());
    let halves = if view.shares_by_tray() { 2 } else { 1 };
    let room = view.segment.layout.tray / halves;
    let grain = grain(reducer);
    let chunk_len = room / grain * grain * size;
    let chunks = rounds(len, chunk_len);
    let stripe =
        |chunk: usize, owner: usize| share(piece(0..len, chunk, chunk_len), owner, size, grain);
    let offset = |chunk: usize| chunk % halves * room;
    let wants_result = root.is_none_or(|root| root == rank);

    for round in 0..chunks + 2 {
        if let Some(chunk) = round.checked_sub(1).filter(|&chunk| chunk < chunks) {
            let own = &mut data[stripe(chunk, rank)];
            let own = if wants_result { Own::Replace(own) } else { Own::Keep(own) };
            view.fold(
                reducer,
                size,
                Operands::Trays { offset: offset(chunk) },
                own,
                root != Some(rank),
            );
        }
        for peer in view.peers() {
            // Between two ranks, an operand takes the very place of a result. The last stripe may be shorter.
            if view.shares_by_tray() && wants_result && (2..chunks - 1).contains(&round) {
                let (earlier, later) = data.split_at_mut(round * chunk_len);
                let (result, operand) =
                    (&mut earlier[stripe(round - 2, peer)], &later[stripe(0, peer)]);
                swap_shared(result, view.tray(peer, offset(round), operand.len()), operand);
                continue;
            }
            if let Some(chunk) = round.checked_sub(2).filter(|_| wants_result) {
                let result = &mut data[stripe(chunk, peer)];
                copy_shared(result, view.shared_result(peer, offset(chunk), result.len()));
            }
            if round < chunks {
                let operand = &data[stripe(round, peer)];
                copy_shared(view.tray(peer, offset(round), operand.len()), operand);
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
    input: &[u8],
    output: &mut [u8],
    parts: &Parts,
    reducer: &Reducer<'_>,
) -> Result<(), OpError> {
    let per_round = whole_elements(view.segment.layout.tray, reducer);
    for round in 0..rounds(parts.longest(), per_round) {
        view.hand_out(input, |peer| parts.piece(peer, round, per_round));
        view.next_round().await?;
        let result = piece(0..output.len(), round, per_round);
        let own =
            Own::Into(&input[parts.piece(view.step.rank, round, per_round)], &mut output[result]);
        view.fold(reducer, view.step.size, Operands::Trays { offset: 0 }, own, false);
    }
    Ok(())
}

pub(super) async fn scan(
    view: &mut RoundView<'_>,
    data: &mut [u8],
    reducer: &Reducer<'_>,
    is_inclusive: bool,
) -> Result<(), OpError> {
    let per_round = whole_elements(view.segment.layout.tray, reducer);
    let prefix = view.step.rank + usize::from(is_inclusive);
    for round in 0..rounds(data.len(), per_round) {
        let range = piece(0..data.len(), round, per_round);
        if view.step.rank + 1 < view.step.size {
            view.post(&data[range.clone()]);
        }
        view.next_round().await?;
        if prefix > 0 {
            view.fold(reducer, prefix, Operands::Posts, Own::Replace(&mut data[range]), false);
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
