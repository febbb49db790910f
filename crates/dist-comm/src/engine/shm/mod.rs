//! Collectives for a communicator whose ranks all share memory.
//!
//! Each is a few rounds of the protocol in `lockstep`. A small one is a single round, with no
//! allocation and no system call. Every round compares the ranks' fingerprints.

mod at_once;
mod buffers;
mod desk;
mod lockstep;
#[cfg(test)]
mod model;
mod moves;
mod reductions;
mod segment;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) use buffers::Portion;

use super::{Collective, Stop};
use crate::call::Fingerprint;
use crate::control::Command;
use crate::error::ErrorKind;
use crate::id::ContextId;
use crate::link::Broken;
use crate::lock;
use crate::process::Roster;
use crate::progress::until;
use crate::sys::Mapping;
use buffers::Buffers;
use desk::Desk;
use lockstep::Lockstep;
use segment::{Layout, Segment};

/// About a microsecond or two.
const SPINS: u32 = 64;

pub(crate) struct Engine {
    segment: Segment,
    step: Lockstep,
    buffers: Buffers,
    /// Ranks take turns on the cores, so a round costs far more than the bytes that it moves.
    is_crowded: bool,
    is_ahead: bool,
}

impl Engine {
    /// The first rank makes the memory and sends it to the rest.
    pub(super) async fn new(roster: &Roster) -> Result<Self, Stop> {
        let (layout, context) = (Layout::new(roster.size()), roster.context());
        let memory = if roster.rank == 0 {
            let (memory, fd) = Mapping::create(layout.total)
                .map_err(|cause| ErrorKind::system("allocate shared memory", cause))?;
            send_memory(roster, context, fd);
            memory
        } else {
            Mapping::attach(&*receive_memory(roster, context).await?, layout.total)
                .map_err(|cause| ErrorKind::system("map shared memory", cause))?
        };
        let is_crowded = roster.members.iter().any(|member| member.is_crowded);
        Ok(Self {
            segment: Segment { memory, layout },
            step: Lockstep::new(roster.rank, roster.size()),
            buffers: Buffers::default(),
            is_crowded,
            is_ahead: false,
        })
    }

    #[inline(always)]
    pub(super) fn try_at_once(
        &mut self,
        roster: &Roster,
        call: Fingerprint,
        work: &mut Collective<'_>,
    ) -> bool {
        at_once::attempt(&mut self.desk(roster, call).0, work)
    }

    #[inline(always)]
    fn desk<'a>(
        &'a mut self,
        roster: &'a Roster,
        call: Fingerprint,
    ) -> (Desk<'a>, &'a mut Buffers) {
        let Self { segment, step, buffers, is_crowded, is_ahead } = self;
        let spins = if *is_crowded { 0 } else { SPINS };
        (Desk { segment, step, roster, call, spins, is_ahead }, buffers)
    }

    #[inline]
    pub(super) async fn run(
        &mut self,
        roster: &Roster,
        call: Fingerprint,
        work: &mut Collective<'_>,
    ) -> Result<(), Stop> {
        let is_crowded = self.is_crowded;
        let (desk, buffers) = &mut self.desk(roster, call);
        match work {
            Collective::Compound(_) => unreachable!("it runs as its parts"),
            Collective::Allocate { len, portion } => {
                **portion = Some(Box::pin(buffers.allocate(desk, *len)).await?);
                Ok(())
            }
            Collective::Barrier => desk.next_round().await,
            Collective::Reduce { data, reducer, root }
                if reductions::is_small(desk, data.len(), is_crowded) =>
            {
                reductions::reduce_whole(desk, data, reducer, *root).await
            }
            Collective::Reduce { data, reducer, root } => {
                if root.is_none()
                    && buffers.may_help(desk, data.len())
                    && buffers.try_all_reduce(desk, data, reducer).await?
                {
                    return Ok(());
                }
                reductions::reduce_striped(desk, data, reducer, *root).await
            }
            Collective::ReduceScatter { input, output, parts, reducer } => {
                reductions::reduce_scatter(desk, input, output, parts, reducer).await
            }
            Collective::Scan { data, reducer, is_inclusive } => {
                reductions::scan(desk, data, reducer, *is_inclusive).await
            }
            Collective::Broadcast { data, root } => {
                moves::broadcast(desk, data, *root, is_crowded).await
            }
            Collective::AllGather { input, output, parts } => {
                moves::all_gather(desk, input, output, parts).await
            }
            Collective::Exchange { input, sends, output, receives, longest } => {
                let longest = longest.expect("the audit has found it");
                moves::exchange(desk, (input, sends), (output, receives), longest).await
            }
        }
    }
}

/// The first rank's side of sharing memory that it has made, under the name `context`.
fn send_memory(roster: &Roster, context: ContextId, memory: OwnedFd) {
    let with = roster.members[1..].iter().map(|member| member.id).collect();
    roster.node.tell_control(Command::Share { context, memory, with });
}

async fn receive_memory(roster: &Roster, context: ContextId) -> Result<Arc<OwnedFd>, Stop> {
    until(|| {
        let gone = roster.members[0]
            .has_departed()
            .then_some(Err(Stop::Gone { rank: 0, link: Broken::Closed }));
        lock(&roster.node.segments).remove(&context).map(Ok).or(gone)
    })
    .await
}

/// An empty call takes a round too, to compare fingerprints.
fn rounds(len: usize, per_round: usize) -> usize {
    len.div_ceil(per_round).max(1)
}
