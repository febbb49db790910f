//! Forms the ring: listens on this rank's addresses for the left neighbour, and dials the right one's.
//!
//! MLX binds an address only once the one before it has its connection, and takes whoever connects
//! for its neighbour. So addresses are dialled in order, and no connection is made just to look.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use dist_rdzv::dial::{self, Backoff};
use dist_rdzv::guest::CloseOnFork;

use super::layout::{RingPosition, Side};
use super::sockets::{Sockets, Stream, is_store_client};
use super::{MlxRing, State};
use crate::types::{ErrorKind, Options, Peer};
use crate::util::is_transient;

/// How long one attempt to connect gets before the listeners are looked at again.
const ATTEMPT: Duration = Duration::from_secs(3);

impl MlxRing {
    /// `hosts` has each rank's addresses, for two or more ranks that include `rank`.
    pub(crate) fn connect(
        hosts: &[Vec<Endpoint>],
        rank: usize,
        options: &Options,
        deadline: Instant,
    ) -> Result<Self, ErrorKind> {
        check_hosts(hosts).map_err(ErrorKind::InvalidArgument)?;
        let position = RingPosition { rank, size: hosts.len(), connections: hosts[rank].len() };
        let listeners = hosts[rank].iter().map(|own| listen(own, deadline));
        let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
        let mut left: Vec<Option<Stream>> = listeners.iter().map(|_| None).collect();
        let (targets, mut right) = (&hosts[position.neighbour(Side::Right)], Vec::new());
        let mut backoff = Backoff::new();
        loop {
            let refusal = targets[right.len()..].iter().find_map(|target| {
                let dialled = dial_once(target, deadline).map(|stream| right.push(stream));
                dialled
                    .err()
                    .map(|cause| format!("nothing took a connection at {target} ({cause})"))
            });
            for (listener, slot) in listeners.iter().zip(&mut left) {
                if slot.is_none() {
                    *slot = accept(listener)
                        .map_err(|cause| ErrorKind::system("accept a connection", cause))?;
                }
                if slot.as_ref().is_some_and(|stream| is_store_client(stream).unwrap_or(false)) {
                    return Err(other_backend());
                }
            }
            let (side, lack) = match (refusal, left.iter().position(Option::is_none)) {
                (Some(refusal), _) => (Side::Right, refusal),
                (None, Some(own)) => {
                    (Side::Left, format!("it did not connect to {}", hosts[rank][own]))
                }
                (None, None) => break,
            };
            if !backoff.pause(deadline) {
                let rank = position.neighbour(side);
                let reason = format!(
                    "{lack} before DIST_INIT_TIMEOUT passed; every rank of this ring must be started, \
                     with the same host file, and run MLX or ask for the backend mlx-ring"
                );
                let peer = Peer::new(rank, hosts[rank][0].host.as_str());
                return Err(ErrorKind::PeerUnreachable { peer, reason });
            }
        }
        let sockets = Sockets::new(left.into_iter().flatten().collect(), right)
            .map_err(|cause| ErrorKind::system("set up a connection", cause))?;
        let state = State { sockets: Some(sockets), ..State::default() };
        let Options { op_timeout, peer_timeout, .. } = *options;
        Ok(Self { position, op_timeout, peer_timeout, state: Mutex::new(state) })
    }
}

pub(super) fn other_backend() -> ErrorKind {
    ErrorKind::Rendezvous(Arc::new(dist_rdzv::Error::Protocol(
        "ranks asked for different backends: this one for mlx-ring, but one that connected to it \
         speaks distworld's own protocol; give every rank that does not run MLX the same DIST_BACKEND"
            .to_owned(),
    )))
}

/// Unequal numbers of addresses, or one that is listed twice, would only show as a hang or as wrong data.
fn check_hosts(hosts: &[Vec<Endpoint>]) -> Result<(), String> {
    let mut owners = HashMap::new();
    for (rank, row) in hosts.iter().enumerate() {
        if row.len() != hosts[0].len() {
            return Err(format!(
                "rank {rank} has {} address(es), but rank 0 has {}; mlx-ring needs equally many for each",
                row.len(),
                hosts[0].len()
            ));
        }
        for address in row {
            if let Some(owner) = owners.insert(address, rank) {
                return Err(format!(
                    "{address} is listed for rank {rank}, and before that for rank {owner}; mlx-ring \
                     needs a port for each connection"
                ));
            }
        }
    }
    Ok(())
}

/// The one address at which both ends meet. IPv4 comes first, since MLX has nothing else.
fn resolve(endpoint: &Endpoint, deadline: Instant) -> io::Result<SocketAddr> {
    let addresses = dial::resolve(&endpoint.host, deadline)?.into_iter();
    let mut address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
    address.set_port(endpoint.port);
    Ok(address)
}

fn listen(own: &Endpoint, deadline: Instant) -> Result<CloseOnFork<TcpListener>, ErrorKind> {
    // A container's own name may take a while to appear in DNS.
    let (mut address, mut backoff) = (resolve(own, deadline), dial::Backoff::new());
    while address.is_err() && backoff.pause(deadline) {
        address = resolve(own, deadline).or(address);
    }
    let listener = address
        .and_then(|address| CloseOnFork::open(|| TcpListener::bind(address)))
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    listener.map_err(|cause| {
        let cause = io::Error::new(cause.kind(), format!("{own}: {cause}"));
        ErrorKind::system("listen on this rank's address", cause)
    })
}

fn dial_once(target: &Endpoint, deadline: Instant) -> io::Result<Stream> {
    // Even the last attempt gets a fair time, so that its error says what is at the address.
    let now = Instant::now();
    let limit = deadline.clamp(now + ATTEMPT / 6, now + ATTEMPT);
    Ok(dial::open(resolve(target, limit)?, limit)?.0.map(TcpStream::from))
}

fn accept(listener: &TcpListener) -> io::Result<Option<Stream>> {
    match CloseOnFork::open_with(|| listener.accept()) {
        Ok((stream, _)) => stream.set_nonblocking(true).map(|()| Some(stream)),
        Err(error) if is_transient(&error) || error.kind() == io::ErrorKind::ConnectionAborted => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
