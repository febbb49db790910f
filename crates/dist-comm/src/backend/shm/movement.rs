//! Collectives in shared memory that only move data.

use std::ops::Range;

use super::round::RoundView;
use super::rounds;
use crate::backend::collective::piece;
use crate::backend::{Input, OpResult, Output, Parts};
use crate::sys::{copy_non_temporal, copy_shared};

/// An output this long cannot stay in the caches anyway, so it is written past them. That saves
/// reading it from memory first.
const BEYOND_CACHE: usize = 16 << 20;

/// Fills the part `range` of `output`.
#[inline]
fn deliver(output: &mut Output<'_>, range: Range<usize>, bytes: &[u8]) {
    if output.len() < BEYOND_CACHE {
        copy_shared(&mut output[range], bytes);
    } else {
        copy_non_temporal(&mut output[range], bytes);
    }
}

/// The root writes one piece while the rest read the last, so even a modest buffer goes in several.
pub(super) async fn broadcast(
    view: &mut RoundView<'_>,
    data: &mut [u8],
    root: usize,
    is_oversubscribed: bool,
) -> OpResult {
    let room = view.segment.layout.staging;
    let per_round = if is_oversubscribed {
        room
    } else {
        (data.len() / 8).next_multiple_of(64).max(8 << 10).min(room)
    };
    for round in 0..rounds(data.len(), per_round) {
        let range = piece(0..data.len(), round, per_round);
        let bytes = &mut data[range];
        if view.group.rank == root {
            view.write_slot(bytes);
        }
        view.next_round().await?;
        if view.group.rank != root {
            copy_shared(bytes, view.read_slot(root, bytes.len()));
        }
    }
    Ok(())
}

pub(super) async fn all_gather(
    view: &mut RoundView<'_>,
    input: &[u8],
    output: &mut Output<'_>,
    parts: &Parts,
) -> OpResult {
    let per_round = view.segment.layout.staging;
    for round in 0..rounds(parts.longest(), per_round) {
        let own = &input[piece(0..input.len(), round, per_round)];
        stage_own(view, own, output, parts.piece(view.group.rank, round, per_round));
        view.next_round().await?;
        gather_slots(view, output, |peer| parts.piece(peer, round, per_round));
    }
    Ok(())
}

/// Puts a piece of this rank's part of an all-gather in its slot, and at `range` of `output`. An empty
/// `input` means that it is there already.
#[inline]
pub(super) fn stage_own(
    view: &mut RoundView<'_>,
    input: &[u8],
    output: &mut Output<'_>,
    range: Range<usize>,
) {
    if input.is_empty() {
        return view.write_slot(&output[range]);
    }
    view.write_slot(input);
    // Copied before the wait, while the input is still in the nearest cache.
    deliver(output, range, input);
}

#[inline]
pub(super) fn gather_slots(
    view: &RoundView<'_>,
    output: &mut Output<'_>,
    piece: impl Fn(usize) -> Range<usize>,
) {
    for peer in view.peers() {
        deliver(output, piece(peer), view.read_slot(peer, piece(peer).len()));
    }
}

pub(super) async fn exchange(
    view: &mut RoundView<'_>,
    (input, sends): (&Input<'_>, &Parts),
    (output, receives): (&mut Output<'_>, &Parts),
    longest: usize,
) -> OpResult {
    let per_round = view.segment.layout.staging;
    for round in 0..rounds(longest, per_round) {
        view.scatter(input, |peer| sends.piece(peer, round, per_round));
        view.next_round().await?;
        let own = &input[sends.piece(view.group.rank, round, per_round)];
        gather_staged(view, own, output, |peer| receives.piece(peer, round, per_round));
    }
    Ok(())
}

#[inline]
pub(super) fn gather_staged(
    view: &mut RoundView<'_>,
    own: &[u8],
    output: &mut Output<'_>,
    piece: impl Fn(usize) -> Range<usize>,
) {
    deliver(output, piece(view.group.rank), own);
    for peer in view.peers() {
        deliver(output, piece(peer), view.staging(peer, 0, piece(peer).len()));
    }
}
