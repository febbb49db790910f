//! Which pairs of processes use RDMA. Every process works it out alike, from what each has published.

use std::sync::Arc;

use dist_env::Backend;

use crate::types::{Connectivity, ErrorKind, Member, Peer};

pub(crate) fn uses_rdma(one: &Member, other: &Member) -> bool {
    one.connectivity.includes(other)
        && other.connectivity.includes(one)
        && !one.shares_memory_with(other)
}

/// Whether any two of `members` use RDMA.
pub(crate) fn links_any(members: &[Arc<Member>]) -> bool {
    let with_ports = || members.iter().filter(|member| member.connectivity != Connectivity::Nobody);
    with_ports().any(|one| with_ports().any(|other| one.id != other.id && uses_rdma(one, other)))
}

/// Whether a world uses its devices even within a host: where a matrix says who uses which, or
/// where they would otherwise carry nothing although they were asked for.
pub(crate) fn replaces_shared_memory(world: &[Connectivity], is_one_host: bool) -> bool {
    world.iter().any(|connectivity| match connectivity {
        Connectivity::Nobody => false,
        Connectivity::Everyone => is_one_host,
        Connectivity::Cabled { .. } => true,
    })
}

/// Each rank's reach, from what it found when it opened its ports. A rank that found none fails the
/// world if RDMA was asked for by name. Otherwise it does without, which rank 0 says once.
pub(crate) fn settle(
    findings: impl Iterator<Item = (Peer, Result<Connectivity, String>)>,
    backend: Backend,
    own_rank: usize,
) -> Result<Vec<Connectivity>, ErrorKind> {
    let mut is_told = own_rank != 0;
    let settle = |(peer, found): (Peer, Result<Connectivity, String>)| match found {
        Err(why) if backend == Backend::Rdma => {
            Err(ErrorKind::Unsupported(format!("{peer} cannot use the rdma backend: {why}")))
        }
        Err(why) if !std::mem::replace(&mut is_told, true) => {
            crate::util::notify(format_args!("{peer} cannot use RDMA ({why}), so it does without"));
            Ok(Connectivity::Nobody)
        }
        found => Ok(found.unwrap_or_default()),
    };
    findings.map(settle).collect()
}

/// Whether large transfers should stay between neighbours in rank order. Among three, all do.
pub(crate) fn is_cabled_ring(members: &[Arc<Member>]) -> bool {
    let Connectivity::Cabled { prefers_ring, .. } = members[0].connectivity else { return false };
    let size = members.len();
    let all_reach = |steps: usize| {
        (0..size).all(|rank| uses_rdma(&members[rank], &members[(rank + steps) % size]))
    };
    size > 3 && all_reach(1) && (prefers_ring || !(2..=size / 2).all(all_reach))
}
