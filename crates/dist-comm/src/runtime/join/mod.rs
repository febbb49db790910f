//! Makes this process a member of a job, in two all-gathers through the launcher's store.
//!
//! The first exchanges each rank's [`PeerInfo`]. That settles which ranks share a host, and so what each
//! must listen on. The second exchanges each rank's [`AddressRecord`]. Ranks that must relay for each
//! other make a third, for their [`routes`].

mod addresses;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod members;
mod mlx_ring;
pub(crate) mod newcomers;
mod record;
mod routes;
mod spawn;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use dist_env::{Backend, MAX_WORLD};
use dist_rdzv::Exchange;
use dist_rdzv::dial::{Interfaces, Relay, require_key, reserve_descriptors};
use dist_rdzv::guest::CloseOnFork;
use members::{AddressRecord, PeerInfo};
pub(crate) use mlx_ring::join_mlx_ring;
use newcomers::{Listener, Terms};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
pub(crate) use spawn::{SpawnInfo, SpawnReply};

use super::{Membership, ProcessState};
use crate::backend::Protocol;
use crate::control::{JoinParameters, Secret, Setup};
use crate::progress::Doorbell;
use crate::sys;
use crate::transport::{LocalEnd, rdma};
use crate::types::{Error, ErrorKind, Group, LocalSocket, Member, Options, Party, Peer, Result};
use crate::util::lock;

/// The group of the world, and what keeps this process in it.
pub(crate) type Joined = (Group, Arc<Membership>);

/// A world of one: no thread and no socket.
pub(crate) fn alone(options: Options) -> Joined {
    let (pid, host_name) = (std::process::id(), sys::host_name().into());
    let me = Arc::new(Member { pid, host_name, ..Member::default() });
    let process = ProcessState::new(Arc::clone(&me), options, None, Protocol::Native);
    (Group::world(0, vec![me]), Membership::new(process))
}

/// Where a world comes from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    NewJob,
    /// They count as being on the host of their parents' root, and listen on its addresses.
    Children(&'a SpawnInfo),
    /// They have got these terms from a running job, over this address of theirs.
    Newcomers(&'a Terms, Option<IpAddr>),
}

pub(crate) fn join(
    exchange: &mut dyn Exchange,
    options: Options,
    deadline: Instant,
    origin: Origin<'_>,
) -> Result<Joined> {
    let (parents, inherited, local_ip) = match origin {
        Origin::NewJob => (None, None, exchange.local_ip()),
        Origin::Children(parents) => {
            (Some(parents), Some(&parents.parameters), exchange.local_ip())
        }
        Origin::Newcomers(terms, to_job) => (None, Some(&terms.parameters), to_job),
    };
    let (rank, size) = (exchange.rank(), exchange.size());
    if rank >= size || size > MAX_WORLD {
        let reason = format!("cannot be rank {rank} of {size}; a world has 1 to {MAX_WORLD} ranks");
        return Err(ErrorKind::InvalidArgument(reason).into());
    }

    // A world of one has no store to send its secret through, and children get their parents'.
    if options.encrypts && size > 1 && parents.is_none() {
        require_key(options.key.as_ref())?;
    }

    if options.listen.is_some() && options.key.is_none() {
        let reason = "DIST_LISTEN needs DIST_KEY, or anybody could join; give every process the same long random one";
        return Err(ErrorKind::InvalidArgument(reason.to_owned()).into());
    }

    // An all-to-all needs a link to every peer, and a control connection watches each link.
    reserve_descriptors(
        2 * size + options.listen.as_ref().map_or(0, |_| newcomers::MAX_CONNECTIONS),
    );
    let interfaces = Interfaces::read().map_err(system("list the network interfaces"))?;
    let offer = interfaces.offer(options.interface.as_deref(), local_ip);
    let offer = offer.map_err(ErrorKind::InvalidArgument)?;
    let me =
        PeerInfo::new(&options, &interfaces, exchange.local_ip(), parents.map(SpawnInfo::root));
    let mut me = me.map_err(system("draw random numbers"))?;
    me.is_relayed = exchange.is_relayed();
    let local_listener = sys::local_address(&LocalSocket::Listener.name(me.pid, me.id))
        .and_then(|address| addresses::listen(&address))
        .map_err(system("listen on a local socket"))?;
    let doorbell = bind_doorbell(&LocalSocket::Doorbell.name(me.pid, me.id))?;

    let everyone = all_gather(exchange, &me, deadline)?;
    let agree = |describe: &dyn Fn(usize) -> String| {
        Party::agree(rank, size, |rank| everyone[rank].peer(rank), describe)
    };
    agree(&|rank| format!("belongs to job {:?}", everyone[rank].job_id))?;
    agree(&|rank| format!("asked for backend {}", everyone[rank].backend))?;
    let setting = |rank: usize| if everyone[rank].encrypts { "on" } else { "off" };
    agree(&|rank| format!("has DIST_ENCRYPT={}", setting(rank)))?;
    check_backend(options.backend)?;
    if options.encrypts && rdma::Fabric::is_wanted(&options) {
        let what = "RDMA while DIST_ENCRYPT is on, which cannot protect it; set DIST_BACKEND=tcp, or turn that off";
        return Err(ErrorKind::Unsupported(what.to_owned()).into());
    }

    let neighbours = everyone.iter().filter(|other| other.network == me.network).count() - 1;
    // A world of one joins only to spawn, and children run on their root's host.
    if neighbours > 0 || size == 1 || parents.is_some() {
        dist_rdzv::dial::check_loopback()?;
    }

    let ids: Vec<_> = everyone.iter().map(|other| other.id).collect();
    let count_on_host = |ranks: &[PeerInfo]| ranks.iter().filter(|it| it.host == me.host).count();
    let (on_host, local_rank) = (count_on_host(&everyone), count_on_host(&everyone[..rank]));
    let placement = rdma::Placement { world: &ids, on_host, local_rank, listening: &offer };
    let fabric = rdma::Fabric::open(&options, &placement);
    let is_local = everyone.iter().all(|other| other.network == me.network)
        || everyone
            .iter()
            .all(|other| other.store_loopback.is_some_and(|it| me.store_loopback == Some(it)));
    // Newcomers may come from any host that can reach a listener.
    let is_open =
        !offer.is_empty() && everyone.iter().any(|it| matches!(it.listen, Some((_, true))));
    let offer = match origin {
        Origin::Children(parents) => parents.root().addresses.iter().map(SocketAddr::ip).collect(),
        Origin::NewJob if is_local && !is_open => vec![Ipv4Addr::LOCALHOST.into()],
        Origin::Newcomers(terms, _) if terms.is_on_loopback() => vec![Ipv4Addr::LOCALHOST.into()],
        _ => offer,
    };
    let is_new_job = matches!(origin, Origin::NewJob);
    let for_newcomers = bind_for_newcomers(&options, &everyone, rank, &offer, &origin)?;
    let (listener, addresses) =
        addresses::listen_on(&offer).map_err(system("listen on a TCP port"))?;
    // The rank with the shortest timeout must hear several heartbeats within it.
    let heartbeat =
        everyone.iter().fold(me.peer_timeout, |least, it| least.min(it.peer_timeout)) / 5;
    let mut parameters = match inherited.cloned() {
        Some(theirs) => JoinParameters { heartbeat: heartbeat.min(theirs.heartbeat), ..theirs },
        None => JoinParameters {
            secret: Secret::derive(&everyone[0].nonce, options.key.as_ref()),
            heartbeat,
        },
    };
    let parents = parents.map_or(Vec::new(), |parents| parents.members.clone());
    let first_of_host = everyone.iter().find(|other| other.host == me.host).unwrap_or(&me);
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    let record = AddressRecord {
        addresses,
        shm_obstacle: first_of_host.try_sharing(on_host).err().map(|error| error.to_string()),
        is_oversubscribed: me.is_oversubscribed(&everyone, &parents, quota),
        connectivity: fabric.as_ref().map(|it| it.connectivity.clone()).map_err(String::clone),
        key_check: parameters.secret.check(),
    };
    let records = all_gather(exchange, &record, deadline)?;
    let key_check = |rank: usize| records[rank].key_check as u32;
    agree(&|rank| format!("has a DIST_KEY (or none) that hashes to {:08x}", key_check(rank)))?;
    let mut members = members::build(&everyone, records, rank, options.backend)?;
    if is_new_job {
        parameters.secret = parameters.secret.bind_to(&members);
    }
    let relay = || start_relay(exchange, &mut members, &offer, &interfaces, deadline);
    let relay = everyone.iter().any(|other| other.is_relayed).then(relay).transpose()?;
    let members = Vec::from_iter(members.into_iter().map(Arc::new));

    let (me, fabric) = (Arc::clone(&members[rank]), fabric.unwrap_or_default());
    let process =
        ProcessState::new(me.clone(), options.clone(), Some(doorbell.clone()), Protocol::Native);
    *lock(&process.relay) = relay;
    let (progress, owner) = (process.progress.clone(), process.clone());
    let setup = Setup {
        me: me.clone(),
        peer_timeout: options.peer_timeout,
        parameters,
        members: members.clone(),
        parents,
        runtime: process.clone(),
        inspect: process.clone(),
    };
    let local = Arc::new(LocalEnd { me, options, doorbell, fabric, progress, owner });
    let listeners = vec![listener, local_listener];
    process.control.start(setup, local, listeners).map_err(system("start the control thread"))?;
    let membership = Membership::new(process);
    if is_new_job {
        Listener::start(&membership.0, for_newcomers).map_err(system("listen at DIST_LISTEN"))?;
    }
    Ok((Group::world(rank, members), membership))
}

/// The first rank of each host binds the port while joining, so that one which is taken is an error.
/// Newcomers only try their address, before they hold the job up: a member may have the port.
fn bind_for_newcomers(
    options: &Options,
    everyone: &[PeerInfo],
    rank: usize,
    offer: &[IpAddr],
    origin: &Origin,
) -> Result<Option<CloseOnFork<Socket>>> {
    let (Some(address), me) = (&options.listen, &everyone[rank]) else { return Ok(None) };
    if options.cabling.is_some() || everyone.iter().any(|other| other.is_relayed) {
        let what = "DIST_LISTEN on hosts that are cabled to each other, which a newcomer is not";
        return Err(ErrorKind::Unsupported(what.to_owned()).into());
    }
    if everyone[..rank].iter().any(|it| (it.network, &it.listen) == (me.network, &me.listen)) {
        return Ok(None);
    }
    let named = |cause: io::Error| io::Error::new(cause.kind(), format!("{address}: {cause}"));
    let bound = newcomers::bind(address, offer, options.interface.is_some()).map_err(named);
    match (bound, origin) {
        (Ok(socket), Origin::NewJob) => Ok(Some(socket)),
        (Err(error), Origin::Newcomers(..)) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        (bound, _) => bound.map(|_| None).map_err(system("listen at DIST_LISTEN")),
    }
}

fn start_relay(
    exchange: &mut dyn Exchange,
    members: &mut [Member],
    addresses: &[IpAddr],
    interfaces: &Interfaces,
    deadline: Instant,
) -> Result<Relay> {
    let size = members.len();
    if size > routes::MAX_RANKS {
        let most = routes::MAX_RANKS;
        let what = format!("more than {most} ranks on hosts that cannot all reach each other");
        return Err(ErrorKind::Unsupported(what).into());
    }
    reserve_descriptors(size * (size + 4));
    let (listeners, own) =
        routes::Listeners::open(size, addresses).map_err(system("listen on a TCP port"))?;
    let ports: Vec<routes::Ports> = all_gather(exchange, &own, deadline)?;
    let peer = |rank: usize| Peer::new(rank, &*members[rank].host_name);
    Party::agree(exchange.rank(), size, peer, |rank| {
        format!("relays to {} ranks", ports[rank].len())
    })?;
    listeners.relay(members, &ports, exchange.rank(), interfaces).map_err(system("start relaying"))
}

/// Refuses a backend that ranks which have met at a store cannot go on with.
fn check_backend(backend: Backend) -> Result<()> {
    match backend {
        // Joining tries these, and can name the rank that lacks one.
        Backend::Any | Backend::Shm | Backend::Tcp | Backend::Rdma => Ok(()),
        // Forming the device communicator does the same for this one.
        Backend::Nccl if cfg!(feature = "nccl") => Ok(()),
        Backend::MlxRing => Err(ErrorKind::Unsupported(
            "the mlx-ring backend without a list of addresses; start the ranks with `mlx.launch \
             --backend ring`, or set MLX_RANK and MLX_HOSTFILE"
                .to_owned(),
        )
        .into()),
        other => super::availability::check(other, None),
    }
}

fn bind_doorbell(name: &str) -> Result<Arc<Doorbell>> {
    Doorbell::bind(name).map(Arc::new).map_err(system("bind a local socket"))
}

fn system(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| ErrorKind::system(action, cause).into()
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
            let reason = format!("it has {}", record::OTHER_BUILD);
            ErrorKind::PeerFailed { peer: Peer::new(rank, "an unknown host"), reason }.into()
        })
    };
    records.iter().enumerate().map(decode).collect()
}
