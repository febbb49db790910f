//! The store through which one generation of ranks joins, with its key, and a free port for
//! PyTorch's own store.
//!
//! Node 0 serves the store, unless the user named a folder or a store that somebody else serves.
//! The nodes then agree on an address of node 0 that all of them can reach.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key, Rendezvous};
use dist_rdzv::{Access, TcpServer, TcpStore};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::Job;
use crate::config::EXPOSED_KEY;
use crate::error::Error;
use crate::inherit::random_hex;
use crate::options::is_growing;

const LOOPBACK: &str = "127.0.0.1";
/// How long the store gets to answer at one of node 0's addresses, or to record a rank's exit.
const STORE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct JobStore {
    pub rendezvous: Rendezvous,
    pub key: Option<Key>,
    pub master_host: String,
    pub master_port: u16,
    /// This supervisor's connection to the store, if a supervisor serves it.
    client: Option<TcpStore>,
    _server: Option<TcpServer>,
    _reserved: Option<Socket>,
}

/// What node 0 tells the others.
#[derive(Default, Serialize, Deserialize)]
struct StoreInfo {
    nonce: String,
    store_port: u16,
    master_port: u16,
    hosts: Vec<String>,
}

impl JobStore {
    pub fn open(job: &Job<'_>) -> Result<Self, Error> {
        let Job { settings, nodes, .. } = job;
        let mut info = StoreInfo::default();
        let (mut server, mut reserved) = (None, None);
        if nodes.index == 0 {
            // Finding a port would fail first, and not say why.
            dist_rdzv::dial::check_loopback()?;
            info.nonce = random_hex::<32>()?;
            (info.master_port, reserved) = reserve_port().map_err(Error::io("find a port"))?;
            let first = nodes.own_hosts.first().map_or(LOOPBACK, String::as_str);
            let endpoint = match &settings.rendezvous {
                None => Endpoint { host: first.into(), port: 0 },
                Some(Rendezvous::Tcp(endpoint)) => endpoint.clone(),
                Some(theirs) => {
                    // A store that somebody else serves has its own key, or none.
                    let is_served = matches!(theirs, Rendezvous::Store(_));
                    let fresh = Some(derive_key(job, &info.nonce));
                    return Ok(Self {
                        rendezvous: theirs.clone(),
                        key: if is_served { settings.key.clone() } else { fresh },
                        master_host: LOOPBACK.into(),
                        master_port: info.master_port,
                        client: None,
                        _server: None,
                        _reserved: reserved,
                    });
                }
            };
            let access = access(job, derive_key(job, &info.nonce))?;
            let store = server.insert(TcpServer::serve(&endpoint, access)?);
            info.store_port = store.local_addr().port();
            info.hosts = [&[endpoint.host], nodes.own_hosts.get(1..).unwrap_or(&[])].concat();
        }
        let info = nodes.broadcast(0, info)?;
        let key = derive_key(job, &info.nonce);
        let access = access(job, key.clone())?;
        let mut first_error = None;
        for host in &info.hosts {
            let endpoint = Endpoint { host: host.clone(), port: info.store_port };
            let client = TcpStore::connect(&endpoint, &access, Instant::now() + STORE_TIMEOUT)
                .inspect_err(
                    |error| tracing::debug!(host, %error, "node 0's store is not reachable here"),
                );
            if nodes.all(client.is_ok())? {
                return Ok(Self {
                    rendezvous: Rendezvous::Store(endpoint),
                    key: Some(key),
                    master_host: host.clone(),
                    master_port: info.master_port,
                    client: client.ok(),
                    _server: server,
                    _reserved: reserved,
                });
            }
            first_error = first_error.or(client.err());
        }
        let StoreInfo { store_port, hosts, .. } = info;
        let why = format!(
            "some node cannot reach port {store_port} of node 0 at any of {hosts:?}; check the \
             firewall, or choose the interface with DIST_IFACE"
        );
        let elsewhere = io::Error::new(io::ErrorKind::HostUnreachable, why);
        Err(first_error.map_or(Error::io("share the ranks' store")(elsewhere), Error::Rendezvous))
    }

    /// Tells the store that `rank` has exited, so that ranks which wait for it to join fail at
    /// once. Harmless if it had already joined.
    pub fn declare_exited(&mut self, rank: usize, how: &str) {
        let Some(client) = &mut self.client else { return };
        if dist_rdzv::declare_exited(client, rank, how, Instant::now() + STORE_TIMEOUT).is_err() {
            // Node 0 is lost, and the store with it. Drop the connection, so that each further exit
            // does not wait for the timeout again.
            self.client = None;
        }
    }
}

fn access(job: &Job<'_>, key: Key) -> dist_rdzv::Result<Access> {
    Access::job(&job.nodes.job_id, Some(key)).encrypt(job.settings.encrypt == Some(true))
}

/// Derives a generation's key. The nonce crosses the network in the clear, so the user's key, which
/// never does, is mixed in. Newcomers know only the user's, so a job that grows keeps that one.
fn derive_key(job: &Job<'_>, nonce: &str) -> Key {
    if let Some(key) = job.settings.key.as_ref().filter(|_| is_growing(&job.settings)) {
        return key.clone();
    }
    let mut hasher = blake3::Hasher::new_derive_key("distworld supervisor: a generation's secret");
    hasher.update(nonce.as_bytes());
    hasher.update(job.settings.key.as_ref().map_or(&[][..], Key::as_bytes));
    let is_exposed = job.nodes.count > 1 && job.settings.key.is_none();
    Key::new([if is_exposed { EXPOSED_KEY } else { "" }, &hasher.finalize().to_hex()].concat())
}

/// Finds a free port. On Linux a bound socket that does not listen keeps the port from being
/// handed out again, yet lets PyTorch bind it. Elsewhere that socket would be in PyTorch's way.
fn reserve_port() -> io::Result<(u16, Option<Socket>)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((port, cfg!(target_os = "linux").then_some(socket)))
}
