//! Reaching rank 0's store where hosts are cabled in a ring, as MLX does with Thunderbolt.
//!
//! A host file then promises only that each rank reaches the next. So a rank that has found the store
//! relays to it from its own first address, and the rank before it looks there too.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use dist_env::{Contract, Endpoint, Meeting, Rendezvous};

use crate::deadline::{LINGER, with_grace};
use crate::guest::CloseOnFork;
use crate::relay::{Linger, Relay};
use crate::stores::tcp::dial::resolve;

/// The first addresses of a rank other than 0, and of the next.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    own: &'a Endpoint,
    pub next: &'a Endpoint,
}

impl<'a> Place<'a> {
    /// `None` unless the store is that of a host file with three hosts or more.
    pub fn of(contract: &'a Contract) -> Option<Self> {
        let first = |rank: usize| contract.hosts.get(rank % contract.hosts.len().max(1))?.first();
        let hosts: HashSet<_> =
            contract.hosts.iter().filter_map(|row| Some(&row.first()?.host)).collect();
        let is_ring =
            hosts.len() > 2 && contract.meeting == Meeting::At(Rendezvous::Tcp(first(0)?.clone()));
        Some(Self { own: first(contract.rank)?, next: first(contract.rank + 1)? })
            .filter(|_| is_ring)
    }

    /// Where the address cannot be bound, the network most likely needs no relay.
    pub fn relay_to(self, store: SocketAddr) -> Option<StoreRelay> {
        let addresses = resolve(&self.own.host, with_grace(Instant::now())).ok()?;
        let address = (addresses.into_iter().min_by_key(SocketAddr::is_ipv6)?.ip(), self.own.port);
        let listener = CloseOnFork::open(|| TcpListener::bind(address)).ok()?;
        listener.set_nonblocking(true).ok()?;
        Relay::start(vec![(listener.map(Into::into), store)]).ok().map(StoreRelay)
    }
}

/// On drop, waits until the ranks before this one are done with the store.
pub(super) struct StoreRelay(Relay);

impl Drop for StoreRelay {
    fn drop(&mut self) {
        self.0.retire(Linger { unused: Duration::ZERO, silent: LINGER });
    }
}
