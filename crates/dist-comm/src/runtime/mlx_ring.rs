//! Makes this process a member of an MLX ring, whose ranks are known only by their addresses.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use dist_env::Endpoint;

use super::{Group, Member, MembershipGuard, ProcessState};
use crate::backend::mlx_ring::Ring;
use crate::link::Links;
use crate::progress::{Doorbell, Parker};
use crate::sys;
use crate::types::{ErrorKind, Options, ProcessId, Result, doorbell_name};
use crate::util::digest;

pub(crate) fn join_mlx_ring(
    hosts: &[Vec<Endpoint>],
    rank: usize,
    options: Options,
    deadline: Instant,
) -> Result<(Group, Arc<MembershipGuard>)> {
    crate::check_backend(dist_env::Backend::MlxRing)?;
    if rank >= hosts.len() || hosts.iter().any(Vec::is_empty) {
        let reason =
            format!("cannot be rank {rank} of {}, each of which needs an address", hosts.len());
        return Err(ErrorKind::InvalidArgument(reason).into());
    }
    if hosts.len() == 1 {
        return Ok(super::alone(options));
    }
    if options.key.is_some() {
        let reason = "a key on the mlx-ring backend, whose wire has no handshake and so would admit \
                      anybody; unset DIST_KEY, or choose the backend `any` if no rank runs MLX";
        return Err(ErrorKind::Unsupported(reason.to_owned()).into());
    }
    let ring = Ring::connect(hosts, rank, deadline)?;

    let first_id =
        sys::random_id().map_err(|cause| ErrorKind::system("draw random numbers", cause))?;
    let member = |(world_rank, row): (usize, &Vec<Endpoint>)| {
        Arc::new(Member {
            id: ProcessId(first_id.wrapping_add(world_rank as u64)),
            pid: if world_rank == rank { std::process::id() } else { 0 },
            world: ProcessId(first_id),
            world_rank,
            host_name: row[0].host.as_str().into(),
            host: digest(row[0].host.to_ascii_lowercase().as_bytes()),
            shares_memory: false,
            // Every poll is a system call, so spinning gains nothing.
            is_oversubscribed: true,
            connectivity: crate::types::Connectivity::Nobody,
            addresses: Vec::new(),
            exit_reason: OnceLock::new(),
        })
    };
    let members: Vec<_> = hosts.iter().enumerate().map(member).collect();
    let me = &members[rank];
    let doorbell = Doorbell::bind(&doorbell_name(me.pid, me.id))
        .map_err(|cause| ErrorKind::system("bind a local socket", cause))?;
    let links = Links::new(me.id, None, crossbeam_channel::never());
    let mut process = ProcessState::new(Arc::clone(me), options, None, links);
    (process.sleep, process.mlx_ring) =
        (Parker::new(Some(Arc::new(doorbell))), Some(Box::new(ring)));
    let (process, context) = (Arc::new(process), me.id.world_context());
    let membership = MembershipGuard::new(&process);
    Ok((Group::new(process, context, rank, members), membership))
}
