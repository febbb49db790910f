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
use dist_rdzv::dial::{self, Backoff, Encryptable, require_key};
use dist_rdzv::guest::CloseOnFork;

use super::keyed::{Acceptor, Dialler, Lack, Proved, Terms};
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
        if options.encrypts {
            require_key(options.key.as_ref())
                .map_err(|error| ErrorKind::Rendezvous(Arc::new(error)))?;
        }
        let position = RingPosition { rank, size: hosts.len(), connections: hosts[rank].len() };
        let listeners = hosts[rank].iter().map(|own| listen(own, deadline));
        let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
        let right_rank = position.neighbour(Side::Right);
        let mut left = Slot::<Acceptor>::all(position, rank, options);
        let mut right = Slot::<Dialler>::all(position, right_rank, options);
        let peer = |side| {
            let rank = position.neighbour(side);
            Peer::new(rank, hosts[rank][0].host.as_str())
        };
        let mut backoff = Backoff::new();
        loop {
            let mut targets = right.iter_mut().zip(&hosts[right_rank]);
            let refusal = targets.find_map(|(slot, target)| slot.dial(target, deadline));
            for (slot, listener) in left.iter_mut().zip(&listeners) {
                slot.accept(listener)?;
            }
            let absence = left.iter().zip(&hosts[rank]).find_map(|(slot, own)| slot.absence(own));
            let Some((side, lack)) =
                refusal.map(|it| (Side::Right, it)).or(absence.map(|it| (Side::Left, it)))
            else {
                break;
            };
            if !backoff.pause(deadline) {
                let advice = match options.key {
                    None => "and run MLX or ask for the backend mlx-ring",
                    Some(_) => {
                        "DIST_KEY and job id, and ask for the backend mlx-ring. MLX itself cannot prove a key, or encrypt"
                    }
                };
                let reason = format!(
                    "{lack} before DIST_INIT_TIMEOUT passed; every rank of this ring must be started, \
                     with the same host file, {advice}"
                );
                return Err(ErrorKind::PeerUnreachable { peer: peer(side), reason });
            }
        }
        // Settings are compared only now, so that both neighbours have learnt this rank's.
        let streams = |side, made: Vec<Proved>| {
            if made.iter().any(|it| it.peer_encrypts != options.encrypts) {
                let theirs = if options.encrypts { "off" } else { "on" };
                let reason = format!(
                    "it has DIST_ENCRYPT={theirs}, unlike this rank; give every rank the same"
                );
                return Err(ErrorKind::PeerFailed { peer: peer(side), reason });
            }
            Ok(Vec::from_iter(made.into_iter().map(|it| it.stream)))
        };
        let left = streams(Side::Left, left.into_iter().flat_map(|it| it.made).collect())?;
        let right = streams(Side::Right, right.into_iter().flat_map(|it| it.made).collect())?;
        let state = State {
            sockets: Some(Sockets::new(left, right, options.key.is_some())),
            ..State::default()
        };
        let Options { op_timeout, peer_timeout, .. } = *options;
        Ok(Self { position, op_timeout, peer_timeout, state: Mutex::new(state) })
    }
}

/// One connection to a neighbour, while it is being made.
struct Slot<End> {
    made: Option<Proved>,
    /// Set in a ring with a key.
    keyed: Option<(Terms, End)>,
    /// What the other end was last seen to do wrong. Its leaving afterwards says less.
    fault: Option<&'static str>,
}

impl<End: Default> Slot<End> {
    /// Those at whose other end, or at this one, rank `listener` listens.
    fn all(position: RingPosition, listener: usize, options: &Options) -> Vec<Self> {
        let (RingPosition { size, connections, .. }, job) = (position, &options.job_id);
        let slot = |index| {
            let context = format!(
                "distworld mlx-ring 1: {index}/{connections} of {listener}/{size} in {job}"
            );
            let terms =
                options.key.clone().map(|key| Terms { key, context, encrypts: options.encrypts });
            Self { made: None, keyed: terms.map(|terms| (terms, End::default())), fault: None }
        };
        (0..connections).map(slot).collect()
    }

    fn record(&mut self, outcome: Result<Proved, Lack>) -> Option<io::Error> {
        match outcome {
            Ok(proved) => self.made = Some(proved),
            Err(Lack::Connection(cause)) => return Some(cause),
            Err(Lack::Answer) => {}
            Err(Lack::Key) => _ = self.fault.get_or_insert("has no key"),
            Err(Lack::Proof) => self.fault = Some("did not prove this rank's key"),
        }
        None
    }
}

impl Slot<Dialler> {
    /// Goes on connecting to `target`. Says what is lacking, unless that is done.
    fn dial(&mut self, target: &Endpoint, deadline: Instant) -> Option<String> {
        let outcome = match &mut self.keyed {
            _ if self.made.is_some() => return None,
            None => dial_once(target, deadline).map(unproved).map_err(Lack::Connection),
            Some((terms, dialler)) => dialler.advance(terms, || dial_once(target, deadline)),
        };
        match (self.record(outcome), self.fault) {
            _ if self.made.is_some() => None,
            (_, Some(fault)) => {
                Some(format!("what listens at {target} {fault}, and nothing else answered"))
            }
            (Some(cause), None) => Some(format!("nothing took a connection at {target} ({cause})")),
            (None, None) => Some(format!("what listens at {target} did not answer")),
        }
    }
}

impl Slot<Acceptor> {
    fn accept(&mut self, listener: &TcpListener) -> Result<(), ErrorKind> {
        if self.made.is_none() {
            let caller = accept(listener)
                .map_err(|cause| ErrorKind::system("accept a connection", cause))?;
            let outcome = match &mut self.keyed {
                None => caller.map(unproved).ok_or(Lack::Answer),
                Some((terms, acceptor)) => acceptor.advance(terms, caller),
            };
            self.record(outcome);
        }
        let unproved = self.made.as_ref().filter(|_| self.keyed.is_none());
        match unproved.map(|it| is_store_client(it.stream.inner())) {
            Some(Ok(true)) => Err(other_backend()),
            _ => Ok(()),
        }
    }

    /// What is lacking at this rank's address `own`, if anything is.
    fn absence(&self, own: &Endpoint) -> Option<String> {
        self.made.is_none().then(|| match self.fault {
            Some(fault) => format!("what connected to {own} {fault}, and nothing else came"),
            None => format!("it did not connect to {own}"),
        })
    }
}

/// Without a key, whoever is at the other end is the neighbour.
fn unproved(stream: Stream) -> Proved {
    Proved { stream: Encryptable::plain(stream), peer_encrypts: false }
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
    configure(dial::open(resolve(target, limit)?, limit)?.0.map(TcpStream::from))
}

fn configure(stream: Stream) -> io::Result<Stream> {
    stream.set_nonblocking(true)?;
    // Some systems refuse this once the peer has gone, which the first transfer reports better.
    let _ = stream.set_nodelay(true);
    Ok(stream)
}

fn accept(listener: &TcpListener) -> io::Result<Option<Stream>> {
    match CloseOnFork::open_with(|| listener.accept()) {
        Ok((stream, _)) => configure(stream).map(Some),
        Err(error) if is_transient(&error) || error.kind() == io::ErrorKind::ConnectionAborted => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
