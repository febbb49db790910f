//! Opens the sockets on which a process listens, and chooses which of a peer's addresses are worth trying.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use dist_rdzv::guest::CloseOnFork;
use socket2::{Domain, SockAddr, Socket, Type};

const BACKLOG: i32 = 4096;

pub(super) fn listen(address: &SockAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::open(|| Socket::new(address.domain(), Type::STREAM, None))?;
    if address.domain() == Domain::IPV6 {
        socket.set_only_v6(false)?;
    }
    // A rank that takes over a fixed port must not wait for the last one's closed connections to expire.
    if address.as_socket().is_some_and(|address| address.port() != 0) {
        socket.set_reuse_address(true)?;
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
    let socket = listen(&SocketAddr::new(covering(addresses), 0).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((socket, addresses.iter().map(|&address| SocketAddr::new(address, port)).collect()))
}

/// What to bind, to listen on all of `addresses`.
pub(super) fn covering(addresses: &[IpAddr]) -> IpAddr {
    match addresses {
        [only] => *only,
        _ if addresses.iter().any(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    }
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
