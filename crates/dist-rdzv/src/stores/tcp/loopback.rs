//! Notices that the loopback interface is down, as it is in a new network namespace.
//!
//! Every connection within a host goes through that interface, whatever its address. Binding and
//! listening still succeed without it, so the only other sign would be a peer that never answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use crate::error::{Error, Result};

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// Fails if the processes of this host cannot connect to each other because loopback is down.
pub fn check_loopback() -> Result<()> {
    let Ok(interfaces) = if_addrs::get_if_addrs() else { return Ok(()) };
    let is_up = interfaces.iter().any(|it| it.is_loopback() && it.is_oper_up());
    // A sandbox may report no state for its interfaces, so only a failed connection confirms it.
    if is_up || connects(Ipv4Addr::LOCALHOST.into()) || connects(Ipv6Addr::LOCALHOST.into()) {
        return Ok(());
    }
    let why = "the loopback interface is down; bring it up with `ip link set lo up`";
    Err(Error::io(
        "cannot connect within this host",
        io::Error::new(io::ErrorKind::NetworkDown, why),
    ))
}

/// Fails if loopback is down and `addresses` are all this host's own.
pub(super) fn check_loopback_for(addresses: &[SocketAddr]) -> Result<()> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let is_own = |ip: IpAddr| ip.is_loopback() || interfaces.iter().any(|it| it.ip() == ip);
    let is_here = addresses.iter().all(|address| is_own(address.ip().to_canonical()));
    if is_here && !addresses.is_empty() { check_loopback() } else { Ok(()) }
}

fn connects(ip: IpAddr) -> bool {
    let connect =
        |listener: TcpListener| TcpStream::connect_timeout(&listener.local_addr()?, PROBE_TIMEOUT);
    TcpListener::bind((ip, 0)).and_then(connect).is_ok()
}
