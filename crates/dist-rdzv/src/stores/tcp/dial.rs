//! Finds a store: tries every address of its name and every candidate port, over and over, until
//! the right server answers or the deadline passes.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::access::{Access, Guard, Verdict};
use super::wire::{self, Request, read_array, read_string};
use crate::deadline::{Backoff, run_until, time_left};
use crate::error::{Error, Result};
use crate::link::{Link, is_hang_up};
use crate::random::random_bytes;
use crate::reserved;
use crate::stores::tcp::TcpStore;

/// How long an address gets on the first pass. One that stays silent gets twice as long next time.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);
const MAX_PATIENCE: Duration = Duration::from_secs(8);
/// How long a name's addresses are trusted. A container's may appear or change while we wait.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);

/// Where to look for a store, and how to know it.
pub(crate) struct Dial<'a> {
    pub host: &'a str,
    pub ports: &'a [u16],
    pub access: &'a Access,
    /// Whether a server that checks nobody, such as PyTorch's, will do for a job without a key.
    pub accept_open: bool,
    /// The rank that should be serving, for the error.
    pub server: Option<usize>,
}

/// Why what answered is not the store that we want.
#[derive(Debug)]
pub(crate) enum Miss {
    Io(io::Error),
    OtherStore(&'static str),
    /// It is this job's store, so looking further is of no use.
    WrongKey(&'static str),
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Dial<'_> {
    pub fn connect(&self, deadline: Instant) -> Result<TcpStore> {
        // Even a caller who is late gets one fair attempt.
        let deadline = deadline.max(Instant::now() + FIRST_PATIENCE);
        let (mut backoff, mut patience) = (Backoff::new(), FIRST_PATIENCE);
        let (mut addresses, mut stale_at) = (Vec::new(), Instant::now());
        // The most telling failure so far: an answer beats silence, which beats a closed port.
        let mut cause = (0, "nothing was tried".to_owned());
        let mut note = |weight: u8, text: String| {
            if weight > cause.0 {
                cause = (weight, text);
            }
        };
        loop {
            if Instant::now() >= stale_at {
                match resolve(self.host, deadline) {
                    Ok(found) => addresses = found,
                    Err(error) => note(1, format!("the name does not resolve: {error}")),
                }
                stale_at = Instant::now() + LOOKUP_LIFETIME;
            }
            let mut met_silence = false;
            for address in self.candidates(&addresses) {
                if time_left(deadline).is_zero() {
                    break;
                }
                match self.attempt(address, deadline.min(Instant::now() + patience)) {
                    Ok(store) => return Ok(store),
                    Err(Miss::WrongKey(detail)) => {
                        return Err(Error::KeyMismatch { address: address.to_string(), detail });
                    }
                    Err(Miss::OtherStore(what)) => note(5, format!("{address} is {what}")),
                    Err(Miss::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                        met_silence = true;
                        note(3, format!("{address} stayed silent"));
                    }
                    Err(Miss::Io(error)) if is_hang_up(&error) => {
                        note(4, format!("{address} hung up"))
                    }
                    Err(Miss::Io(error)) => note(2, format!("{address}: {error}")),
                }
            }
            if met_silence {
                patience = (patience * 2).min(MAX_PATIENCE);
            }
            if !backoff.pause(deadline) {
                return Err(Error::NoStore {
                    address: self.place(),
                    cause: cause.1,
                    server: self.server,
                });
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

    fn place(&self) -> String {
        match *self.ports {
            [port] => dist_env::Endpoint { host: self.host.into(), port }.to_string(),
            _ => format!("{}, ports {:?},", self.host, self.ports),
        }
    }

    fn attempt(&self, address: SocketAddr, deadline: Instant) -> Result<TcpStore, Miss> {
        let (socket, local) = open(address, deadline)?;
        let mut link = Link::new(socket, deadline);
        greet(&mut link, self.access, self.accept_open)?;
        let mut store = TcpStore::new(link, address, local.ip().to_canonical());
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
pub fn open(address: SocketAddr, deadline: Instant) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // Redialling a closed local port can be given that very port and reach itself. This option and
    // the check below keep that from taking the port away from the server.
    socket.set_reuse_address(true)?;
    socket.connect_timeout(&address.into(), time_left(deadline).max(Duration::from_millis(1)))?;
    let local = socket.local_addr()?.as_socket().filter(|&local| local != address);
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    Ok((socket, local.ok_or(io::ErrorKind::ConnectionRefused)?))
}

/// The first bytes that a rank sends to its job's store.
pub fn greeting() -> Vec<u8> {
    let mut opening = Vec::new();
    Request::Validate(wire::MAGIC).encode(&mut opening);
    Request::Get(reserved::CHALLENGE.as_bytes()).encode(&mut opening);
    opening
}

pub(crate) fn greet(link: &mut Link, access: &Access, accept_open: bool) -> Result<(), Miss> {
    let foreign = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => Miss::OtherStore("some other program"),
        _ => Miss::Io(error),
    };
    let nonce = random_bytes().map_err(io::Error::other)?;
    let Some(guard) = access.guard() else {
        let mut opening = Vec::new();
        Request::Validate(wire::MAGIC).encode(&mut opening);
        // A server says nothing to a wrong opening, so only an echo shows that it is a store.
        let token = [nonce[0], nonce[1], nonce[2], nonce[3]];
        Request::Ping(u32::from_le_bytes(token)).encode(&mut opening);
        link.write_all(&opening)?;
        return if read_array(link)? == token { Ok(()) } else { Err(foreign(wire::garbled())) };
    };

    link.write_all(&greeting())?;
    let challenge = read_string(link, 256).map_err(foreign)?;
    let server_has_key = match Guard::server_has_key(&challenge) {
        Some(has_key) => has_key,
        None if !challenge.is_empty() => {
            return Err(Miss::OtherStore("a store of another version"));
        }
        None if accept_open && !access.has_key() => return Ok(()),
        None => {
            return Err(Miss::OtherStore(
                "a store that checks neither job nor key, such as PyTorch's",
            ));
        }
    };

    let (proof, mut request) = (guard.prove(&challenge, &nonce), Vec::new());
    Request::Prove(&proof).encode(&mut request);
    link.write_all(&request)?;
    match guard.read_verdict(&challenge, &proof, &read_string(link, 256).map_err(foreign)?) {
        Some(Verdict::Admitted) => Ok(()),
        Some(Verdict::OtherJob) => Err(Miss::OtherStore("the store of a job with another id")),
        Some(Verdict::WrongKey) => Err(Miss::WrongKey(match (server_has_key, access.has_key()) {
            (true, false) => "this process has none",
            (false, true) => "the store has none",
            _ => "both have one",
        })),
        None => Err(Miss::OtherStore("a store that cannot prove that it has the key")),
    }
}
