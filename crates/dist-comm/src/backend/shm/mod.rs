//! Collectives for a communicator whose ranks all share memory.
//!
//! Each is a few rounds of the protocol in `lockstep`. A small one is a single round, with no
//! allocation and no system call. Every round compares the ranks' fingerprints.

mod buffers;
mod fast_path;
mod lockstep;
#[cfg(test)]
mod model;
mod movement;
mod reductions;
mod round;
mod segment;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) use buffers::SegmentSlice;

use super::{Collective, OpError};
use crate::control::Command;
use crate::progress::until;
use crate::sys::Mapping;
use crate::transport::LinkError;
use crate::types::{ContextId, ErrorKind, Fingerprint, Group};
use crate::util::lock;
use buffers::Buffers;
use lockstep::Lockstep;
use round::RoundView;
use segment::{Layout, Segment};

/// About a microsecond or two.
const SPINS: u32 = 64;

pub(crate) struct Engine {
    segment: Segment,
    step: Lockstep,
    buffers: Buffers,
    /// Ranks take turns on the cores, so a round costs far more than the bytes that it moves.
    is_oversubscribed: bool,
    is_ahead: bool,
}

impl Engine {
    /// The first rank makes the memory and sends it to the rest.
    pub(super) async fn new(group: &Group) -> Result<Self, OpError> {
        let (layout, context) = (Layout::new(group.size()), group.context());
        let memory = if group.rank == 0 {
            let (memory, fd) = Mapping::create(layout.total)
                .map_err(|cause| ErrorKind::system("allocate shared memory", cause))?;
            send_memory(group, context, fd);
            memory
        } else {
            Mapping::attach(&*receive_memory(group, context).await?, layout.total)
                .map_err(|cause| ErrorKind::system("map shared memory", cause))?
        };
        let is_oversubscribed = group.members.iter().any(|member| member.is_oversubscribed);
        Ok(Self {
            segment: Segment { memory, layout },
            step: Lockstep::new(group.rank, group.size()),
            buffers: Buffers::default(),
            is_oversubscribed,
            is_ahead: false,
        })
    }

    #[inline(always)]
    pub(super) fn try_at_once(
        &mut self,
        group: &Group,
        call: Fingerprint,
        work: &mut Collective<'_>,
    ) -> bool {
        fast_path::attempt(&mut self.view(group, call).0, work)
    }

    #[inline(always)]
    fn view<'a>(
        &'a mut self,
        group: &'a Group,
        call: Fingerprint,
    ) -> (RoundView<'a>, &'a mut Buffers) {
        let Self { segment, step, buffers, is_oversubscribed, is_ahead } = self;
        let spins = if *is_oversubscribed { 0 } else { SPINS };
        (RoundView { segment, step, group, call, spins, is_ahead }, buffers)
    }

    #[inline]
    pub(super) async fn run(
        &mut self,
        group: &Group,
        call: Fingerprint,
        work: &mut Collective<'_>,
    ) -> Result<(), OpError> {
        let is_oversubscribed = self.is_oversubscribed;
        let (view, buffers) = &mut self.view(group, call);
        match work {
            Collective::Compound(_) => unreachable!("it runs as its parts"),
            Collective::Allocate { len, slice } => {
                **slice = Some(Box::pin(buffers.allocate(view, *len)).await?);
                Ok(())
            }
            Collective::Barrier => view.next_round().await,
            Collective::Reduce { data, reducer, root }
                if reductions::is_small(view, data.len(), is_oversubscribed) =>
            {
                reductions::reduce_whole(view, data, reducer, *root).await
            }
            Collective::Reduce { data, reducer, root } => {
                if root.is_none()
                    && buffers.may_help(view, data.len())
                    && buffers.try_all_reduce(view, data, reducer).await?
                {
                    return Ok(());
                }
                reductions::reduce_striped(view, data, reducer, *root).await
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
                let longest = longest.expect("the audit has found it");
                movement::exchange(view, (input, sends), (output, receives), longest).await
            }
        }
    }
}

/// The first rank's side of sharing memory that it has made, under the name `context`.
fn send_memory(group: &Group, context: ContextId, memory: OwnedFd) {
    let with = group.members[1..].iter().map(|member| member.id).collect();
    group.process.tell_control(Command::Share { context, memory, with });
}

async fn receive_memory(group: &Group, context: ContextId) -> Result<Arc<OwnedFd>, OpError> {
    until(|| {
        let gone = group.members[0]
            .has_exited()
            .then_some(Err(OpError::Gone { rank: 0, link: LinkError::Closed }));
        lock(&group.process.segments).remove(&context).map(Ok).or(gone)
    })
    .await
}

/// An empty call takes a round too, to compare fingerprints.
fn rounds(len: usize, per_round: usize) -> usize {
    len.div_ceil(per_round).max(1)
}
