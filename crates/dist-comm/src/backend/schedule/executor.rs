//! Runs one rank's steps of any schedule, over real links or over the simulator's network.
//!
//! Steps are issued in order, and a *transfer*, which is a send or a receive, completes in the
//! background. A step waits only while an earlier transfer still uses its memory. The executor
//! checks that, and all bounds, on addresses. So a wrong schedule can give a wrong result, but
//! cannot corrupt memory.

use std::cmp::Reverse;

use super::step::{Area, Block, Schedule, Span, Step};
use crate::backend::{Input, OpResult, Output, Slices};
use crate::progress::{activity, until};
use crate::reduce::{Operand, Reducer, Target};

/// A range of bytes in memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Region {
    pub ptr: *mut u8,
    pub len: usize,
}

// SAFETY: a region is only an address and a length. Each access through it has its own
// justification.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

pub(super) struct Transfer {
    pub peer: usize,
    pub is_receive: bool,
    /// What [`PeerIo::post`] returned for this transfer.
    pub request: u64,
    region: Region,
    slot: usize,
}

/// One rank's access to the network: an ordered byte stream to and from each other rank.
pub(super) trait PeerIo {
    /// Starts a transfer, and returns a number by which `advance` can tell when it has completed.
    ///
    /// # Safety
    /// `region` must stay valid and free of conflicting accesses until `advance` has removed the
    /// transfer or `self` is dropped.
    unsafe fn post(&mut self, peer: usize, is_receive: bool, region: Region) -> u64;

    /// Moves data, and removes the transfers that have completed.
    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> OpResult;
}

/// The steps and the scratch of one block that is in progress.
#[derive(Default)]
struct PipelineSlot {
    /// The block's index in its schedule.
    index: usize,
    block: Block,
    /// The index of the next step to issue.
    next: usize,
    raw: Vec<u8>,
    partial: Vec<u8>,
}

/// Memory that is kept from call to call.
#[derive(Default)]
pub(super) struct Workspace {
    slots: Vec<PipelineSlot>,
    transfers: Vec<Transfer>,
    tokens: Vec<u8>,
}

/// Borrows all the memory that it posts to `io`. It owns `io`, which is therefore dropped before
/// those borrows end.
pub(super) struct Executor<'a, Io> {
    pub io: Io,
    rank: usize,
    workspace: &'a mut Workspace,
    input: Input<'a>,
    output: Slices<Region>,
    reducer: Option<&'a Reducer<'a>>,
}

impl<'a, Io: PeerIo> Executor<'a, Io> {
    /// Elements are bytes if there is no reducer.
    pub(super) fn new(
        io: Io,
        rank: usize,
        workspace: &'a mut Workspace,
        (input, mut output): (Input<'a>, Output<'a>),
        reducer: Option<&'a Reducer<'a>>,
    ) -> Self {
        workspace.transfers.clear();
        workspace.tokens.resize(2, 0);
        let output = output.map(|slice| Region { ptr: slice.as_mut_ptr(), len: slice.len() });
        Self { io, rank, workspace, input, output, reducer }
    }

    /// Runs `schedule` to its end. Blocks are staggered evenly, so that one block's data travels
    /// while another's is reduced: stage `s` of block `b` is due at time `b * stages + s * depth`.
    /// That depends on nothing local, so all ranks issue their stages in the same order.
    pub(super) async fn run(&mut self, schedule: &Schedule<'_>) -> OpResult {
        let depth = schedule.depth.min(schedule.blocks);
        if self.workspace.slots.len() < depth {
            self.workspace.slots.resize_with(depth, PipelineSlot::default);
        }
        let (mut begun, mut stages) = (0, 0);
        loop {
            let slots = self.workspace.slots[..depth.min(begun)].iter().enumerate();
            let due = slots.filter_map(|(number, slot)| {
                let (stage, _) = slot.block.steps.get(slot.next)?;
                Some((slot.index * stages + stage * depth, Reverse(slot.index), number))
            });
            match due.min() {
                Some((time, _, slot)) if begun == schedule.blocks || time < begun * stages => {
                    self.issue(slot).await?
                }
                _ if begun == schedule.blocks => return self.wait_for(|_| true).await,
                _ => {
                    stages = self.begin(schedule, begun, begun % depth).await?;
                    begun += 1;
                }
            }
        }
    }

    /// Generates block `index` in the slot `number`. Returns how many stages a block has.
    async fn begin(
        &mut self,
        schedule: &Schedule<'_>,
        index: usize,
        number: usize,
    ) -> OpResult<usize> {
        // The slot's scratch is about to be reused or freed, so its last block must be done.
        self.wait_for(|transfer| transfer.slot == number).await?;
        let (raw_size, partial_size) =
            (self.element_size(Area::Raw), self.element_size(Area::Partial));
        let slot = &mut self.workspace.slots[number];
        (slot.index, slot.next) = (index, 0);
        slot.block.reset(self.rank);
        (schedule.generate)(index, &mut slot.block);
        for (scratch, len) in [
            (&mut slot.raw, slot.block.raw * raw_size),
            (&mut slot.partial, slot.block.partial * partial_size),
        ] {
            if scratch.len() < len {
                *scratch = vec![0; len];
            }
        }
        Ok(slot.block.stage + 1)
    }

    async fn issue(&mut self, slot: usize) -> OpResult {
        let PipelineSlot { block, next, .. } = &mut self.workspace.slots[slot];
        let (_, step) = block.steps[*next];
        *next += 1;
        match step {
            Step::Send { to: peer, span } | Step::Receive { from: peer, span } => {
                let is_receive = matches!(step, Step::Receive { .. });
                let region = self.locate(slot, span, is_receive);
                self.wait_for(|transfer| transfer.conflicts(region, is_receive)).await?;
                // SAFETY: `self` borrows the region for longer than `self.io` lives. No transfer
                // conflicts with it now, and every later step waits in the same way.
                let request = unsafe { self.io.post(peer, is_receive, region) };
                self.workspace.transfers.push(Transfer { peer, is_receive, request, region, slot });
            }
            Step::Copy { from, into } => {
                let (from, into) = (self.locate(slot, from, false), self.locate(slot, into, true));
                assert!(from.len == into.len && !from.overlaps(into));
                self.wait_for(|t| t.conflicts(from, false) || t.conflicts(into, true)).await?;
                // SAFETY: both regions are in bounds, of one length, apart, and free of transfers.
                unsafe { std::ptr::copy_nonoverlapping(from.ptr, into.ptr, from.len) };
            }
            Step::Reduce { left, right, into, is_final } => {
                self.reduce(slot, left, right, into, is_final).await?
            }
            Step::Wait => self.wait_for(|_| true).await?,
        }
        activity::mark_progress();
        Ok(())
    }

    async fn reduce(
        &mut self,
        slot: usize,
        left: Span,
        right: Option<Span>,
        into: Span,
        is_final: bool,
    ) -> OpResult {
        let reducer = self.reducer.expect("only a reduction has reduce steps");
        let spans = [left, right.unwrap_or(left)];
        let (regions, target) =
            (spans.map(|span| self.locate(slot, span, false)), self.locate(slot, into, true));
        let size = if is_final { reducer.raw_size() } else { reducer.partial_size() };
        assert_eq!(target.len, into.len * size);
        for (span, region) in spans.iter().zip(regions) {
            assert!(span.area != Area::Token && span.len == into.len);
            assert!(!region.overlaps(target) || region == target);
        }
        let conflicts = |transfer: &Transfer| {
            transfer.conflicts(target, true)
                || regions.iter().any(|&region| transfer.conflicts(region, false))
        };
        self.wait_for(conflicts).await?;
        let operand = |index: usize| Operand {
            ptr: regions[index].ptr,
            partial: spans[index].area == Area::Partial,
        };
        let target = Target { ptr: target.ptr, copy: std::ptr::null_mut(), partial: !is_final };
        // SAFETY: each region is in bounds, holds `into.len` elements of its width, and is free of
        // transfers. The target is an operand exactly, or apart from it.
        unsafe { reducer.reduce(into.len, 1 + usize::from(right.is_some()), operand, target) };
        Ok(())
    }

    /// Waits until no transfer for which `is_awaited` holds is left.
    fn wait_for(
        &mut self,
        is_awaited: impl Fn(&Transfer) -> bool,
    ) -> impl Future<Output = OpResult> {
        let (io, transfers) = (&mut self.io, &mut self.workspace.transfers);
        until(move || {
            while transfers.iter().any(&is_awaited) {
                let before = transfers.len();
                if let Err(error) = io.advance(transfers) {
                    return Some(Err(error));
                }
                (transfers.len() < before).then_some(())?;
            }
            Some(Ok(()))
        })
    }

    fn element_size(&self, area: Area) -> usize {
        match (area, self.reducer) {
            (Area::Token, _) | (_, None) => 1,
            (Area::Partial, Some(reducer)) => reducer.partial_size(),
            (_, Some(reducer)) => reducer.raw_size(),
        }
    }

    fn locate(&mut self, slot: usize, span: Span, is_written: bool) -> Region {
        let size = self.element_size(span.area);
        let Workspace { slots, tokens, .. } = &mut *self.workspace;
        // `Vec::as_mut_ptr` makes no reference to the bytes, which transfers may be using.
        let scratch = |bytes: &mut Vec<u8>| Region { ptr: bytes.as_mut_ptr(), len: bytes.len() };
        let range = span.start * size..(span.start + span.len) * size;
        let (area, range) = match span.area {
            Area::Input => {
                let (slice, range) = self.input.find(range);
                (Region { ptr: slice.as_ptr().cast_mut(), len: slice.len() }, range)
            }
            Area::Output => {
                let (area, range) = self.output.find(range);
                (*area, range)
            }
            Area::Raw => (scratch(&mut slots[slot].raw), range),
            Area::Partial => (scratch(&mut slots[slot].partial), range),
            Area::Token => (scratch(tokens), range),
        };
        assert!(range.start <= range.end && range.end <= area.len);
        assert!(!(is_written && span.area == Area::Input));
        Region { ptr: area.ptr.wrapping_add(range.start), len: range.len() }
    }
}

impl Region {
    fn overlaps(self, other: Self) -> bool {
        self.ptr.addr() < other.ptr.addr() + other.len
            && other.ptr.addr() < self.ptr.addr() + self.len
    }
}

impl Transfer {
    /// Whether an access to `region` must wait for this transfer: they overlap, and one writes.
    fn conflicts(&self, region: Region, is_written: bool) -> bool {
        (is_written || self.is_receive) && self.region.overlaps(region)
    }
}
