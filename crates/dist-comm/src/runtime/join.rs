//! Turns the ranks of a store into the members of a job, in two exchanges.
//!
//! The first says who and where each rank is. That settles which ranks share a host and so what each
//! must listen on. The second publishes those addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dist_env::{Backend, MAX_WORLD};
use dist_rdzv::Exchange;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::addresses::{self, Interfaces};
use super::record::{self, OTHER_BUILD};
use super::{Group, Member, MembershipGuard, ProcessState, SpawnInfo};
use crate::control::Secret;
use crate::link::Links;
use crate::progress::Doorbell;
use crate::transport::rdma;
use crate::transport::rdma::Fabric;
use crate::types::{
    Connectivity, Error, ErrorKind, Options, Party, Peer, ProcessId, Result, doorbell_name,
    listener_name,
};
use crate::util::{digest, lock};
use crate::{control, sys};

#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    id: ProcessId,
    pid: u32,
    host_name: String,
    /// Equal for processes that have the same loopback.
    network: u64,
    override_host_id: u64,
    kernel: u64,
    cpus: Vec<u64>,
    backend: String,
    job_id: String,
    store_is_loopback: bool,
    peer_timeout: Duration,
    /// Rank 0's is the job's secret, or salts the key if there is one.
    nonce: [u8; 32],
}

#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    addresses: Vec<SocketAddr>,
    /// Why it cannot share memory with the first rank of its host.
    obstacle: Option<String>,
    is_oversubscribed: bool,
    /// To whom it has an RDMA port, or why it has none.
    connectivity: Result<Connectivity, String>,
    key_check: u64,
}

impl Introduction {
    fn host(&self) -> u64 {
        self.network ^ self.override_host_id
    }

    fn peer(&self, rank: usize) -> Peer {
        Peer::new(rank, self.host_name.as_str())
    }
}

/// A world of one: no thread and no socket.
pub(crate) fn alone(options: Options) -> (Group, Arc<MembershipGuard>) {
    let me = Arc::new(Member {
        id: ProcessId(0),
        pid: std::process::id(),
        world: ProcessId(0),
        world_rank: 0,
        host_name: host_name().into(),
        host: 0,
        shares_memory: false,
        is_oversubscribed: false,
        connectivity: Connectivity::Nobody,
        addresses: Vec::new(),
        exit_reason: OnceLock::new(),
    });
    let links = Links::new(me.id, None, crossbeam_channel::never());
    let process = Arc::new(ProcessState::new(Arc::clone(&me), options, None, links));
    let membership = MembershipGuard::new(&process);
    (Group::new(process, me.id.world_context(), 0, vec![me]), membership)
}

/// Children that were spawned bring their `invitation`. They take its root's place in the network.
pub(crate) fn join(
    exchange: &mut dyn Exchange,
    options: Options,
    deadline: Instant,
    invitation: Option<&SpawnInfo>,
) -> Result<(Group, Arc<MembershipGuard>)> {
    let (rank, size) = (exchange.rank(), exchange.size());
    if rank >= size || size > MAX_WORLD {
        let reason = format!("cannot be rank {rank} of {size}; a world has 1 to {MAX_WORLD} ranks");
        return Err(ErrorKind::InvalidArgument(reason).into());
    }

    let interfaces = Interfaces::read().map_err(system("list the network interfaces"))?;
    let offer = interfaces.offer(options.interface.as_deref(), exchange.local_ip())?;
    let mut me = introduce(&options, &interfaces, exchange.local_ip())
        .map_err(system("draw random numbers"))?;
    if let Some(root) = invitation.map(SpawnInfo::root) {
        me.override_host_id = me.network ^ root.host;
    }
    let door = sys::local_address(&listener_name(me.pid, me.id))
        .and_then(|address| addresses::listen(&address));
    let door = door.map_err(system("listen on a local socket"))?;
    let doorbell = Arc::new(
        Doorbell::bind(&doorbell_name(me.pid, me.id)).map_err(system("bind a local socket"))?,
    );

    let everyone = all_gather(exchange, &me, deadline)?;
    let agree = |describe: &dyn Fn(usize) -> String| check_agreement(&everyone, rank, describe);
    agree(&|rank| format!("belongs to job {:?}", everyone[rank].job_id))?;
    agree(&|rank| format!("asked for backend {}", everyone[rank].backend))?;
    crate::availability::admit(options.backend)?;

    let ids: Vec<_> = everyone.iter().map(|other| other.id).collect();
    let fabric = Fabric::open(&options, &ids, &offer);
    let is_local = everyone.iter().all(|other| other.network == me.network)
        || everyone.iter().all(|other| other.store_is_loopback);
    let offer = match invitation {
        Some(invitation) => invitation.root().addresses.iter().map(SocketAddr::ip).collect(),
        None if is_local => vec![Ipv4Addr::LOCALHOST.into()],
        None => offer,
    };
    let (listener, addresses) =
        addresses::listen_on(&offer).map_err(system("listen on a TCP port"))?;
    let secret = invitation.map_or_else(
        || Secret::derive(&everyone[0].nonce, options.key.as_ref()),
        |invitation| invitation.secret.clone(),
    );
    let parents = invitation.map_or(&[][..], |invitation| &invitation.parents);
    let first_of_host = everyone.iter().find(|other| other.host() == me.host()).unwrap_or(&me);
    let card = Card {
        addresses,
        obstacle: try_sharing(first_of_host).err().map(|error| error.to_string()),
        is_oversubscribed: is_oversubscribed(&me, &everyone, parents),
        connectivity: fabric
            .as_ref()
            .map(|fabric| fabric.connectivity.clone())
            .map_err(String::clone),
        key_check: secret.check(),
    };
    let cards = all_gather(exchange, &card, deadline)?;
    agree(&|rank| {
        format!("has a DIST_KEY (or none) that hashes to {:08x}", cards[rank].key_check as u32)
    })?;
    let members = enrol(&everyone, cards, rank, options.backend)?;

    let beat =
        everyone.iter().map(|other| other.peer_timeout).min().unwrap_or(options.peer_timeout) / 5;
    let beat = invitation.map_or(beat, |invitation| beat.min(invitation.beat));
    let setup = control::Setup {
        listeners: [listener, door],
        secret,
        members: members.clone(),
        parents: parents.to_vec(),
        beat,
    };
    let (control, starter, opened) =
        control::prepare(setup).map_err(system("set up the control plane"))?;
    let links = Links::new(me.id, Some(control.clone()), opened);
    let process = Arc::new(ProcessState::new(
        Arc::clone(&members[rank]),
        options,
        Some((control, doorbell)),
        links,
    ));
    process.fabric.get_or_init(|| fabric.unwrap_or_default());
    *lock(&process.control_thread) =
        Some(starter.start(&process).map_err(system("start the control thread"))?);
    let membership = MembershipGuard::new(&process);
    Ok((Group::new(process, everyone[0].id.world_context(), rank, members), membership))
}

fn system(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| ErrorKind::system(action, cause).into()
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn introduce(
    options: &Options,
    interfaces: &Interfaces,
    reached_store: Option<IpAddr>,
) -> io::Result<Introduction> {
    let kernel = digest(&sys::kernel_identity());
    Ok(Introduction {
        id: ProcessId(sys::random_id()?),
        pid: std::process::id(),
        host_name: host_name(),
        network: digest(
            format!("{kernel} {} {}", sys::network_identity(), interfaces.identity()).as_bytes(),
        ),
        override_host_id: options.override_host_id,
        kernel,
        cpus: sys::allowed_cpus(),
        backend: options.backend.to_string(),
        job_id: options.job_id.clone(),
        store_is_loopback: reached_store
            .is_some_and(|address| address.to_canonical().is_loopback()),
        peer_timeout: options.peer_timeout,
        nonce: sys::random_secret()?,
    })
}

fn all_gather<T: Serialize + DeserializeOwned>(
    exchange: &mut dyn Exchange,
    mine: &T,
    deadline: Instant,
) -> Result<Vec<T>> {
    let record = record::encode(mine);
    let records = exchange.all_gather(&record, deadline)?;
    if records.len() != exchange.size() || records[exchange.rank()] != record {
        let reason = "the store did not give back one value for each rank; do two processes have the same rank?";
        return Err(ErrorKind::InvalidArgument(reason.to_owned()).into());
    }
    let decode = |(rank, record): (usize, &Vec<u8>)| {
        record::decode(record).ok_or_else(|| {
            let reason = format!("it has {OTHER_BUILD}");
            ErrorKind::PeerFailed { peer: Peer::new(rank, "an unknown host"), reason }.into()
        })
    };
    records.iter().enumerate().map(decode).collect()
}

fn check_agreement(
    everyone: &[Introduction],
    rank: usize,
    describe: &dyn Fn(usize) -> String,
) -> Result<()> {
    let mine = describe(rank);
    let party = |rank: usize| Party {
        peer: everyone[rank].peer(rank),
        action: describe(rank),
        location: None,
    };
    match (0..everyone.len()).find(|&other| describe(other) != mine) {
        Some(other) => {
            Err(ErrorKind::Mismatch { theirs: party(other).into(), ours: party(rank).into() }
                .into())
        }
        None => Ok(()),
    }
}

/// Reaching a process's local socket proves that it is on this host, which its host's name does not.
fn try_sharing(first_of_host: &Introduction) -> io::Result<()> {
    sys::Mapping::create(1)?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&sys::local_address(&listener_name(first_of_host.pid, first_of_host.id))?)
    {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

pub(super) fn is_oversubscribed(
    me: &Introduction,
    everyone: &[Introduction],
    parents: &[Arc<Member>],
) -> bool {
    let overlaps =
        |other: &[u64]| me.cpus.is_empty() || me.cpus.iter().zip(other).any(|(a, b)| a & b != 0);
    let rivals =
        everyone.iter().filter(|other| other.kernel == me.kernel && overlaps(&other.cpus)).count();
    rivals + parents.iter().filter(|parent| parent.host == me.host()).count()
        > std::thread::available_parallelism().map_or(1, usize::from)
}

/// Every rank reaches the same verdicts here, since all have the same records.
pub(super) fn enrol(
    everyone: &[Introduction],
    cards: Vec<Card>,
    rank: usize,
    backend: Backend,
) -> Result<Vec<Arc<Member>>> {
    let findings = cards
        .iter()
        .enumerate()
        .map(|(rank, card)| (everyone[rank].peer(rank), card.connectivity.clone()));
    let reaches = rdma::settle(findings, backend, rank)?;
    let is_one_host = everyone.iter().all(|other| other.host() == everyone[0].host());
    let may_share = backend != Backend::Tcp && !rdma::replaces_shared_memory(&reaches, is_one_host);
    let mut hosts_on_tcp = Vec::new();
    for (other, (introduction, card)) in everyone.iter().zip(&cards).enumerate() {
        let peer = introduction.peer(other);
        if card.addresses.is_empty() {
            let reason =
                "it has no address but loopback, on the interface that it may use".to_owned();
            return Err(ErrorKind::PeerUnreachable { peer, reason }.into());
        }
        let elsewhere = (introduction.host() != everyone[0].host())
            .then_some("it is not on the host of the first rank");
        if let Some(obstacle) =
            card.obstacle.as_deref().or(elsewhere).filter(|_| backend == Backend::Shm)
        {
            return Err(ErrorKind::Unsupported(format!(
                "{peer} cannot use the shm backend: {obstacle}"
            ))
            .into());
        }
        if let Some(obstacle) = card.obstacle.as_ref().filter(|_| may_share) {
            if rank == 0 && hosts_on_tcp.is_empty() {
                crate::util::notify(format_args!(
                    "{peer} cannot share memory ({obstacle}), so the ranks of its host use TCP"
                ));
            }
            hosts_on_tcp.push(introduction.host());
        }
    }
    let mut offers: Vec<_> = everyone
        .iter()
        .zip(&cards)
        .map(|(who, card)| (who.host(), card.addresses.clone()))
        .collect();
    addresses::demote_shared(&mut offers);
    let members = everyone.iter().zip(cards).zip(offers).enumerate().map(
        |(world_rank, ((who, card), (host, addresses)))| {
            Arc::new(Member {
                id: who.id,
                pid: who.pid,
                world: everyone[0].id,
                world_rank,
                host_name: who.host_name.as_str().into(),
                host,
                shares_memory: may_share && !hosts_on_tcp.contains(&host),
                is_oversubscribed: card.is_oversubscribed,
                connectivity: reaches[world_rank].clone(),
                addresses,
                exit_reason: OnceLock::new(),
            })
        },
    );
    Ok(members.collect())
}
