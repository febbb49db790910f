//! One rank's view of the shared memory during a collective: the cells that it holds this round.
//!
//! All access to data goes through here. Each slice borrows the desk and ending a round needs it
//! exclusively, so no slice outlives the round in which [`Lockstep`] makes it safe.

use std::ops::Range;
use std::slice;

use super::lockstep::Lockstep;
use super::segment::Segment;
use crate::backend::OpError;
use crate::progress::{activity, until};
use crate::reduce::{Operand, Reducer, Target};
use crate::sys;
use crate::transport::LinkError;
use crate::types::{Fingerprint, Group};

/// With one reader, a longer post goes by tray: writing lines just read saves their trip back.
const LONG_POST: usize = 2048;

pub(super) struct RoundView<'a> {
    pub segment: &'a Segment,
    pub step: &'a mut Lockstep,
    pub group: &'a Group,
    pub call: Fingerprint,
    /// How often to look for the peers before a wait begins in earnest.
    pub spins: u32,
    /// Set while the call's first round is published already, by an attempt to make it at once.
    pub is_ahead: &'a mut bool,
}

/// Where the peers' operands of a fold lie.
#[derive(Clone, Copy)]
pub(super) enum Operands {
    Posts,
    Trays { offset: usize },
}

/// This rank's own operand, and what becomes of it.
pub(super) enum Own<'a> {
    Replace(&'a mut [u8]),
    Keep(&'a [u8]),
    Into(&'a [u8], &'a mut [u8]),
}

impl RoundView<'_> {
    #[inline]
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.step.rank, self.step.size);
        // Each begins after itself, so that all do not read the same peer's lines at once.
        (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
    }

    #[inline]
    fn only_peer(&self) -> Option<usize> {
        (self.step.size == 2).then(|| 1 - self.step.rank)
    }

    /// Ends the round, and waits until every rank has, in the same call.
    #[inline]
    pub(super) async fn next_round(&mut self) -> Result<(), OpError> {
        if std::mem::take(self.is_ahead) || !self.publish() {
            until(|| look_for_peers(self.step, self.segment, self.group)).await?;
        }
        activity::progress();
        self.find_mismatch()
            .map_or(Ok(()), |(rank, theirs)| Err(OpError::Mismatch { rank, theirs }))
    }

    /// [`next_round`](Self::next_round), if it needs no real wait and no error. If it does, the call
    /// must be run again from its start, and no cell is written until it has come this far.
    #[inline(always)]
    pub(super) fn try_next_round(&mut self) -> bool {
        *self.is_ahead = !self.publish() || self.find_mismatch().is_some();
        !*self.is_ahead
    }

    /// Returns whether every rank has published too, within a moment.
    #[inline(always)]
    fn publish(&mut self) -> bool {
        let Self { segment, step, group, call, spins, .. } = self;
        // SAFETY: the board is this rank's to write until it publishes.
        unsafe { segment.fingerprint(step.own_board()).write(*call) };
        step.publish(*segment);
        let is_late = step.missing(*segment).is_some();
        step.wake_sleepers(*segment, |sleeper| wake(group, sleeper));
        let has_all_come = |_| step.missing(*segment).inspect(|_| std::hint::spin_loop()).is_none();
        !is_late || (0..*spins).any(has_all_come)
    }

    #[inline(always)]
    fn find_mismatch(&self) -> Option<(usize, Fingerprint)> {
        for rank in self.peers() {
            // SAFETY: every rank has published, so its board is complete and stays so for this round.
            let theirs = unsafe { self.segment.fingerprint(self.step.board_of(rank)).read() };
            if theirs != self.call {
                return Some((rank, theirs));
            }
        }
        None
    }

    #[inline(always)]
    fn post_place(&self, board: usize, len: usize) -> *mut u8 {
        match self.only_peer().filter(|_| len > LONG_POST) {
            Some(peer) => self.segment.tray(self.step.tray(peer), 0, len),
            None => self.segment.board(board, len),
        }
    }

    /// Leaves `bytes` for all to read next round. Call it after reading this round's posts.
    #[inline(always)]
    pub(super) fn post(&mut self, bytes: &[u8]) {
        if *self.is_ahead {
            return;
        }
        let place = self.post_place(self.step.own_board(), bytes.len());
        // SAFETY: the cell is this rank's to write, and `&mut self` ends every other view of it.
        sys::copy_shared(unsafe { slice::from_raw_parts_mut(place, bytes.len()) }, bytes);
    }

    /// The `len` bytes that `peer` posted last round.
    #[inline]
    pub(super) fn posted(&self, peer: usize, len: usize) -> &[u8] {
        // SAFETY: nobody else writes the cell during this round, and writing here needs `&mut self`.
        unsafe { slice::from_raw_parts(self.post_place(self.step.board_of(peer), len), len) }
    }

    /// Holds what `peer` left in it last round; what is left in it now goes to `peer`.
    #[inline]
    pub(super) fn tray(&mut self, peer: usize, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the tray is this rank's alone for this round, and `&mut self` ends every other view.
        unsafe {
            slice::from_raw_parts_mut(self.segment.tray(self.step.tray(peer), offset, len), len)
        }
    }

    /// Leaves each peer its piece of `input` for next round.
    #[inline]
    pub(super) fn hand_out(&mut self, input: &[u8], piece: impl Fn(usize) -> Range<usize>) {
        for peer in self.peers() {
            if !*self.is_ahead {
                let piece = &input[piece(peer)];
                sys::copy_shared(self.tray(peer, 0, piece.len()), piece);
            }
        }
    }

    /// Folds the first `ranks` ranks' operands. With `should_share`, the result also goes where
    /// [`shared_result`](Self::shared_result) finds it next round.
    #[inline(always)]
    pub(super) fn fold(
        &mut self,
        reducer: &Reducer<'_>,
        ranks: usize,
        operands: Operands,
        own: Own<'_>,
        should_share: bool,
    ) {
        let none = std::ptr::null_mut();
        let (own, output, len) = match own {
            Own::Replace(data) => {
                let place = data.as_mut_ptr();
                (place.cast_const(), place, data.len())
            }
            Own::Keep(data) => (data.as_ptr(), none, data.len()),
            Own::Into(input, output) => {
                assert_eq!(input.len(), output.len());
                (input.as_ptr(), output.as_mut_ptr(), input.len())
            }
        };
        let shared = match (operands, self.only_peer()) {
            _ if !should_share => none,
            (Operands::Trays { offset }, Some(peer)) => {
                self.segment.tray(self.step.tray(peer), offset, len)
            }
            _ => self.segment.board(self.step.own_board(), len),
        };
        let (ptr, copy) = if output.is_null() { (shared, none) } else { (output, shared) };
        assert!(!ptr.is_null());
        let operand = |rank: usize| {
            let ptr = match operands {
                _ if rank == self.step.rank => own,
                Operands::Posts => self.post_place(self.step.board_of(rank), len),
                Operands::Trays { offset } => self.segment.tray(self.step.tray(rank), offset, len),
            };
            Operand { ptr, partial: false }
        };
        // SAFETY: every pointer was checked for `len` bytes, in the caller's slices or in cells that
        // this rank may read; the targets are ones that it may write. A target is an operand exactly,
        // or apart from all of them.
        unsafe {
            reducer.fold(
                len / reducer.raw_size(),
                ranks,
                operand,
                Target { ptr, copy, partial: false },
            )
        };
    }

    /// The `len` bytes that `owner` folded from the trays at `offset` last round, and shared.
    #[inline]
    pub(super) fn shared_result(&mut self, owner: usize, offset: usize, len: usize) -> &[u8] {
        if self.only_peer().is_some() {
            self.tray(owner, offset, len)
        } else {
            self.posted(owner, len)
        }
    }

    /// Whether results travel back in the tray that brought their operand, which then needs two halves.
    pub(super) fn shares_by_tray(&self) -> bool {
        self.only_peer().is_some()
    }
}

/// `None` while a rank is missing.
#[inline]
fn look_for_peers(
    step: &mut Lockstep,
    segment: &Segment,
    group: &Group,
) -> Option<Result<(), OpError>> {
    let mut missing = step.missing(segment);
    while let Some(rank) = missing {
        // It published before it left, if it ever did, so only a look after this one is final.
        let has_exited = group.members[rank].has_exited();
        if !(has_exited || activity::is_about_to_park()) {
            return None;
        }
        step.arm_wakeup(segment, rank);
        missing = step.missing(segment);
        if missing == Some(rank) {
            return has_exited.then_some(Err(OpError::Gone { rank, link: LinkError::Closed }));
        }
    }
    Some(Ok(()))
}

#[cold]
fn wake(group: &Group, sleeper: usize) {
    if let (Some(doorbell), Ok(bell)) =
        (&group.process.doorbell, sys::local_address(&group.members[sleeper].doorbell_name()))
    {
        doorbell.ring(&bell);
    }
}
