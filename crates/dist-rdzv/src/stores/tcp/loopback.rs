//! Notices that the loopback interface is down, as it is in a new network namespace.
//!
//! Every connection within a host goes through that interface, whatever its address. Binding and
//! listening still succeed without it, so the only other sign would be a peer that never answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::dial::resolve;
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

/// Fails if loopback is down and `host` is this one, by any of its names or addresses.
pub(crate) fn check_loopback_for(host: &str, deadline: Instant) -> Result<()> {
    let Err(down) = check_loopback() else { return Ok(()) };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let is_own = |ip: IpAddr| ip.is_loopback() || interfaces.iter().any(|it| it.ip() == ip);
    let addresses = resolve(host, deadline).unwrap_or_default();
    if addresses.iter().any(|address| is_own(address.ip().to_canonical())) {
        Err(down)
    } else {
        Ok(())
    }
}

fn connects(ip: IpAddr) -> bool {
    let connect =
        |listener: TcpListener| TcpStream::connect_timeout(&listener.local_addr()?, PROBE_TIMEOUT);
    TcpListener::bind((ip, 0)).and_then(connect).is_ok()
}
