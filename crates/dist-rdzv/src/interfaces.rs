//! This host's addresses, in the order in which other hosts should try them.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use if_addrs::IfAddr;

/// A host with more addresses than this offers only the first ones.
const MAX_ADDRESSES: usize = 16;

struct Interface {
    name: String,
    address: IpAddr,
    /// The length of its subnet's prefix, in bits.
    prefix: u32,
    /// In Mbit/s, or 0 if unknown.
    speed: u32,
}

/// The addresses of this host's interfaces.
pub struct Interfaces(Vec<Interface>);

impl Interfaces {
    /// Asks the system.
    pub fn read() -> io::Result<Self> {
        let usable =
            if_addrs::get_if_addrs()?.into_iter().filter(|interface| match interface.ip() {
                IpAddr::V4(_) => true,
                // It would need a scope, which means nothing on another host.
                IpAddr::V6(address) => !address.is_unicast_link_local(),
            });
        let describe = |it: if_addrs::Interface| Interface {
            address: it.ip(),
            prefix: match &it.addr {
                IfAddr::V4(subnet) => subnet.prefixlen.into(),
                IfAddr::V6(subnet) => subnet.prefixlen.into(),
            },
            speed: link_speed(&it.name).unwrap_or(0),
            name: it.name,
        };
        Ok(Self(usable.map(describe).collect()))
    }

    /// Tells hosts apart even when they are clones with one name and boot id. IPv6 addresses are
    /// left out, since they come and go by themselves.
    pub fn identity(&self) -> String {
        self.0
            .iter()
            .filter(|it| it.address.is_ipv4())
            .map(|it| format!("{} ", it.address))
            .collect()
    }

    /// The addresses to offer other hosts. `chosen` is the value of `DIST_IFACE`, whose order comes
    /// first. Then comes the address that reached the store, and then faster links.
    ///
    /// # Errors
    /// If no interface is among the chosen.
    pub fn offer(
        &self,
        chosen: Option<&str>,
        reached_store: Option<IpAddr>,
    ) -> Result<Vec<IpAddr>, String> {
        let place = |interface: &Interface| match chosen {
            None => Some(0),
            Some(list) => list.split(',').position(|item| self.names(item.trim(), interface)),
        };
        let mut offer: Vec<_> = self.0.iter().filter(|it| place(it).is_some()).collect();
        if let Some(wanted) = chosen.filter(|_| offer.is_empty()) {
            let mut names: Vec<_> = self.0.iter().map(|it| it.name.as_str()).collect();
            names.sort_unstable();
            names.dedup();
            let names = names.join(", ");
            return Err(format!(
                "DIST_IFACE is {wanted:?}, but this host's interfaces with an address are: {names}"
            ));
        }
        let reached_store = reached_store.map(|address| address.to_canonical());
        offer.retain(|it| !it.address.is_loopback());
        offer.sort_by_key(|it| {
            (place(it), Some(it.address) != reached_store, it.address.is_ipv6(), Reverse(it.speed))
        });
        Ok(offer.into_iter().map(|it| it.address).take(MAX_ADDRESSES).collect())
    }

    /// The longest prefix of a subnet that this host shares with another host's `address`. One that this
    /// host has itself, as with container bridges, leads to no other.
    pub fn shared_prefix(&self, address: IpAddr) -> Option<u32> {
        let has = |it: &&Interface| match (it.address, address) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros() >= it.prefix
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros() >= it.prefix
            }
            _ => false,
        };
        let longest = self.0.iter().filter(has).map(|it| it.prefix).max();
        longest.filter(|_| self.0.iter().all(|it| it.address != address))
    }

    /// An item that is some interface's whole name means only that one, so that `eth1` is not `eth10`.
    fn names(&self, item: &str, interface: &Interface) -> bool {
        let is_prefix = !item.is_empty() && self.0.iter().all(|other| other.name != item);
        interface.name == item || (is_prefix && interface.name.starts_with(item))
    }
}

/// What Linux says of a link. A bridge reports the speed of its virtual ports, which means nothing.
fn link_speed(name: &str) -> Option<u32> {
    let folder =
        Some(Path::new("/sys/class/net").join(name)).filter(|it| !it.join("bridge").exists())?;
    fs::read_to_string(folder.join("speed")).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offer of a host with several networks, as the last digit of each address.
    fn offer(chosen: Option<&str>, reached_store: Option<&str>) -> Result<String, String> {
        let all = [
            ("lo", "127.0.0.1", 0),
            ("docker0", "172.17.0.2", 0),
            ("eth1", "10.0.0.3", 1_000),
            ("eth1", "fd00::4", 1_000),
            ("eth10", "10.1.0.5", 25_000),
            ("ib0", "10.2.0.6", 200_000),
        ];
        let all = all.map(|(name, ip, speed)| Interface {
            name: name.into(),
            address: ip.parse().unwrap(),
            prefix: 24,
            speed,
        });
        let offer =
            Interfaces(all.into()).offer(chosen, reached_store.map(|it| it.parse().unwrap()))?;
        Ok(offer.iter().filter_map(|address| address.to_string().pop()).collect())
    }

    #[test]
    fn the_route_to_the_store_comes_first_and_then_faster_links_and_never_loopback() {
        assert_eq!(offer(None, None).unwrap(), "65324");
        assert_eq!(offer(None, Some("127.0.0.1")).unwrap(), "65324");
        assert_eq!(offer(None, Some("::ffff:10.0.0.3")).unwrap(), "36524");
    }

    #[test]
    fn chosen_interfaces_are_the_only_ones_or_an_error() {
        for (chosen, expected) in [("eth1", "34"), ("eth", "534"), ("bond, eth1 ,ib,", "346")] {
            assert_eq!(offer(Some(chosen), Some("10.2.0.6")).unwrap(), expected, "{chosen}");
        }
        let error = offer(Some("ib1"), None).unwrap_err();
        assert!(
            error.contains("\"ib1\"") && error.contains("docker0, eth1, eth10, ib0, lo"),
            "{error}"
        );
    }
}
