//! The backend for ranks that all share memory.
//!
//! A communicator has one `segment`, and a collective is a few *rounds* in it. In a round each rank
//! writes the cells that it holds, publishes, and waits until all have published; `lockstep` has that
//! protocol, and `round` the safe access to the cells. Every round compares the ranks' fingerprints. A
//! small collective is a single round, with no allocation and no system call.

mod buffers;
mod lockstep;
#[cfg(test)]
mod model;
mod movement;
mod reductions;
mod round;
mod segment;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use buffers::Allocations;
pub(crate) use buffers::SegmentSlice;
use dist_rdzv::guest::DefaultFloatMode;
use lockstep::Lockstep;
use round::{OperandsIn, RoundView};
use segment::{Layout, Segment};

use super::reduce_buffers::Own;
use super::{Backend, Collective, OpError, OpResult};
use crate::control::{Command, Control};
use crate::progress::{Doorbell, until};
use crate::reduce::{MAX_USER_ELEMENT, Reducer};
use crate::sys::{Mapping, copy_shared};
use crate::transport::LinkError;
use crate::types::{Call, ContextId, ErrorKind, Group};
use crate::util::lock;

/// What fits in one cell of any segment, and so in one round.
const SHORT: usize = MAX_USER_ELEMENT;

/// The most bytes in the segment of any communicator of up to `ranks` ranks. Cells shrink as ranks are
/// added, so the largest communicator need not have the largest segment.
pub(crate) fn largest_segment(ranks: usize) -> usize {
    (1..=ranks).map(|size| Layout::new(size).total).max().unwrap_or(0)
}

pub(crate) struct ShmBackend {
    state: round::State,
    allocations: Allocations,
    control: Arc<Control>,
}

impl ShmBackend {
    /// Rank 0 makes the segment and sends it to the rest. All get `None` if it is larger than rank 0's
    /// limit on a file. Joining rules that out for a world, but not for one that a spawn has added to.
    pub(super) async fn new(
        group: &Group,
        control: Arc<Control>,
        doorbell: Arc<Doorbell>,
    ) -> OpResult<Option<Self>> {
        let len = Self::segment_len(group);
        let memory = if group.rank == 0 {
            let (created, fits) = match Mapping::create(len) {
                // The peers learn of it by getting a region that is too short.
                Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                    (Mapping::create(1), false)
                }
                created => (created, true),
            };
            let (memory, fd) =
                created.map_err(|cause| ErrorKind::system("allocate shared memory", cause))?;
            send_memory(&control, group, group.context, fd);
            fits.then_some(memory)
        } else {
            match receive_memory(&control, group, group.context, len).await? {
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => None,
                mapped => {
                    Some(mapped.map_err(|cause| ErrorKind::system("map shared memory", cause))?)
                }
            }
        };
        Ok(memory.map(|memory| Self::in_segment(memory, group, control, doorbell)))
    }

    pub(super) fn segment_len(group: &Group) -> usize {
        Layout::new(group.size()).total
    }

    /// `memory` is new, is mapped by every rank, and has [`segment_len`](Self::segment_len) bytes.
    pub(super) fn in_segment(
        memory: Mapping,
        group: &Group,
        control: Arc<Control>,
        doorbell: Arc<Doorbell>,
    ) -> Self {
        let state = round::State {
            segment: Segment {
                memory: memory.withhold_from_forks(),
                layout: Layout::new(group.size()),
            },
            lockstep: Lockstep::new(group.rank, group.size()),
            doorbell,
            is_oversubscribed: group.members.iter().any(|member| member.is_oversubscribed),
            is_published: false,
        };
        Self { state, allocations: Allocations::default(), control }
    }
}

impl Backend for ShmBackend {
    /// A call of one round whose peers are there already costs two trips of a cache line, and setting
    /// up a future would cost more than that. So each arm repeats the first round of its collective in
    /// `run`, which takes over from there if a peer is late.
    #[inline(always)]
    fn try_fast_path(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> bool {
        let view = &mut RoundView::new(&mut self.state, group, call);
        let (rank, size) = (group.rank, group.size());
        match work {
            Collective::Barrier => view.try_next_round(|_| {}),
            Collective::Reduce { data, reducer: reducer @ Reducer::BuiltIn(..), root }
                if reductions::is_small(view, data.len(), false) =>
            {
                view.write_slot(data.operand());
                let len = data.len();
                view.try_next_round_with(DefaultFloatMode::enter, |view, mode| {
                    view.prepare_slot(len);
                    if root.is_none_or(|root| root == rank) {
                        let own = data.own(0..len);
                        view.reduce_in(&mode, reducer, size, OperandsIn::Slots, own, false)
                    }
                })
            }
            Collective::ReduceScatter { input, output, parts, reducer }
                if matches!(reducer, Reducer::BuiltIn(..)) && parts.longest() <= SHORT =>
            {
                view.scatter(input, |peer| parts.of(peer));
                let (own, theirs) =
                    (Own::Into(&input[parts.of(rank)], output), OperandsIn::Staging(0));
                view.try_next_round_with(DefaultFloatMode::enter, |view, mode| {
                    view.reduce_in(&mode, reducer, size, theirs, own, false)
                })
            }
            Collective::Broadcast { data, root } if data.len() <= SHORT && *root == rank => {
                view.write_slot(data);
                view.try_next_round(|_| {})
            }
            Collective::Broadcast { data, root } if data.len() <= SHORT => {
                view.try_next_round(|view| copy_shared(data, view.read_slot(*root, data.len())))
            }
            Collective::AllGather { input, output, parts } if parts.longest() <= SHORT => {
                movement::stage_own(view, input, output, parts.of(rank));
                view.try_next_round(|view| movement::gather_slots(view, output, |it| parts.of(it)))
            }
            Collective::Exchange { input, sends, output, receives, longest: Some(..=SHORT) } => {
                view.scatter(input, |peer| sends.of(peer));
                let (own, piece) = (&input[sends.of(rank)], |peer| receives.of(peer));
                view.try_next_round(|view| movement::gather_staged(view, own, output, piece))
            }
            _ => false,
        }
    }

    #[inline]
    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult {
        let Self { state, allocations, control } = self;
        let is_oversubscribed = state.is_oversubscribed;
        let view = &mut RoundView::new(state, group, call);
        match work {
            Collective::Compound(_) => unreachable!("it runs as its parts"),
            Collective::Allocate { len, slice } => {
                **slice = Box::pin(allocations.allocate(view, control, *len)).await?;
                Ok(())
            }
            Collective::Barrier => view.next_round().await,
            Collective::Reduce { data, reducer, root } => {
                if reductions::is_small(view, data.len(), is_oversubscribed) {
                    reductions::reduce_whole(view, data, reducer, *root).await
                } else if root.is_none()
                    && matches!(reducer, Reducer::BuiltIn(..))
                    && allocations.may_help(view, data.len())
                    && allocations
                        .try_all_reduce(view, data.in_place(&mut Vec::new())?, reducer)
                        .await?
                {
                    Ok(())
                } else {
                    reductions::reduce_striped(view, data, reducer, *root).await
                }
            }
            Collective::ReduceScatter { input, output, parts, reducer } => {
                reductions::reduce_scatter(view, input, output, parts, reducer).await
            }
            Collective::Scan { data, reducer, is_inclusive } => {
                reductions::scan(view, data, reducer, *is_inclusive).await
            }
            Collective::Broadcast { data, root } => {
                movement::broadcast(view, data, *root, is_oversubscribed).await
            }
            Collective::AllGather { input, output, parts } => {
                movement::all_gather(view, input, output, parts).await
            }
            Collective::Exchange { input, sends, output, receives, longest } => {
                let longest = longest.expect("the check of the counts has found it");
                movement::exchange(view, (input, sends), (output, receives), longest).await
            }
        }
    }
}

/// On rank 0: sends memory that it has made to the other ranks, under the name `context`.
pub(super) fn send_memory(control: &Control, group: &Group, context: ContextId, memory: OwnedFd) {
    let with = group.members[1..].iter().map(|member| member.id).collect();
    control.send(Command::ShareSegment { context, memory, with });
}

/// On the other ranks: waits for that memory, and maps `len` bytes of it. The inner error is this
/// process's own.
pub(super) async fn receive_memory(
    control: &Control,
    group: &Group,
    context: ContextId,
    len: usize,
) -> OpResult<io::Result<Mapping>> {
    let received = until(|| {
        // Read before the look for the memory: rank 0 may send it and then exit.
        let gone = group.members[0].has_exited();
        let gone = gone.then_some(Err(OpError::PeerGone { rank: 0, link: LinkError::Closed }));
        lock(&control.segments).remove(&context).map(Ok).or(gone)
    });
    Ok(received.await?.and_then(|memory| Mapping::attach(&memory, len)))
}

/// An empty call takes one round too, because the ranks must still compare fingerprints.
fn rounds(len: usize, per_round: usize) -> usize {
    len.div_ceil(per_round).max(1)
}
