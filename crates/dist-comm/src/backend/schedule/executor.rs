//! Runs one rank's steps of any schedule over any port.
//!
//! Steps are issued in order, and transfers complete in the background. A step waits only while a
//! transfer still uses its memory. That check and the bounds checks are made here, on addresses, so a
//! wrong schedule can give a wrong result but cannot corrupt memory.

use std::cmp::Reverse;

use super::step::{Area, Block, Schedule, Span, Step};
use crate::backend::OpError;
use crate::progress::{activity, until};
use crate::reduce::{Operand, Reducer, Target};

/// Bytes in memory.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub ptr: *mut u8,
    pub len: usize,
}

// SAFETY: a region is an address; those who use it answer for the access.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

pub(super) struct Transfer {
    pub peer: usize,
    pub is_receive: bool,
    /// What the port returned when it was posted.
    pub mark: u64,
    region: Region,
    lane: usize,
}

/// Ordered byte streams to the other ranks.
pub(super) trait Port {
    /// # Safety
    /// `region` must stay valid, and unused in any way that conflicts, until `advance` has removed the
    /// transfer or the port is dropped.
    unsafe fn post(&mut self, peer: usize, is_receive: bool, region: Region) -> u64;

    /// Moves data, and removes the transfers that are over.
    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> Result<(), OpError>;
}

/// The steps and scratch of one block under way.
#[derive(Default)]
struct Lane {
    index: usize,
    block: Block,
    next: usize,
    raw: Vec<u8>,
    partial: Vec<u8>,
}

/// Memory that is kept from call to call.
#[derive(Default)]
pub(super) struct Workspace {
    lanes: Vec<Lane>,
    transfers: Vec<Transfer>,
    tokens: Vec<u8>,
}

/// Borrows all the memory that its port is lent, and drops the port before those borrows end.
pub(super) struct Executor<'a, P> {
    pub port: P,
    rank: usize,
    workspace: &'a mut Workspace,
    input: &'a [u8],
    output: Region,
    reducer: Option<&'a Reducer<'a>>,
}

impl<'a, P: Port> Executor<'a, P> {
    /// Elements are bytes if there is no reducer.
    pub(super) fn new(
        port: P,
        rank: usize,
        workspace: &'a mut Workspace,
        (input, output): (&'a [u8], &'a mut [u8]),
        reducer: Option<&'a Reducer<'a>>,
    ) -> Self {
        workspace.transfers.clear();
        workspace.tokens.resize(2, 0);
        Self {
            port,
            rank,
            workspace,
            input,
            output: Region { ptr: output.as_mut_ptr(), len: output.len() },
            reducer,
        }
    }

    /// Blocks are staggered evenly, so that one's data travels while another's is folded. The
    /// order depends on stages alone, so it is the same on every rank.
    pub(super) async fn run(&mut self, schedule: &Schedule<'_>) -> Result<(), OpError> {
        let width = schedule.under_way.min(schedule.blocks);
        if self.workspace.lanes.len() < width {
            self.workspace.lanes.resize_with(width, Lane::default);
        }
        let (mut begun, mut stages) = (0, 0);
        loop {
            let lanes = self.workspace.lanes[..width.min(begun)].iter().enumerate();
            let due = lanes.filter_map(|(number, lane)| {
                let (stage, _) = lane.block.steps.get(lane.next)?;
                Some((lane.index * stages + stage * width, Reverse(lane.index), number))
            });
            match due.min() {
                Some((time, _, lane)) if begun == schedule.blocks || time < begun * stages => {
                    self.issue(lane).await?
                }
                _ if begun == schedule.blocks => return self.wait_for(|_| true).await,
                _ => {
                    stages = self.begin(schedule, begun, begun % width).await?;
                    begun += 1;
                }
            }
        }
    }

    /// Returns how many stages a block has.
    async fn begin(
        &mut self,
        schedule: &Schedule<'_>,
        index: usize,
        number: usize,
    ) -> Result<usize, OpError> {
        // This bounds what is under way, and lets the scratch move.
        self.wait_for(|transfer| transfer.lane == number).await?;
        let (raw_size, partial_size) =
            (self.element_size(Area::Raw), self.element_size(Area::Partial));
        let lane = &mut self.workspace.lanes[number];
        (lane.index, lane.next) = (index, 0);
        lane.block.reset(self.rank);
        (schedule.write)(index, &mut lane.block);
        for (scratch, len) in [
            (&mut lane.raw, lane.block.raw * raw_size),
            (&mut lane.partial, lane.block.partial * partial_size),
        ] {
            if scratch.len() < len {
                *scratch = vec![0; len];
            }
        }
        Ok(lane.block.stage + 1)
    }

    async fn issue(&mut self, lane: usize) -> Result<(), OpError> {
        let Lane { block, next, .. } = &mut self.workspace.lanes[lane];
        let (_, step) = block.steps[*next];
        *next += 1;
        match step {
            Step::Send { to: peer, span } | Step::Receive { from: peer, span } => {
                let is_receive = matches!(step, Step::Receive { .. });
                let region = self.locate(lane, span, is_receive);
                self.wait_for(|transfer| transfer.conflicts(region, is_receive)).await?;
                // SAFETY: `self` borrows the region for longer than the port lives. No transfer
                // conflicts with it now, and every later step waits in the same way.
                let mark = unsafe { self.port.post(peer, is_receive, region) };
                self.workspace.transfers.push(Transfer { peer, is_receive, mark, region, lane });
            }
            Step::Copy { from, into } => {
                let (from, into) = (self.locate(lane, from, false), self.locate(lane, into, true));
                assert!(from.len == into.len && !from.overlaps(into));
                self.wait_for(|transfer| {
                    transfer.conflicts(from, false) || transfer.conflicts(into, true)
                })
                .await?;
                // SAFETY: both regions are in bounds, of one length, apart, and free of transfers.
                unsafe { std::ptr::copy_nonoverlapping(from.ptr, into.ptr, from.len) };
            }
            Step::Fold { left, right, into, is_final } => {
                self.fold(lane, left, right, into, is_final).await?
            }
            Step::Wait => self.wait_for(|_| true).await?,
        }
        activity::mark_progress();
        Ok(())
    }

    async fn fold(
        &mut self,
        lane: usize,
        left: Span,
        right: Option<Span>,
        into: Span,
        is_final: bool,
    ) -> Result<(), OpError> {
        let reducer = self.reducer.expect("only reductions fold");
        let spans = [left, right.unwrap_or(left)];
        let (regions, target) =
            (spans.map(|span| self.locate(lane, span, false)), self.locate(lane, into, true));
        assert_eq!(
            target.len,
            into.len * if is_final { reducer.raw_size() } else { reducer.partial_size() }
        );
        for (span, region) in spans.iter().zip(regions) {
            assert!(
                span.area != Area::Token
                    && span.len == into.len
                    && (!region.overlaps(target)
                        || (region.ptr, region.len) == (target.ptr, target.len))
            );
        }
        let is_in_the_way = |transfer: &Transfer| {
            transfer.conflicts(target, true)
                || regions.iter().any(|&region| transfer.conflicts(region, false))
        };
        self.wait_for(is_in_the_way).await?;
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

    fn wait_for(
        &mut self,
        is_awaited: impl Fn(&Transfer) -> bool,
    ) -> impl Future<Output = Result<(), OpError>> {
        let (port, transfers) = (&mut self.port, &mut self.workspace.transfers);
        until(move || {
            while transfers.iter().any(&is_awaited) {
                let before = transfers.len();
                if let Err(stop) = port.advance(transfers) {
                    return Some(Err(stop));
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

    fn locate(&mut self, lane: usize, span: Span, is_written: bool) -> Region {
        let size = self.element_size(span.area);
        let Workspace { lanes, tokens, .. } = &mut *self.workspace;
        let scratch = |bytes: &mut Vec<u8>| Region { ptr: bytes.as_mut_ptr(), len: bytes.len() };
        let area = match span.area {
            Area::Input => Region { ptr: self.input.as_ptr().cast_mut(), len: self.input.len() },
            Area::Output => self.output,
            Area::Raw => scratch(&mut lanes[lane].raw),
            Area::Partial => scratch(&mut lanes[lane].partial),
            Area::Token => scratch(tokens),
        };
        assert!(
            (span.start + span.len) * size <= area.len && !(is_written && span.area == Area::Input)
        );
        Region { ptr: area.ptr.wrapping_add(span.start * size), len: span.len * size }
    }
}

impl Region {
    fn overlaps(self, other: Self) -> bool {
        self.ptr.addr() < other.ptr.addr() + other.len
            && other.ptr.addr() < self.ptr.addr() + self.len
    }
}

impl Transfer {
    fn conflicts(&self, region: Region, is_written: bool) -> bool {
        (is_written || self.is_receive) && self.region.overlaps(region)
    }
}
