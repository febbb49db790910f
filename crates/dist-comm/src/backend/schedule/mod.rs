//! Collectives over links. Algorithms are data: a pure generator writes steps, and one executor runs
//! them, over real links or in the simulator.

mod algorithms;
mod choose;
mod executor;
mod port;
#[cfg(test)]
mod simulator;
mod step;
mod topology;

use super::{Collective, OpError};
use crate::types::{Fingerprint, Group};
use choose::{Chooser, Reduction};
use executor::{Executor, Port, Workspace};
use port::LinkPort;
use topology::Topology;

pub(crate) struct Engine {
    topology: Topology,
    workspace: Workspace,
}

impl Engine {
    pub(super) fn new(group: &Group) -> Self {
        let hosts: Vec<_> = group.members.iter().map(|member| member.host).collect();
        let topology = match crate::transport::rdma::is_cabled_ring(&group.members) {
            true => Topology::cabled_ring(hosts.len()),
            false => Topology::new(&hosts),
        };
        Self { topology, workspace: Workspace::default() }
    }

    pub(super) async fn run(
        &mut self,
        group: &Group,
        call: Fingerprint,
        work: &mut Collective<'_>,
    ) -> Result<(), OpError> {
        let port = LinkPort::new(group, call);
        execute(port, group.rank, &Chooser::new(&self.topology), &mut self.workspace, work)
            .await?
            .loans
            .disarm();
        Ok(())
    }
}

/// Gives the port back once it has no transfer left.
async fn execute<P: Port>(
    port: P,
    rank: usize,
    choose: &Chooser<'_>,
    workspace: &mut Workspace,
    work: &mut Collective<'_>,
) -> Result<P, OpError> {
    let none: &[u8] = &[];
    let (schedule, buffers, reducer) = match work {
        Collective::Compound(_) => unreachable!("it runs as its parts"),
        Collective::Barrier | Collective::Allocate { .. } => {
            (choose.agreement(), (none, &mut [][..]), None)
        }
        Collective::Broadcast { data, root } => {
            (choose.broadcast(data.len(), *root), (none, &mut **data), None)
        }
        Collective::Reduce { data, reducer, root } => (
            choose.reduce(data.len(), Reduction::of(reducer), *root),
            (none, &mut **data),
            Some(&*reducer),
        ),
        Collective::ReduceScatter { input, output, parts, reducer } => (
            choose.reduce_scatter(parts, Reduction::of(reducer)),
            (*input, &mut **output),
            Some(&*reducer),
        ),
        Collective::Scan { data, reducer, is_inclusive } => (
            choose.scan(data.len(), Reduction::of(reducer), *is_inclusive),
            (none, &mut **data),
            Some(&*reducer),
        ),
        Collective::AllGather { input, output, parts } => {
            (choose.all_gather(parts), (*input, &mut **output), None)
        }
        Collective::Exchange { input, sends, output, receives, .. } => {
            (choose.exchange(sends, receives), (*input, &mut **output), None)
        }
    };
    let mut executor = Executor::new(port, rank, workspace, buffers, reducer);
    if !schedule.hears_everyone {
        executor.run(&choose.agreement()).await?;
    }
    executor.run(&schedule).await?;
    Ok(executor.port)
}
