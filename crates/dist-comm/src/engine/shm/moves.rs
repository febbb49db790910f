//! Collectives in shared memory that only move data.

use std::ops::Range;

use super::desk::Desk;
use super::rounds;
use crate::engine::collective::piece;
use crate::engine::{Parts, Stop};
use crate::sys::{copy_past_cache, copy_shared};

/// An output this long has left the caches by the time that its last part is written.
const BEYOND_CACHE: usize = 16 << 20;

/// Fills the part `range` of `output`.
#[inline]
fn deliver(output: &mut [u8], range: Range<usize>, bytes: &[u8]) {
    if output.len() < BEYOND_CACHE {
        copy_shared(&mut output[range], bytes);
    } else {
        copy_past_cache(&mut output[range], bytes);
    }
}

/// The root writes one piece while the rest read the last, so even a modest buffer goes in several.
pub(super) async fn broadcast(
    desk: &mut Desk<'_>,
    data: &mut [u8],
    root: usize,
    is_crowded: bool,
) -> Result<(), Stop> {
    let room = desk.segment.layout.tray;
    let per_round = if is_crowded {
        room
    } else {
        (data.len() / 8).next_multiple_of(64).max(8 << 10).min(room)
    };
    for round in 0..rounds(data.len(), per_round) {
        let range = piece(0..data.len(), round, per_round);
        let bytes = &mut data[range];
        if desk.step.rank == root {
            desk.post(bytes);
        }
        desk.next_round().await?;
        if desk.step.rank != root {
            copy_shared(bytes, desk.posted(root, bytes.len()));
        }
    }
    Ok(())
}

pub(super) async fn all_gather(
    desk: &mut Desk<'_>,
    input: &[u8],
    output: &mut [u8],
    parts: &Parts,
) -> Result<(), Stop> {
    let per_round = desk.segment.layout.tray;
    for round in 0..rounds(parts.longest(), per_round) {
        let own = &input[piece(0..input.len(), round, per_round)];
        desk.post(own);
        // While it is still in the nearest cache.
        deliver(output, parts.piece(desk.step.rank, round, per_round), own);
        desk.next_round().await?;
        collect_posts(desk, output, |peer| parts.piece(peer, round, per_round));
    }
    Ok(())
}

#[inline]
pub(super) fn collect_posts(
    desk: &Desk<'_>,
    output: &mut [u8],
    piece: impl Fn(usize) -> Range<usize>,
) {
    for peer in desk.peers() {
        deliver(output, piece(peer), desk.posted(peer, piece(peer).len()));
    }
}

pub(super) async fn exchange(
    desk: &mut Desk<'_>,
    (input, sends): (&[u8], &Parts),
    (output, receives): (&mut [u8], &Parts),
    longest: usize,
) -> Result<(), Stop> {
    let per_round = desk.segment.layout.tray;
    for round in 0..rounds(longest, per_round) {
        desk.hand_out(input, |peer| sends.piece(peer, round, per_round));
        desk.next_round().await?;
        let own = &input[sends.piece(desk.step.rank, round, per_round)];
        collect_trays(desk, own, output, |peer| receives.piece(peer, round, per_round));
    }
    Ok(())
}

#[inline]
pub(super) fn collect_trays(
    desk: &mut Desk<'_>,
    own: &[u8],
    output: &mut [u8],
    piece: impl Fn(usize) -> Range<usize>,
) {
    deliver(output, piece(desk.step.rank), own);
    for peer in desk.peers() {
        deliver(output, piece(peer), desk.tray(peer, 0, piece(peer).len()));
    }
}
