//! The backend for ranks that do not all share memory: collectives as schedules over the links.
//!
//! Algorithms are data. `choose` picks one of the `algorithms`, which is a pure function that writes
//! this rank's steps: send, receive, copy, reduce. The `executor` runs the steps over the real links
//! (`link_io`), or over a simulated network in tests.

mod algorithms;
mod choose;
mod executor;
mod link_io;
#[cfg(test)]
mod simulator;
mod step;
mod topology;

use std::sync::Arc;

use choose::{Chooser, Reduction};
use executor::{Executor, PeerIo, Workspace};
use link_io::LinkIo;
use topology::Topology;

use super::{Backend, Collective, Input, OpResult, Output};
use crate::link::Links;
use crate::transport::is_cabled_ring;
use crate::types::{Call, Group};
use crate::util::SpinLock;

pub(crate) struct ScheduleBackend {
    links: Arc<SpinLock<Links>>,
    topology: Topology,
    workspace: Workspace,
}

impl ScheduleBackend {
    pub(super) fn new(group: &Group, links: Arc<SpinLock<Links>>) -> Self {
        let hosts: Vec<_> = group.members.iter().map(|member| member.host).collect();
        let topology = match is_cabled_ring(&group.members) {
            true => Topology::cabled_ring(hosts.len()),
            false => Topology::new(&hosts),
        };
        Self { links, topology, workspace: Workspace::default() }
    }
}

impl Backend for ScheduleBackend {
    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult {
        let io = LinkIo::new(&self.links, group, call.fingerprint);
        let choose = Chooser::new(&self.topology);
        execute(io, group.rank, &choose, &mut self.workspace, work).await?.guard.disarm();
        Ok(())
    }
}

/// Chooses the schedule for `work` and runs it. Gives `io` back, with no transfer left on it.
async fn execute<P: PeerIo>(
    io: P,
    rank: usize,
    choose: &Chooser<'_>,
    workspace: &mut Workspace,
    work: &mut Collective<'_>,
) -> OpResult<P> {
    let (none, one, spare) = (Input::One(&[]), Output::One, &mut Vec::new());
    let (schedule, input, output, reducer) = match work {
        Collective::Compound(_) => unreachable!("it runs as its parts"),
        Collective::Barrier | Collective::Allocate { .. } => {
            (choose.barrier(), none, one(&mut []), None)
        }
        Collective::Broadcast { data, root } => {
            (choose.broadcast(data.len(), *root), none, one(data), None)
        }
        Collective::Reduce { data, reducer, root } => (
            choose.reduce(data.len(), Reduction::of(reducer), *root),
            none,
            one(data.in_place(spare)?),
            Some(&*reducer),
        ),
        Collective::ReduceScatter { input, output, parts, reducer } => {
            let schedule = choose.reduce_scatter(parts, Reduction::of(reducer));
            (schedule, input.reborrow(), one(output), Some(&*reducer))
        }
        Collective::Scan { data, reducer, is_inclusive } => {
            let schedule = choose.scan(data.len(), Reduction::of(reducer), *is_inclusive);
            (schedule, none, one(data.in_place(spare)?), Some(&*reducer))
        }
        Collective::AllGather { input, output, parts } => {
            (choose.all_gather(parts, input.is_empty()), Input::One(input), output.reborrow(), None)
        }
        Collective::Exchange { input, sends, output, receives, .. } => {
            (choose.exchange(sends, receives), input.reborrow(), output.reborrow(), None)
        }
    };
    let mut executor = Executor::new(io, rank, workspace, (input, output), reducer);
    // A call must not return `Ok` before every rank is known to have made it.
    if !schedule.is_synchronizing {
        executor.run(&choose.barrier()).await?;
    }
    executor.run(&schedule).await?;
    Ok(executor.io)
}
