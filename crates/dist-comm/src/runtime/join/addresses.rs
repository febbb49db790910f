//! Chooses where a process listens, and which of a peer's addresses are worth trying.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use dist_rdzv::guest::CloseOnFork;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::types::ErrorKind;

/// A host with more addresses than this offers only the first ones.
pub(super) const MAX_ADDRESSES: usize = 16;
const BACKLOG: i32 = 4096;

/// The addresses of this host's interfaces, IPv4 first.
pub(super) struct Interfaces(Vec<(String, IpAddr)>);

impl Interfaces {
    pub(super) fn read() -> io::Result<Self> {
        let usable =
            if_addrs::get_if_addrs()?.into_iter().filter(|interface| match interface.ip() {
                IpAddr::V4(_) => true,
                // It would need a scope, which means nothing on another host.
                IpAddr::V6(address) => !address.is_unicast_link_local(),
            });
        let mut all: Vec<_> =
            usable.map(|interface| (interface.name.clone(), interface.ip())).collect();
        all.sort_by_key(|(_, address)| address.is_ipv6());
        Ok(Self(all))
    }

    /// Tells hosts apart even when they are clones with one name and boot id. IPv6 addresses are
    /// left out, since they come and go by themselves.
    pub(super) fn identity(&self) -> String {
        self.0
            .iter()
            .filter(|(_, address)| address.is_ipv4())
            .map(|(_, address)| format!("{address} "))
            .collect()
    }

    /// The addresses to offer other hosts: those of `interface` if one is chosen, or else all, led by
    /// the one that reached the store.
    pub(super) fn offer(
        &self,
        interface: Option<&str>,
        reached_store: Option<IpAddr>,
    ) -> Result<Vec<IpAddr>, ErrorKind> {
        let chosen =
            self.0.iter().filter(|(name, _)| interface.is_none_or(|wanted| wanted == name));
        let mut addresses: Vec<_> = chosen.map(|(_, address)| *address).collect();
        if let Some(wanted) = interface.filter(|_| addresses.is_empty()) {
            let mut names: Vec<_> = self.0.iter().map(|(name, _)| name.as_str()).collect();
            names.sort_unstable();
            names.dedup();
            return Err(ErrorKind::InvalidArgument(format!(
                "DIST_IFACE is {wanted:?}, but this host's interfaces with an address are: {}",
                names.join(", ")
            )));
        }
        addresses.retain(|address| !address.is_loopback());
        addresses.sort_by_key(|address| {
            Some(*address) != reached_store.map(|address| address.to_canonical())
        });
        addresses.truncate(MAX_ADDRESSES);
        Ok(addresses)
    }
}

pub(super) fn listen(address: &SockAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::open(|| Socket::new(address.domain(), Type::STREAM, None))?;
    if address.domain() == Domain::IPV6 {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Listens on a free port of all of `addresses`, and on no other address if there is just one.
pub(super) fn listen_on(
    addresses: &[IpAddr],
) -> io::Result<(CloseOnFork<Socket>, Vec<SocketAddr>)> {
    let bound = match addresses {
        [only] => *only,
        _ if addresses.iter().any(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    let socket = listen(&SocketAddr::new(bound, 0).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((socket, addresses.iter().map(|&address| SocketAddr::new(address, port)).collect()))
}

/// Moves to the back each address that several hosts claim, as their container bridges do.
/// `offers` has each process's host and addresses.
pub(super) fn demote_shared(offers: &mut [(u64, Vec<SocketAddr>)]) {
    let mut owners = HashMap::new();
    for (host, addresses) in offers.iter() {
        for address in addresses {
            let owner = owners.entry(address.ip()).or_insert(Some(*host));
            *owner = owner.filter(|owner| owner == host);
        }
    }
    for (_, addresses) in offers {
        addresses.sort_by_key(|address| owners[&address.ip()].is_none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn host() -> Interfaces {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "10.0.0.5"),
            ("eth0", "fd00::5"),
        ];
        Interfaces(all.map(|(name, address)| (name.to_owned(), ip(address))).to_vec())
    }

    #[test]
    fn offers_the_store_route_first_and_never_loopback() {
        let offer = host().offer(None, Some(ip("::ffff:10.0.0.5"))).unwrap();
        assert_eq!(offer, [ip("10.0.0.5"), ip("172.17.0.1"), ip("fd00::5")]);
        assert!(
            !host().offer(None, Some(ip("127.0.0.1"))).unwrap().iter().any(IpAddr::is_loopback)
        );
    }

    #[test]
    fn a_chosen_interface_is_the_only_one_or_an_error() {
        assert_eq!(host().offer(Some("eth0"), None).unwrap(), [ip("10.0.0.5"), ip("fd00::5")]);
        let error = host().offer(Some("ib0"), None).unwrap_err().to_string();
        assert!(error.contains("\"ib0\"") && error.contains("docker0, eth0, lo"), "{error}");
    }

    #[test]
    fn an_address_that_two_hosts_claim_is_tried_last() {
        let offer =
            |own: &str| vec![SocketAddr::new(ip("172.17.0.1"), 1), SocketAddr::new(ip(own), 1)];
        let mut offers = [(1, offer("10.0.0.1")), (1, offer("10.0.0.1")), (2, offer("10.0.0.2"))];
        demote_shared(&mut offers);
        assert_eq!(
            offers.map(|(_, addresses)| addresses[0].ip()),
            [ip("10.0.0.1"), ip("10.0.0.1"), ip("10.0.0.2")]
        );
    }
}
