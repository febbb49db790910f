//! Finds a store: tries every address of its name and every candidate port, over and over, until
//! the right server answers or the deadline passes.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use socket2::{Domain, Socket, Type};

use super::access::{Access, AuthResult, Credentials, Protection};
use super::loopback::check_loopback_for;
use super::wire::{self, Request, read_array, read_string};
use crate::deadline::{Backoff, run_until, time_left};
use crate::deadline_socket::{DeadlineSocket, is_disconnect};
use crate::encryption::{Encryptable, Role};
use crate::error::{Error, Result};
use crate::guest::CloseOnFork;
use crate::random::random_bytes;
use crate::reserved;
use crate::stores::tcp::TcpStore;

/// The time that one address gets to connect and finish the handshake, on the first pass. It
/// doubles after each pass in which an address timed out.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(8);
/// How long the addresses of a name are reused. A container's address may appear or change while we
/// wait for its store.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);

/// Ends the cause of an [`Error::NoStore`] whose address accepted connections and closed them.
pub(crate) const HUNG_UP: &str = "hung up";

/// Where to look for a store, and how to recognise it.
pub(crate) struct DialTarget<'a> {
    /// Names or addresses of the one host that serves it.
    pub hosts: &'a [String],
    pub ports: &'a [u16],
    pub access: &'a Access,
    /// Whether a server that checks nobody, such as PyTorch's, will do for a job without a key.
    pub accept_open: bool,
    /// The rank that should be serving, for the error.
    pub server: Option<usize>,
    /// Where another rank may be relaying to the store.
    pub relay: Option<&'a Endpoint>,
}

/// Why one attempt did not reach this job's store.
#[derive(Debug)]
pub(crate) enum DialError {
    Io(io::Error),
    OtherStore(&'static str),
    /// The store is this job's but has another key, so trying further addresses cannot help.
    WrongKey(&'static str),
    /// The same, where only one side encrypts. This says whether that is the store.
    Encrypts(bool),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl<'a> DialTarget<'a> {
    pub fn new(hosts: &'a [String], ports: &'a [u16], access: &'a Access) -> Self {
        Self { hosts, ports, access, accept_open: false, server: None, relay: None }
    }

    pub fn connect(&self, deadline: Instant) -> Result<TcpStore> {
        // A caller whose deadline has passed still gets one full attempt.
        let deadline = deadline.max(Instant::now() + FIRST_ATTEMPT_TIMEOUT);
        let (mut backoff, mut attempt_timeout) = (Backoff::new(), FIRST_ATTEMPT_TIMEOUT);
        let (mut addresses, mut relays, mut stale_at) = (Vec::new(), Vec::new(), Instant::now());
        // The most informative failure so far, with its weight. A wrong answer says more than a
        // timeout, which says more than a closed port.
        let mut cause = (0, "nothing was tried".to_owned());
        let mut record_cause = |weight: u8, text: String| {
            if weight > cause.0 {
                cause = (weight, text);
            }
        };
        let (mut is_first_pass, mut has_route) = (true, true);
        loop {
            if Instant::now() >= stale_at {
                let found = self.hosts.iter().map(|host| resolve(host, deadline));
                match found.collect::<io::Result<Vec<_>>>() {
                    Ok(found) => addresses = found.concat(),
                    Err(error) => record_cause(1, format!("the name does not resolve: {error}")),
                }
                if let Some(Endpoint { host, port }) = self.relay {
                    let found = resolve(host, deadline).into_iter().flatten();
                    relays = found.map(|address| SocketAddr::new(address.ip(), *port)).collect();
                }
                stale_at = Instant::now() + LOOKUP_LIFETIME;
            }
            let mut any_timed_out = false;
            for address in self.candidates(&addresses) {
                if time_left(deadline).is_zero() {
                    break;
                }
                match self.attempt(address, deadline.min(Instant::now() + attempt_timeout)) {
                    Ok(store) => return Ok(store),
                    Err(DialError::WrongKey(detail)) => {
                        return Err(Error::KeyMismatch { address: address.to_string(), detail });
                    }
                    Err(DialError::Encrypts(store_encrypts)) => {
                        return Err(Error::EncryptionMismatch {
                            address: address.to_string(),
                            store_encrypts,
                        });
                    }
                    Err(DialError::OtherStore(what)) => {
                        record_cause(5, format!("{address} is {what}"))
                    }
                    Err(DialError::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                        any_timed_out = true;
                        record_cause(3, format!("{address} stayed silent"));
                    }
                    Err(DialError::Io(error)) if is_disconnect(&error) => {
                        record_cause(4, format!("{address} {HUNG_UP}"))
                    }
                    Err(DialError::Io(error)) => {
                        has_route &= error.kind() != io::ErrorKind::NetworkUnreachable;
                        record_cause(2, format!("{address}: {error}"))
                    }
                }
            }
            let attempt =
                |address| self.attempt(address, deadline.min(Instant::now() + attempt_timeout));
            if let Some(mut store) = relays.iter().find_map(|&relay| attempt(relay).ok()) {
                store.is_relayed = true;
                // The store may have come up only since it was last tried.
                return Ok(self
                    .candidates(&addresses)
                    .find_map(|it| attempt(it).ok())
                    .unwrap_or(store));
            }
            if std::mem::take(&mut is_first_pass) {
                check_loopback_for(&addresses)?;
            }
            if any_timed_out {
                attempt_timeout = (attempt_timeout * 2).min(MAX_ATTEMPT_TIMEOUT);
            }
            if !backoff.pause(deadline) {
                let relay = self.relay.map(|at| format!("; nor did the next rank relay at {at}"));
                // With no route of its own, this process cannot tell which rank on the way is missing.
                let server = self.server.filter(|_| has_route || relay.is_none());
                let cause = cause.1 + &relay.unwrap_or_default();
                return Err(Error::NoStore { address: self.describe(), cause, server });
            }
        }
    }

    fn candidates(&self, addresses: &[SocketAddr]) -> impl Iterator<Item = SocketAddr> {
        self.ports.iter().flat_map(move |&port| {
            addresses.iter().copied().map(move |mut address| {
                address.set_port(port);
                address
            })
        })
    }

    fn describe(&self) -> String {
        match (self.hosts, self.ports) {
            ([host], &[port]) => Endpoint { host: host.clone(), port }.to_string(),
            (hosts, ports) => format!("{}, ports {ports:?},", hosts.join(" or ")),
        }
    }

    fn attempt(&self, address: SocketAddr, deadline: Instant) -> Result<TcpStore, DialError> {
        let (socket, local) = open(address, deadline)?;
        let mut stream = Encryptable::plain(DeadlineSocket::new(socket, deadline));
        handshake(&mut stream, self.access, self.accept_open)?;
        let mut store = TcpStore::new(stream, address, local.ip().to_canonical());
        store.server = self.server;
        Ok(store)
    }
}

/// The addresses of `host`, with port 0.
pub fn resolve(host: &str, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![(ip, 0).into()]);
    }
    if host.eq_ignore_ascii_case("localhost") {
        return Ok(vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()]);
    }
    let host = host.to_owned();
    run_until(deadline, move || (host, 0).to_socket_addrs().map(Iterator::collect))?
}

/// A connected socket and its local address.
pub fn open(
    address: SocketAddr,
    deadline: Instant,
) -> io::Result<(CloseOnFork<Socket>, SocketAddr)> {
    let socket =
        CloseOnFork::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
    // When a closed port on this host is dialled over and over, the system may pick that same port
    // as the source, and the socket connects to itself. This option lets the server bind the port
    // meanwhile, and the check of the local address below drops such a connection.
    socket.set_reuse_address(true)?;
    socket.connect_timeout(&address.into(), time_left(deadline).max(Duration::from_millis(1)))?;
    let local = socket.local_addr()?.as_socket().filter(|&local| local != address);
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    Ok((socket, local.ok_or(io::ErrorKind::ConnectionRefused)?))
}

/// The first bytes that a rank sends to its job's store.
pub fn handshake_request() -> Vec<u8> {
    let mut opening = Vec::new();
    Request::Validate(wire::MAGIC).encode(&mut opening);
    Request::Get(reserved::CHALLENGE.as_bytes()).encode(&mut opening);
    opening
}

/// The client's side of the access handshake. With open access, it only checks that the server
/// speaks the store's protocol.
pub(crate) fn handshake(
    stream: &mut Encryptable<DeadlineSocket>,
    access: &Access,
    accept_open: bool,
) -> Result<(), DialError> {
    let foreign = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => DialError::OtherStore("some other program"),
        _ => DialError::Io(error),
    };
    let nonce = random_bytes().map_err(io::Error::other)?;
    let Some(credentials) = access.credentials() else {
        let mut opening = Vec::new();
        Request::Validate(wire::MAGIC).encode(&mut opening);
        // The server does not answer `Validate`, so only the echo of a ping shows that it is a
        // store.
        let token = [nonce[0], nonce[1], nonce[2], nonce[3]];
        Request::Ping(u32::from_le_bytes(token)).encode(&mut opening);
        stream.write_all(&opening)?;
        return if read_array(stream)? == token { Ok(()) } else { Err(foreign(wire::garbled())) };
    };

    stream.write_all(&handshake_request())?;
    let challenge = read_string(stream, 256).map_err(foreign)?;
    let theirs = match Credentials::server_protection(&challenge) {
        Some(protection) => protection,
        None if !challenge.is_empty() => {
            return Err(DialError::OtherStore("a store of another version"));
        }
        None if accept_open && !access.has_key() => return Ok(()),
        None => {
            return Err(DialError::OtherStore(
                "a store that checks neither job nor key, such as PyTorch's",
            ));
        }
    };

    let (proof, mut request) = (credentials.prove(&challenge, &nonce), Vec::new());
    Request::Prove(&proof).encode(&mut request);
    stream.write_all(&request)?;
    match credentials.verify_reply(&challenge, &proof, &read_string(stream, 256).map_err(foreign)?)
    {
        Some(AuthResult::Admitted) => {
            if credentials.protection == Protection::Encryption {
                credentials.encrypt(stream, Role::Client, &[challenge, proof].concat())?;
            }
            Ok(stream.handshake()?)
        }
        Some(AuthResult::OtherJob) => {
            Err(DialError::OtherStore("the store of a job with another id"))
        }
        Some(AuthResult::WrongKey) => Err(match (theirs, credentials.protection) {
            (_, Protection::None) => DialError::WrongKey("this process has none"),
            (Protection::None, _) => DialError::WrongKey("the store has none"),
            (theirs, ours) if theirs == ours => DialError::WrongKey("both have one"),
            (theirs, _) => DialError::Encrypts(theirs == Protection::Encryption),
        }),
        None => Err(DialError::OtherStore("a store that cannot prove that it has the key")),
    }
}
