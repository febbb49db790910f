//! Joining for the one rank that also serves its job's TCP store.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use dist_env::Endpoint;

use crate::deadline::{LINGER, time_left};
use crate::descriptors::reserve_descriptors;
use crate::error::{Error, Result};
use crate::exchange::{Exchange, StoreExchange};
use crate::stores::tcp::dial::DialTarget;
use crate::stores::tcp::{TcpServer, TcpStore};

/// How long the server stays up once the deadline has passed. It is shorter than [`LINGER`],
/// because the other ranks then only need to read why the join failed.
const LINGER_AFTER_DEADLINE: Duration = Duration::from_secs(1);

/// Starts a server for `ranks` ranks, on the first free one of the ports that they will dial.
pub(super) fn serve(dial: &DialTarget<'_>, ranks: usize) -> Result<TcpServer> {
    reserve_descriptors(ranks);
    let mut busy = Vec::new();
    for &port in dial.ports {
        match TcpServer::serve(&Endpoint { host: dial.hosts[0].clone(), port }, dial.access.clone())
        {
            Err(Error::PortBusy { address }) => busy.push(address),
            result => return result,
        }
    }
    Err(Error::PortBusy { address: busy.join(", ") })
}

/// On drop, keeps the server up until the other ranks have had their last replies and disconnected.
struct ServerGuard {
    server: Option<TcpServer>,
    deadline: Instant,
}

impl Drop for ServerGuard {
    fn drop(&mut self) {
        let linger = time_left(self.deadline).clamp(LINGER_AFTER_DEADLINE, LINGER);
        if let Some(server) = self.server.take() {
            server.finish(linger);
        }
    }
}

/// The exchange of the rank that serves the store.
///
/// Dropping `guard` waits for all clients to disconnect, and this rank is one of them. So
/// `exchange` must be declared, and thus dropped, first.
pub(super) struct ServingExchange {
    exchange: StoreExchange<TcpStore>,
    guard: ServerGuard,
}

impl ServingExchange {
    /// Connects to `server` as a client, and runs the generation handshake `agree` on that
    /// connection.
    pub fn join(
        server: TcpServer,
        deadline: Instant,
        agree: impl FnOnce(TcpStore) -> Result<StoreExchange<TcpStore>>,
    ) -> Result<Self> {
        let store = server.connect(deadline)?;
        let guard = ServerGuard { server: Some(server), deadline };
        Ok(Self { exchange: agree(store)?, guard })
    }
}

impl Exchange for ServingExchange {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.guard.deadline = deadline;
        self.exchange.all_gather(value, deadline)
    }

    /// This rank reaches its own store over loopback, an address that other hosts cannot use. So
    /// prefer the address at which one of them reached the store.
    fn local_ip(&self) -> Option<IpAddr> {
        self.guard.server.as_ref().and_then(TcpServer::reached_at).or(self.exchange.local_ip())
    }
}
