//! An exchange, together with what must outlast it.

use std::net::IpAddr;
use std::time::Instant;

use crate::error::Result;
use crate::exchange::Exchange;

pub(super) struct Guarded<G> {
    exchange: Box<dyn Exchange>,
    /// These replace what `exchange` says of the way to the store.
    pub local_ip: Option<IpAddr>,
    pub is_relayed: bool,
    /// It is dropped after `exchange`.
    _guard: G,
}

impl<G> Guarded<G> {
    pub fn new(exchange: Box<dyn Exchange>, guard: G) -> Self {
        Self { local_ip: exchange.local_ip(), is_relayed: false, exchange, _guard: guard }
    }
}

impl<G: Send> Exchange for Guarded<G> {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.exchange.all_gather(value, deadline)
    }

    fn local_ip(&self) -> Option<IpAddr> {
        self.local_ip
    }

    fn is_relayed(&self) -> bool {
        self.is_relayed
    }
}
