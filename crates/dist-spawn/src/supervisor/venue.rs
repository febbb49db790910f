//! Where one generation of ranks meets: the store, its secret, and a port for PyTorch.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key, Rendezvous};
use dist_rdzv::{Access, TcpServer, TcpStore};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::Job;
use crate::error::Error;
use crate::inherit::random_text;

const LOOPBACK: &str = "127.0.0.1";
/// How long one address of node 0 gets to answer, and the store to take a declaration.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Venue {
    pub rendezvous: Rendezvous,
    pub key: Option<Key>,
    pub master_host: String,
    pub master_port: u16,
    /// Our way into the store, if it is one of ours.
    client: Option<TcpStore>,
    _server: Option<TcpServer>,
    _reserved: Option<Socket>,
}

/// What node 0 tells the others.
#[derive(Default, Serialize, Deserialize)]
struct Invitation {
    nonce: String,
    store_port: u16,
    master_port: u16,
    hosts: Vec<String>,
}

impl Venue {
    pub fn open(job: &Job<'_>) -> Result<Self, Error> {
        let Job { settings, nodes, .. } = job;
        let mut invitation = Invitation::default();
        let (mut server, mut reserved) = (None, None);
        if nodes.index == 0 {
            invitation.nonce = random_text::<32>()?;
            (invitation.master_port, reserved) =
                reserve_port().map_err(Error::io("find a port"))?;
            let first = nodes.own_hosts.first().map_or(LOOPBACK, String::as_str);
            let place = match &settings.rendezvous {
                None => Endpoint { host: first.into(), port: 0 },
                Some(Rendezvous::Tcp(place)) => place.clone(),
                Some(theirs) => {
                    // A store that somebody else serves has its own key, or none.
                    let is_served = matches!(theirs, Rendezvous::Store(_));
                    let fresh = Some(secret(job, &invitation.nonce));
                    return Ok(Self {
                        rendezvous: theirs.clone(),
                        key: if is_served { settings.key.clone() } else { fresh },
                        master_host: LOOPBACK.into(),
                        master_port: invitation.master_port,
                        client: None,
                        _server: None,
                        _reserved: reserved,
                    });
                }
            };
            let access = Access::job(&nodes.job_id, Some(secret(job, &invitation.nonce)));
            let store = server.insert(TcpServer::serve(&place, access)?);
            invitation.store_port = store.local_addr().port();
            invitation.hosts = [&[place.host], nodes.own_hosts.get(1..).unwrap_or(&[])].concat();
        }
        let invitation = nodes.share(0, invitation)?;
        let key = secret(job, &invitation.nonce);
        let access = Access::job(&nodes.job_id, Some(key.clone()));
        let mut refusal = None;
        for host in &invitation.hosts {
            let place = Endpoint { host: host.clone(), port: invitation.store_port };
            let client = TcpStore::connect(&place, &access, Instant::now() + PATIENCE).inspect_err(
                |error| tracing::debug!(host, %error, "node 0's store is not reachable here"),
            );
            if nodes.all(client.is_ok())? {
                return Ok(Self {
                    rendezvous: Rendezvous::Store(place),
                    key: Some(key),
                    master_host: host.clone(),
                    master_port: invitation.master_port,
                    client: client.ok(),
                    _server: server,
                    _reserved: reserved,
                });
            }
            refusal = refusal.or(client.err());
        }
        let Invitation { store_port, hosts, .. } = invitation;
        let why = format!(
            "some node cannot reach port {store_port} of node 0 at any of {hosts:?}; check the \
             firewall, or choose the interface with DIST_IFACE"
        );
        let elsewhere = io::Error::new(io::ErrorKind::HostUnreachable, why);
        Err(refusal.map_or(Error::io("share the ranks' store")(elsewhere), Error::Rendezvous))
    }

    /// Fails the join of the ranks that wait for `rank`. Harmless if it had joined.
    pub fn declare_exited(&mut self, rank: usize, how: &str) {
        let Some(client) = &mut self.client else { return };
        if dist_rdzv::declare_exited(client, rank, how, Instant::now() + PATIENCE).is_err() {
            // Node 0 is lost, which ends the job anyway. Don't wait for it once per rank.
            self.client = None;
        }
    }
}

/// The nonce crosses the network in the clear, so the user's key, which never does, is mixed in.
fn secret(job: &Job<'_>, nonce: &str) -> Key {
    let mut hasher = blake3::Hasher::new_derive_key("distworld supervisor: a generation's secret");
    hasher.update(nonce.as_bytes());
    hasher.update(job.settings.key.as_ref().map_or(&[][..], Key::as_bytes));
    Key::new(hasher.finalize().to_hex().as_bytes())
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
