//! One rank's view of the segment during a collective: the cells that it may touch in this round.
//!
//! All access to a segment's data goes through [`RoundView`]. Each slice borrows the view, and ending a
//! round needs the view exclusively, so no slice outlives the round in which [`Lockstep`] makes it safe.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dist_rdzv::guest::DefaultFloatMode;

use super::lockstep::Lockstep;
use super::segment::{INLINE, Segment};
use crate::backend::reduce_buffers::Own;
use crate::backend::{Input, OpError, OpResult};
use crate::progress::{Doorbell, activity, until};
use crate::reduce::{Operand, Reducer, Target};
use crate::sys;
use crate::transport::LinkError;
use crate::types::{Call, Fingerprint, Group, LocalSocket};

/// How often to look for the peers before a real wait begins: for about a microsecond or two.
const SPINS: u32 = 64;
/// With two ranks, a payload above this size goes in the staging buffer and not in the slot. This rank
/// has just read that buffer, so its lines are in its CPU's cache already.
const LONG_PAYLOAD: usize = 2048;

/// What lasts from call to call.
pub(super) struct State {
    pub segment: Segment,
    pub lockstep: Lockstep,
    pub doorbell: Arc<Doorbell>,
    /// Ranks take turns on the cores, so a round costs far more than the bytes that it moves.
    pub is_oversubscribed: bool,
    /// Set when the fast path has published a call's first round but could not finish it.
    pub is_published: bool,
}

pub(super) struct RoundView<'a> {
    pub segment: &'a Segment,
    pub group: &'a Group,
    lockstep: &'a mut Lockstep,
    doorbell: &'a Doorbell,
    call: Fingerprint,
    spins: u32,
    is_published: &'a mut bool,
}

/// Where the peers' operands of a reduction lie.
#[derive(Clone, Copy)]
pub(super) enum OperandsIn {
    Slots,
    /// In the staging buffers, at this offset.
    Staging(usize),
}

impl<'a> RoundView<'a> {
    #[inline(always)]
    pub(super) fn new(state: &'a mut State, group: &'a Group, call: &Call) -> Self {
        let State { segment, lockstep, doorbell, is_oversubscribed, is_published } = state;
        let spins = if *is_oversubscribed { 0 } else { SPINS };
        Self { segment, group, lockstep, doorbell, call: call.fingerprint, spins, is_published }
    }

    /// The other ranks. Each rank begins after itself, so that all do not read one peer's lines at once.
    #[inline]
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.lockstep.rank, self.lockstep.size);
        (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
    }

    /// With two ranks, the other one. Results then return in the staging buffer that their operand came in.
    #[inline]
    pub(super) fn only_peer(&self) -> Option<usize> {
        (self.lockstep.size == 2).then(|| 1 - self.lockstep.rank)
    }

    /// Publishes this round, and waits until every rank has published it for the same call.
    #[inline]
    pub(super) async fn next_round(&mut self) -> OpResult {
        if std::mem::take(self.is_published) || self.publish(|| ()).is_none() {
            until(|| look_for_peers(self.lockstep, self.segment, self.group)).await?;
        }
        activity::mark_progress();
        self.find_mismatch()
            .map_or(Ok(()), |(rank, theirs)| Err(OpError::Mismatch { rank, theirs }))
    }

    /// Starts to take this rank's next slot from the caches of the peers, who have finished reading it, so
    /// that the line is on its way while this call returns. It pays only after a call that fit in that line.
    #[inline(always)]
    pub(super) fn prepare_slot(&self, len: usize) {
        if len <= INLINE {
            sys::prefetch_for_write(self.segment.fingerprint(self.lockstep.own_slot()).cast(), 1);
        }
    }

    /// Publishes this round, spins briefly, and calls `finish`. Returns false instead if a peer is late
    /// or made another call. The caller must then restart the collective on the slow path, which skips
    /// the writes that were published already.
    #[inline(always)]
    pub(super) fn try_next_round(&mut self, finish: impl FnOnce(&mut Self)) -> bool {
        self.try_next_round_with(|| (), |view, ()| finish(view))
    }

    /// Likewise, and gives `finish` what `meanwhile` makes. That runs while the peers' cache lines are on
    /// their way, so a few nanoseconds of work in it cost nothing.
    #[inline(always)]
    pub(super) fn try_next_round_with<T>(
        &mut self,
        meanwhile: impl FnOnce() -> T,
        finish: impl FnOnce(&mut Self, T),
    ) -> bool {
        if let Some(made) = self.publish(meanwhile)
            && self.find_mismatch().is_none()
        {
            *self.is_published = false;
            finish(self, made);
            return true;
        }
        *self.is_published = true;
        false
    }

    /// Returns what `meanwhile` makes, if every rank has published too within a short spin.
    #[inline(always)]
    fn publish<T>(&mut self, meanwhile: impl FnOnce() -> T) -> Option<T> {
        let Self { segment, lockstep, group, doorbell, call, spins, .. } = self;
        // SAFETY: no other rank touches this rank's slot until it publishes.
        unsafe { segment.fingerprint(lockstep.own_slot()).write(*call) };
        lockstep.publish(*segment);
        let is_late = lockstep.missing(*segment).is_some();
        let made = meanwhile();
        lockstep.wake_sleepers(*segment, |sleeper| wake(doorbell, group, sleeper));
        let mut spins_left = *spins;
        while is_late && let Some(peer) = lockstep.missing(*segment) {
            // The flag is found once, so that each look is a load and little else.
            let (flag, round) = lockstep.awaited(peer);
            let flag = segment.flag(flag);
            while flag.load(Ordering::Relaxed) != round {
                spins_left = spins_left.checked_sub(1)?;
                std::hint::spin_loop();
            }
        }
        Some(made)
    }

    #[inline(always)]
    fn find_mismatch(&self) -> Option<(usize, Fingerprint)> {
        for rank in self.peers() {
            // SAFETY: every rank has published, so its slot is complete and stays so for this round.
            let theirs = unsafe { self.segment.fingerprint(self.lockstep.slot_of(rank)).read() };
            if theirs != self.call {
                return Some((rank, theirs));
            }
        }
        None
    }

    /// Where the payload of `slot` lies.
    #[inline(always)]
    fn payload(&self, slot: usize, len: usize) -> *mut u8 {
        match self.only_peer().filter(|_| len > LONG_PAYLOAD) {
            Some(peer) => self.staging_ptr(peer, 0, len),
            None => self.segment.slot(slot, len),
        }
    }

    #[inline(always)]
    fn staging_ptr(&self, peer: usize, offset: usize, len: usize) -> *mut u8 {
        self.segment.staging(self.lockstep.staging(peer), offset, len)
    }

    /// Leaves `bytes` for all ranks to read next round. With two ranks they may take the place of the
    /// peer's last payload, so read that first.
    #[inline(always)]
    pub(super) fn write_slot(&mut self, bytes: &[u8]) {
        if !*self.is_published {
            let cell = self.payload(self.lockstep.own_slot(), bytes.len());
            // SAFETY: the cell is this rank's to write, and `&mut self` ends every other view of it.
            sys::copy_shared(unsafe { slice::from_raw_parts_mut(cell, bytes.len()) }, bytes);
        }
    }

    /// The `len` bytes that `peer` wrote to its slot last round.
    #[inline]
    pub(super) fn read_slot(&self, peer: usize, len: usize) -> &[u8] {
        // SAFETY: nobody else writes the cell during this round, and writing here needs `&mut self`.
        unsafe { slice::from_raw_parts(self.payload(self.lockstep.slot_of(peer), len), len) }
    }

    /// Holds what `peer` staged for this rank last round. What is left in it now goes to `peer`.
    #[inline]
    pub(super) fn staging(&mut self, peer: usize, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the buffer is this rank's alone for this round, and `&mut self` ends every other view.
        unsafe { slice::from_raw_parts_mut(self.staging_ptr(peer, offset, len), len) }
    }

    /// Stages each peer's piece of `input`, for it to read next round.
    #[inline]
    pub(super) fn scatter(&mut self, input: &Input<'_>, piece: impl Fn(usize) -> Range<usize>) {
        for peer in self.peers() {
            if !*self.is_published {
                let piece = &input[piece(peer)];
                sys::copy_shared(self.staging(peer, 0, piece.len()), piece);
            }
        }
    }

    /// Reduces the operands of the first `ranks` ranks. With `should_share`, the result also goes where
    /// the peers' [`shared_result`](Self::shared_result) finds it next round.
    #[inline(always)]
    pub(super) fn reduce(
        &mut self,
        reducer: &Reducer<'_>,
        ranks: usize,
        operands: OperandsIn,
        own: Own<'_>,
        should_share: bool,
    ) {
        self.reduce_in(&DefaultFloatMode::enter(), reducer, ranks, operands, own, should_share);
    }

    /// [`reduce`](Self::reduce) on a thread that has seen to its floating-point mode already.
    #[inline(always)]
    pub(super) fn reduce_in(
        &mut self,
        mode: &DefaultFloatMode,
        reducer: &Reducer<'_>,
        ranks: usize,
        operands: OperandsIn,
        own: Own<'_>,
        should_share: bool,
    ) {
        let none = std::ptr::null_mut();
        let (own, output, len) = match own {
            Own::Replace(data) => {
                let start = data.as_mut_ptr();
                (start.cast_const(), start, data.len())
            }
            Own::Keep(data) => (data.as_ptr(), none, data.len()),
            Own::Into(input, output) => {
                assert_eq!(input.len(), output.len());
                (input.as_ptr(), output.as_mut_ptr(), input.len())
            }
        };
        let shared = match (operands, self.only_peer()) {
            _ if !should_share => none,
            (OperandsIn::Staging(offset), Some(peer)) => self.staging_ptr(peer, offset, len),
            _ => self.segment.slot(self.lockstep.own_slot(), len),
        };
        let (ptr, copy) = if output.is_null() { (shared, none) } else { (output, shared) };
        assert!(!ptr.is_null());
        let operand = |rank: usize| {
            let ptr = match operands {
                _ if rank == self.lockstep.rank => own,
                OperandsIn::Slots => self.payload(self.lockstep.slot_of(rank), len),
                OperandsIn::Staging(offset) => self.staging_ptr(rank, offset, len),
            };
            Operand { ptr, partial: false }
        };
        let (count, target) = (len / reducer.raw_size(), Target { ptr, copy, partial: false });
        // SAFETY: every pointer was checked for `len` bytes, in the caller's slices or in cells that
        // this rank may read; the targets are ones that it may write. A target is an operand exactly,
        // or apart from all of them.
        unsafe { reducer.reduce_in(mode, count, ranks, operand, target) };
    }

    /// The `len` bytes that `owner` reduced last round from the operands staged at `offset`, and shared.
    #[inline]
    pub(super) fn shared_result(&mut self, owner: usize, offset: usize, len: usize) -> &[u8] {
        match self.only_peer() {
            Some(_) => self.staging(owner, offset, len),
            None => self.read_slot(owner, len),
        }
    }
}

/// `None` while a rank has yet to publish this round.
#[inline]
fn look_for_peers(lockstep: &mut Lockstep, segment: &Segment, group: &Group) -> Option<OpResult> {
    let mut missing = lockstep.missing(segment);
    while let Some(rank) = missing {
        // Read `has_exited` before re-reading the round flag: a peer may publish and then exit.
        let has_exited = group.members[rank].has_exited();
        if !(has_exited || activity::is_about_to_park()) {
            return None;
        }
        lockstep.arm_wakeup(segment, rank);
        missing = lockstep.missing(segment);
        if missing == Some(rank) {
            return has_exited.then_some(Err(OpError::PeerGone { rank, link: LinkError::Closed }));
        }
    }
    Some(Ok(()))
}

#[cold]
fn wake(doorbell: &Doorbell, group: &Group, sleeper: usize) {
    let name = group.members[sleeper].socket_name(LocalSocket::Doorbell);
    sys::local_address(&name).iter().for_each(|address| doorbell.ring(address));
}
