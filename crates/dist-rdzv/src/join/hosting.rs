//! The part of the rank that serves its job's TCP store.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::deadline::{LINGER, time_left};
use crate::error::{Error, Result};
use crate::exchange::{Exchange, StoreExchange};
use crate::stores::tcp::dial::Dial;
use crate::stores::tcp::{TcpServer, TcpStore};

/// [`LINGER`] once the deadline has passed, when the others only need to learn why.
const LINGER_AFTER_DEADLINE: Duration = Duration::from_secs(1);

/// Serves `ranks` ranks on the first free one of the ports that they will dial.
pub(super) fn serve(dial: &Dial<'_>, ranks: usize) -> Result<TcpServer> {
    allow_descriptors(ranks);
    let mut busy = Vec::new();
    for &port in dial.ports {
        match TcpServer::serve(&Endpoint { host: dial.host.into(), port }, dial.access.clone()) {
            Err(Error::PortBusy { address }) => busy.push(address),
            result => return result,
        }
    }
    Err(Error::PortBusy { address: busy.join(", ") })
}

/// Raises the soft limit on descriptors if it is too low for a connection from every rank.
fn allow_descriptors(ranks: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = ranks as u64 + 256;
    if current.is_some_and(|current| current < needed) {
        let current = Some(needed.min(maximum.unwrap_or(needed)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// Keeps a rank's server up until the others have had their last replies.
struct Host {
    server: Option<TcpServer>,
    deadline: Instant,
}

impl Drop for Host {
    fn drop(&mut self) {
        let linger = time_left(self.deadline).clamp(LINGER_AFTER_DEADLINE, LINGER);
        if let Some(server) = self.server.take() {
            server.finish(linger);
        }
    }
}

/// The exchange of the rank that serves. Its own connection is first, so it closes first.
pub(super) struct Hosting {
    exchange: StoreExchange<TcpStore>,
    host: Host,
}

impl Hosting {
    /// Has `agree` meet the others, as a client of `server`.
    pub fn meet(
        server: TcpServer,
        deadline: Instant,
        agree: impl FnOnce(TcpStore) -> Result<StoreExchange<TcpStore>>,
    ) -> Result<Self> {
        let store = server.connect(deadline)?;
        let host = Host { server: Some(server), deadline };
        Ok(Self { exchange: agree(store)?, host })
    }
}

impl Exchange for Hosting {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.host.deadline = deadline;
        self.exchange.all_gather(value, deadline)
    }

    /// This rank reaches its own store over loopback, which is of no use to other hosts.
    fn local_ip(&self) -> Option<IpAddr> {
        self.host.server.as_ref().and_then(TcpServer::reached_at).or(self.exchange.local_ip())
    }
}
