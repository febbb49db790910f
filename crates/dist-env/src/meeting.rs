//! Describes the bootstrap method, called a *meeting*: the store or launcher service through which
//! ranks first reach each other. dist-rdzv acts on these descriptions.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::ParseError;

/// How many ports a [`Meeting::Derived`] tries.
pub(crate) const DERIVED_PORTS: usize = 8;

/// A host, by name or address, and a port. Written `host:port` or `[::1]:port`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Endpoint {
    /// Whether the host is written as loopback. A name that merely resolves to loopback here may
    /// still be how other hosts reach this one, so it does not count.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }
}

pub(crate) fn parse_host(text: &str) -> Result<String, ParseError> {
    let host = text.trim();
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let is_name = |name: &str| {
        (1..=253).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let (address, zone) = host.split_once('%').unwrap_or((host, "0"));
    if is_name(host) || (address.parse::<Ipv6Addr>().is_ok() && is_name(zone)) {
        Ok(host.to_owned())
    } else {
        Err(ParseError::new(format!("{host:.80} is no host name or IP address")))
    }
}

pub(crate) fn parse_port(text: &str) -> Result<u16, ParseError> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| ParseError::new("expected a port from 1 to 65535"))
}

impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let (host, port) = text
            .rsplit_once(':')
            .filter(|(host, _)| !host.is_empty() && (!host.contains(':') || host.ends_with(']')))
            .ok_or_else(|| {
                ParseError::new("expected HOST:PORT, with an IPv6 address in brackets")
            })?;
        Ok(Self { host: parse_host(host)?, port: parse_port(port)? })
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The store at which ranks meet, as chosen by the user or the supervisor: the value of
/// `DIST_RENDEZVOUS`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rendezvous {
    /// `tcp://HOST:PORT`, or just `HOST:PORT`: rank 0 serves a store there.
    Tcp(Endpoint),
    /// `store://HOST:PORT`: a process that is no rank, such as a supervisor, serves it.
    Store(Endpoint),
    /// `file:///FOLDER`, or just an absolute path: a folder that every rank can reach.
    File(PathBuf),
}

impl FromStr for Rendezvous {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let unknown =
            || ParseError::new("expected tcp://HOST:PORT, store://HOST:PORT or file:///FOLDER");
        let text = text.trim();
        if text.starts_with('/') {
            return Ok(Self::File(text.into()));
        }
        let Some((scheme, rest)) = text.split_once("://") else {
            return text.parse().map(Self::Tcp).map_err(|_| unknown());
        };
        match scheme.to_ascii_lowercase().as_str() {
            "tcp" => rest.trim_end_matches('/').parse().map(Self::Tcp),
            "store" => rest.trim_end_matches('/').parse().map(Self::Store),
            "file" if rest.starts_with('/') => Ok(Self::File(rest.into())),
            "file" => {
                Err(ParseError::new("the folder must be absolute, as in file:///shared/jobs"))
            }
            _ => Err(unknown()),
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(endpoint) => write!(f, "tcp://{endpoint}"),
            Self::Store(endpoint) => write!(f, "store://{endpoint}"),
            Self::File(folder) => write!(f, "file://{}", folder.display()),
        }
    }
}

/// The bootstrap method: how the ranks of a [`Contract`](crate::Contract) find each other.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "Bootstrap")]
pub enum Meeting {
    /// A world of one, which needs no bootstrap.
    #[doc(alias = "Singleton")]
    Alone,
    /// A store that the user, the supervisor or the launcher named.
    At(Rendezvous),
    /// The store that torchrun's agent already serves.
    AgentStore(Endpoint),
    /// The launcher gave no port. Every rank derives the same list of ports, and one rank serves a
    /// store on the first that is free.
    #[non_exhaustive]
    Derived {
        /// The serving rank's host.
        host: String,
        /// The ports to try, in order.
        ports: Vec<u16>,
        /// Identifies this launch, so that ranks skip another launch's store on one of these ports.
        launch: String,
        /// Whether this process is the one that serves.
        serve: bool,
    },
    /// PMI-1 on an inherited socket.
    PmiFd(i32),
    /// PMI-1 at an address.
    PmiPort(Endpoint),
    /// PMIx, through a library loaded at run time.
    #[non_exhaustive]
    Pmix {
        /// Where the launcher's own libpmix may be, to try before the system's.
        library_dirs: Vec<PathBuf>,
    },
}

impl Meeting {
    /// A [`Meeting::Derived`] whose ports follow from the name of the launch.
    #[doc(hidden)]
    pub fn derived(host: impl Into<String>, launch: impl Into<String>, serve: bool) -> Self {
        // The ports lie below Linux's ephemeral range, and clear of torchrun's and MLX's defaults.
        const FIRST: u64 = 20_000;
        const SPAN: u64 = 9_000;
        let launch = launch.into();
        // Every rank must get the same ports, and std's hasher may differ between two builds in one
        // job. So this is FNV-1a.
        let hash = launch.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        let ports = (0..DERIVED_PORTS as u64)
            .map(|i| (FIRST + (hash % SPAN + i * 1_123) % SPAN) as u16)
            .collect();
        Self::Derived { host: host.into(), ports, launch, serve }
    }
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alone => f.write_str("nobody to meet"),
            Self::At(at @ Rendezvous::Tcp(_)) => write!(f, "{at}, served by rank 0"),
            Self::At(at) => write!(f, "{at}"),
            Self::AgentStore(endpoint) => write!(f, "torchrun's store at {endpoint}"),
            Self::Derived { host, ports, .. } => {
                write!(f, "a store on {host}, at the first free port of {ports:?}")
            }
            Self::PmiFd(fd) => write!(f, "PMI on descriptor {fd}"),
            Self::PmiPort(endpoint) => write!(f, "PMI at {endpoint}"),
            Self::Pmix { .. } => f.write_str("PMIx"),
        }
    }
}
