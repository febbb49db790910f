//! Which pairs of processes share memory, and which use RDMA.
//!
//! These are pure functions of what every process published when it joined, so all agree on them.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use dist_env::Backend;

use crate::types::{Connectivity, ErrorKind, Member, Peer};
use crate::util::notify;

/// What carries a communicator's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Nothing: it has one rank.
    None,
    /// Shared memory.
    Shm,
    /// TCP.
    Tcp,
    /// The wire of MLX's ring.
    MlxRing,
    /// Shared memory inside hosts, and TCP between them.
    Mixed,
    /// RDMA, between some or all of the ranks that share no memory.
    Rdma,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::MlxRing => "mlx-ring",
            Self::Mixed => "shm+tcp",
            Self::Rdma => "rdma",
        })
    }
}

/// Sums up the links between `members`, for the user.
pub(crate) fn classify(members: &[Arc<Member>]) -> Transport {
    let with_ports = || members.iter().filter(|it| it.connectivity != Connectivity::Nobody);
    let mut hosts = HashSet::new();
    if members.len() == 1 {
        Transport::None
    } else if members.iter().all(|member| member.shares_memory_with(&members[0])) {
        Transport::Shm
    } else if with_ports().any(|a| with_ports().any(|b| a.id != b.id && uses_rdma(a, b))) {
        Transport::Rdma
    } else if members.iter().any(|member| member.shares_memory && !hosts.insert(member.host)) {
        Transport::Mixed
    } else {
        Transport::Tcp
    }
}

pub(super) fn uses_rdma(one: &Member, other: &Member) -> bool {
    let reaches = |from: &Member, to: &Member| match &from.connectivity {
        Connectivity::Nobody => false,
        Connectivity::Everyone { .. } => true,
        Connectivity::Cabled { peers, .. } => peers.contains(&to.id),
    };
    reaches(one, other) && reaches(other, one) && !one.shares_memory_with(other)
}

/// Whether a world uses RDMA even within a host. It does if the user listed the cables, or if the user
/// asked for RDMA on a single host, where it would otherwise carry nothing.
pub(crate) fn replaces_shared_memory(world: &[Connectivity], is_one_host: bool) -> bool {
    world.iter().any(|connectivity| match connectivity {
        Connectivity::Nobody => false,
        Connectivity::Everyone { .. } => is_one_host,
        Connectivity::Cabled { .. } => true,
    })
}

/// Each rank's connectivity, from what it found when it opened its ports. A rank that found none fails
/// the world if RDMA was asked for by name. Otherwise it does without, which rank 0 says once.
pub(crate) fn choose_rdma(
    findings: impl Iterator<Item = (Peer, Result<Connectivity, String>)>,
    backend: Backend,
    own_rank: usize,
) -> Result<Vec<Connectivity>, ErrorKind> {
    let mut is_told = own_rank != 0;
    let choose = |(peer, found): (Peer, Result<Connectivity, String>)| match found {
        Err(why) if backend == Backend::Rdma => {
            Err(ErrorKind::Unsupported(format!("{peer} cannot use the rdma backend: {why}")))
        }
        Err(why) if !std::mem::replace(&mut is_told, true) => {
            notify(format_args!("{peer} cannot use RDMA ({why}), so it does without"));
            Ok(Connectivity::Nobody)
        }
        found => Ok(found.unwrap_or_default()),
    };
    findings.map(choose).collect()
}

/// Whether large transfers should stay between neighbours in rank order, because only those have
/// cables or because the user prefers it. Among three ranks or fewer, all are neighbours anyway.
pub(crate) fn is_cabled_ring(members: &[Arc<Member>]) -> bool {
    let Connectivity::Cabled { prefers_ring, .. } = members[0].connectivity else { return false };
    let size = members.len();
    let all_reach = |steps: usize| {
        (0..size).all(|rank| uses_rdma(&members[rank], &members[(rank + steps) % size]))
    };
    size > 3 && all_reach(1) && (prefers_ring || !(2..=size / 2).all(all_reach))
}
