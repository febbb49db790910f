//! Routes between ranks whose hosts are cabled in a ring, where the network forwards nothing.
//!
//! A rank reaches the ranks of its own host, and of the hosts before and after that, *directly*. For every
//! other rank it has two relay ports, one for each *way* round the ring. Each port leads to that rank if it
//! is direct, and otherwise to the matching port of the next rank along that way.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, SocketAddr};

use dist_rdzv::dial::{Interfaces, Relay};
use dist_rdzv::guest::CloseOnFork;
use socket2::Socket;

use super::addresses::listen_on;
use crate::types::Member;

/// A rank has two ports for each other, and may carry a connection for each pair.
pub(super) const MAX_RANKS: usize = 64;

/// A rank's relay ports: for each rank, the one towards higher ranks and the one towards lower.
pub(super) type Ports = Vec<[u16; 2]>;

pub(super) struct Listeners(Vec<CloseOnFork<Socket>>);

impl Listeners {
    pub(super) fn open(size: usize, addresses: &[IpAddr]) -> io::Result<(Self, Ports)> {
        let all = (0..2 * size).map(|_| listen_on(addresses)).collect::<io::Result<Vec<_>>>()?;
        let ports =
            Vec::from_iter(all.iter().map(|(_, at)| at.first().map_or(0, SocketAddr::port)));
        Ok((
            Self(all.into_iter().map(|(listener, _)| listener).collect()),
            ports.as_chunks().0.into(),
        ))
    }

    /// Starts this rank's relay, and gives each of `members` that is not direct the addresses of its routes.
    /// Each has an address, and `ports` for all.
    pub(super) fn relay(
        self,
        members: &mut [Member],
        ports: &[Ports],
        rank: usize,
        interfaces: &Interfaces,
    ) -> io::Result<Relay> {
        let size = members.len();
        let (next, host) = ([(rank + 1) % size, (rank + size - 1) % size], members[rank].host);
        let others =
            (1..size).map(|step| members[(rank + step) % size].host).filter(|&it| it != host);
        let near = [Some(host), others.clone().next(), others.clone().next_back()];
        for member in &mut *members {
            // A cable's subnet is narrower than that of any network that the hosts share besides.
            member.addresses.sort_by_key(|address| Reverse(interfaces.shared_prefix(address.ip())));
            member.is_relayed = !near.contains(&Some(member.host));
        }
        let hops = next.map(|next| members[next].addresses[0].ip());
        let mut targets = Vec::new();
        for (peer, member) in members.iter_mut().enumerate() {
            let mut ways = [0, 1].map(|way| match member.is_relayed {
                true => SocketAddr::new(hops[way], ports[next[way]][peer][way]),
                false => member.addresses[0],
            });
            targets.extend(ways);
            if member.is_relayed {
                // The shorter way is tried first.
                ways.rotate_left(usize::from((peer + size - rank) % size > size / 2));
                member.addresses = ways.into();
            }
        }
        Relay::start(self.0.into_iter().zip(targets).collect())
    }
}
