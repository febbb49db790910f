//! The two records that each rank publishes as it joins, and the members that all ranks make of them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dist_env::Backend;
use dist_rdzv::dial::Interfaces;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::addresses;
use crate::backend::largest_segment;
use crate::sys;
use crate::transport::{choose_rdma, replaces_shared_memory};
use crate::types::{
    Connectivity, ErrorKind, LocalSocket, Member, Options, Peer, ProcessId, Result,
};
use crate::util::{digest, notify};

/// Who and where a rank is.
#[derive(Serialize, Deserialize)]
pub(super) struct PeerInfo {
    pub id: ProcessId,
    pub pid: u32,
    host_name: String,
    /// Equal for processes that have the same loopback interface.
    pub network: u64,
    /// The same, unless a test or a spawn overrides it.
    pub host: u64,
    /// Equal for processes that compete for the same cores.
    kernel: u64,
    /// Equal for those of them that share a quota of processor time too.
    cgroup: u64,
    /// The cores that it may run on, as a bit map.
    cpus: Vec<u64>,
    pub backend: String,
    pub job_id: String,
    pub encrypts: bool,
    /// Where it takes requests to join, and whether other hosts can reach that.
    pub listen: Option<(String, bool)>,
    /// If it reached the store on loopback: whose loopback, since a tunnel may lead on from there.
    pub store_loopback: Option<u64>,
    /// Whether it reached the store only through other ranks.
    pub is_relayed: bool,
    pub peer_timeout: Duration,
    /// Rank 0's is the job's secret, or salts the key if there is one.
    pub nonce: [u8; 32],
}

/// Where a rank listens, and what it can use.
#[derive(Serialize, Deserialize)]
pub(super) struct AddressRecord {
    pub addresses: Vec<SocketAddr>,
    /// Why it cannot share memory with the first rank of its host.
    pub shm_obstacle: Option<String>,
    pub is_oversubscribed: bool,
    /// Or why it has no RDMA port.
    pub connectivity: Result<Connectivity, String>,
    pub key_check: u64,
}

impl PeerInfo {
    /// `to_store` is the address from which this process reached the store. A spawned one has a `root`.
    pub(super) fn new(
        options: &Options,
        interfaces: &Interfaces,
        to_store: Option<IpAddr>,
        root: Option<&Member>,
    ) -> io::Result<Self> {
        let kernel = digest(&sys::kernel_identity());
        let namespace = format!("{kernel} {}", sys::network_identity());
        let network = digest(format!("{namespace} {}", interfaces.identity()).as_bytes());
        let is_loopback = to_store.is_some_and(|address| address.to_canonical().is_loopback());
        Ok(Self {
            id: ProcessId(sys::random_id()?),
            pid: std::process::id(),
            host_name: sys::host_name(),
            network,
            host: root.map_or(network ^ options.host_id_override, |root| root.host),
            kernel,
            cgroup: digest(&sys::cgroup_identity()),
            cpus: sys::allowed_cpus(),
            backend: options.backend.to_string(),
            job_id: options.job_id.clone(),
            encrypts: options.encrypts,
            listen: options.listen.as_ref().map(|it| (it.to_string(), !it.is_loopback())),
            store_loopback: is_loopback.then(|| digest(namespace.as_bytes())),
            is_relayed: false,
            peer_timeout: options.peer_timeout,
            nonce: sys::random_secret()?,
        })
    }

    pub(super) fn peer(&self, rank: usize) -> Peer {
        Peer::new(rank, self.host_name.as_str())
    }

    /// Whether the calling process can share memory with this one. Memory is passed over a local socket,
    /// so reaching that socket is the proof; equal host names would not be. Their host has `ranks`.
    pub(super) fn try_sharing(&self, ranks: usize) -> io::Result<()> {
        // Shared memory counts as a file, and any rank may have to make a communicator's segment. A link
        // takes less than a pair's segment, and even a lone rank may have links to its children.
        if let Some(limit) = getrlimit(Resource::Fsize).current
            && let needed = largest_segment(ranks.max(2))
            && limit < needed as u64
        {
            let (needed, limit) = (needed.div_ceil(1 << 10), limit >> 10);
            let why = format!("that takes {needed} KiB, and `ulimit -f` allows {limit} KiB");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        }
        sys::Mapping::create(1)?;
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&sys::local_address(&LocalSocket::Listener.name(self.pid, self.id))?) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// `quota` is how many cores this process's cgroup may keep busy. Other pods on the machine have
    /// quotas of their own, and compete only for the cores themselves.
    pub(super) fn is_oversubscribed(
        &self,
        everyone: &[Self],
        parents: &[Arc<Member>],
        quota: usize,
    ) -> bool {
        let overlaps = |cpus: &[u64]| {
            self.cpus.is_empty() || self.cpus.iter().zip(cpus).any(|(a, b)| a & b != 0)
        };
        let rivals =
            everyone.iter().filter(|other| other.kernel == self.kernel && overlaps(&other.cpus));
        let parents = parents.iter().filter(|parent| parent.host == self.host).count();
        let cores: usize = self.cpus.iter().map(|word| word.count_ones() as usize).sum();
        rivals.clone().count() + parents > cores.max(quota)
            || rivals.filter(|other| other.cgroup == self.cgroup).count() + parents > quota
    }
}

/// Every rank has the same records, so all get the same members, or the same error.
pub(super) fn build(
    everyone: &[PeerInfo],
    records: Vec<AddressRecord>,
    own_rank: usize,
    backend: Backend,
) -> Result<Vec<Member>> {
    let ranks = || everyone.iter().zip(&records).enumerate();
    let findings =
        ranks().map(|(rank, (info, record))| (info.peer(rank), record.connectivity.clone()));
    let connectivity = choose_rdma(findings, backend, own_rank)?;
    let is_one_host = everyone.iter().all(|other| other.host == everyone[0].host);
    let may_share = backend != Backend::Tcp && !replaces_shared_memory(&connectivity, is_one_host);
    let mut hosts_on_tcp = Vec::new();
    for (rank, (info, record)) in ranks() {
        let (peer, obstacle) = (info.peer(rank), record.shm_obstacle.as_deref());
        if record.addresses.is_empty() {
            let reason = "it has no address but loopback, on the interface that it may use".into();
            return Err(ErrorKind::PeerUnreachable { peer, reason }.into());
        }
        let elsewhere =
            (info.host != everyone[0].host).then_some("it is not on the host of the first rank");
        if let Some(obstacle) = obstacle.or(elsewhere).filter(|_| backend == Backend::Shm) {
            let reason = format!("{peer} cannot use the shm backend: {obstacle}");
            return Err(ErrorKind::Unsupported(reason).into());
        }
        if let Some(obstacle) = obstacle.filter(|_| may_share) {
            if own_rank == 0 && hosts_on_tcp.is_empty() {
                notify(format_args!(
                    "{peer} cannot share memory ({obstacle}), so the ranks of its host use TCP"
                ));
            }
            hosts_on_tcp.push(info.host);
        }
    }
    let mut offers: Vec<_> =
        ranks().map(|(_, (info, it))| (info.host, it.addresses.clone())).collect();
    addresses::demote_shared(&mut offers);
    let members =
        ranks().zip(offers).map(|((world_rank, (info, record)), (host, addresses))| Member {
            id: info.id,
            pid: info.pid,
            world: everyone[0].id,
            world_rank,
            host_name: info.host_name.as_str().into(),
            host,
            shares_memory: may_share && !hosts_on_tcp.contains(&host),
            is_oversubscribed: record.is_oversubscribed,
            connectivity: connectivity[world_rank].clone(),
            addresses,
            is_relayed: false,
            exit_reason: OnceLock::new(),
        });
    Ok(members.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_too_many_for_the_cores_or_for_their_own_pods_quota() {
        let interfaces = Interfaces::read().unwrap();
        let is_oversubscribed = |pods: &[u64]| {
            let rank = || PeerInfo::new(&Options::default(), &interfaces, None, None).unwrap();
            let everyone = Vec::from_iter(pods.iter().map(|&cgroup| PeerInfo {
                cgroup,
                cpus: vec![0xF],
                ..rank()
            }));
            everyone[0].is_oversubscribed(&everyone, &[], 2)
        };
        assert!(!is_oversubscribed(&[0, 0, 1, 1]));
        assert!(is_oversubscribed(&[0, 0, 0]) && is_oversubscribed(&[0, 1, 2, 3, 4]));
    }
}
