//! Makes this process a member of an MLX ring, whose other ranks are known only by their addresses.

use std::sync::Arc;
use std::time::Instant;

use dist_env::{Backend, Endpoint};

use super::{Joined, bind_doorbell, system};
use crate::backend::{MlxRing, Protocol};
use crate::runtime::{Membership, ProcessState, availability};
use crate::sys;
use crate::types::{ErrorKind, Group, LocalSocket, Member, Options, ProcessId, Result};
use crate::util::digest;

pub(crate) fn join_mlx_ring(
    hosts: &[Vec<Endpoint>],
    rank: usize,
    mut options: Options,
    deadline: Instant,
) -> Result<Joined> {
    availability::check(Backend::MlxRing, None)?;
    if rank >= hosts.len() || hosts.iter().any(Vec::is_empty) {
        let reason =
            format!("cannot be rank {rank} of {}, each of which needs an address", hosts.len());
        return Err(ErrorKind::InvalidArgument(reason).into());
    }
    if hosts.len() == 1 {
        return Ok(super::alone(options));
    }
    if options.listen.is_some() {
        let what =
            "DIST_LISTEN on the mlx-ring backend, which cannot grow; choose the backend `any`";
        return Err(ErrorKind::Unsupported(what.to_owned()).into());
    }
    let ring = Arc::new(MlxRing::connect(hosts, rank, &options, deadline)?);
    // The ring enforces the timeout itself. The runtime would need a control thread to find whom to blame.
    options.op_timeout = None;

    let world = ProcessId(sys::random_id().map_err(system("draw random numbers"))?);
    let member = |(world_rank, row): (usize, &Vec<Endpoint>)| {
        Arc::new(Member {
            id: ProcessId(world.0.wrapping_add(world_rank as u64)),
            pid: if world_rank == rank { std::process::id() } else { 0 },
            world,
            world_rank,
            host_name: row[0].host.as_str().into(),
            host: digest(row[0].host.to_ascii_lowercase().as_bytes()),
            // Turns spinning off. Every poll of the ring is a system call, so it would gain nothing.
            is_oversubscribed: true,
            ..Member::default()
        })
    };
    let group = Group::world(rank, hosts.iter().enumerate().map(member).collect());
    let me = Arc::clone(&group.members[rank]);
    let doorbell = bind_doorbell(&me.socket_name(LocalSocket::Doorbell))?;
    let process = ProcessState::new(me, options, Some(doorbell), |_| Protocol::MlxRing(ring));
    Ok((group, Membership::new(process)))
}
