//! Chooses among a host's ports, and among a port's addresses and partitions. Calls no verb, so it is
//! tested on ports that software RoCE cannot imitate.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::abi::ibv_port_attr;
use super::address::{LinkLayer, PortAddress, Source};

/// A port's rate in Mbit/s, or 0 if it reports none that is known.
pub(super) fn rate(port: &ibv_port_attr) -> u32 {
    // In each field one bit is set. The speeds of a lane are SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const SPEEDS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let look_up =
        |table: &[u32], bits: u8| *table.get(bits.trailing_zeros() as usize).unwrap_or(&0);
    look_up(&LANES, port.active_width) * look_up(&SPEEDS, port.active_speed)
}

/// Higher for an address that more peers are likely to reach. From 2 up, somebody has configured it.
fn routability(address: &PortAddress) -> u8 {
    match address.ip() {
        _ if address.layer == LinkLayer::InfiniBand => 2,
        IpAddr::V4(ip) if !ip.is_link_local() => 3,
        IpAddr::V6(ip) if !ip.is_unicast_link_local() => 2,
        IpAddr::V4(_) => 1,
        IpAddr::V6(_) => 0,
    }
}

/// Keeps a port's addresses of the best kind, the likeliest first. `listening` has the addresses at
/// which other hosts reach this one by TCP.
pub(super) fn best_sources(mut sources: Vec<Source>, listening: &[IpAddr]) -> Vec<Source> {
    sources = best(sources, |Source { address, .. }| (address.layer, routability(address)));
    sources.sort_by_key(|source| Reverse(listening.contains(&source.address.ip())));
    sources
}

/// The one of a port's `sources` for a link whose TCP connection has the address `connected` at this
/// end. That connection proves that its VLAN leads to the peer.
pub(super) fn source_for(sources: &[Source], connected: Option<IpAddr>) -> Source {
    let connected = connected.map(|ip| ip.to_canonical());
    *sources.iter().find(|it| Some(it.address.ip()) == connected).unwrap_or(&sources[0])
}

/// Higher for a port that is more likely to be meant for traffic between ranks. The rate counts for
/// more than the link layer, since management ports are slow but may be InfiniBand.
pub(super) fn merit(rate: u32, address: &PortAddress, listening: &[IpAddr]) -> impl Ord + use<> {
    let routability = routability(address);
    (routability >= 2, rate, address.layer, listening.contains(&address.ip()), routability)
}

/// Those of `candidates` that no other beats, in their order.
pub(super) fn best<T, M: Ord>(mut candidates: Vec<T>, merit: impl Fn(&T) -> M) -> Vec<T> {
    let highest = candidates.iter().map(&merit).max();
    candidates.retain(|candidate| Some(merit(candidate)) == highest);
    candidates
}

/// Where a port's table of partition keys has the partition of `key`. A key's top bit marks a full
/// member, which unlike a limited one can reach every other.
pub(super) fn partition_index(table: &[u16], key: u16) -> Result<u16, String> {
    const FULL: u16 = 0x8000;
    let valid = || (0..=u16::MAX).zip(table).filter(|(_, entry)| **entry & !FULL != 0);
    let matching = valid().filter(|(_, entry)| **entry | FULL == key | FULL);
    matching.min_by_key(|(_, entry)| Reverse(**entry)).map(|(index, _)| index).ok_or_else(|| {
        let keys = Vec::from_iter(valid().map(|(_, entry)| format!("{entry:#06x}"))).join(", ");
        format!("is not in partition {key:#06x}, which DIST_RDMA_PARTITION_KEY names; its keys are [{keys}]")
    })
}

#[cfg(test)]
mod tests {
    use super::super::abi::*;
    use super::*;

    const EDR: u8 = 32;
    const NDR: u8 = 128;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// On a RoCE v2 port, or with no address on an InfiniBand one.
    fn source(gid_index: u32, address: &str) -> Source {
        let (link_layer, gid) = match address.parse() {
            Ok(IpAddr::V4(ip)) => (IBV_LINK_LAYER_ETHERNET, ip.to_ipv6_mapped().octets()),
            Ok(IpAddr::V6(ip)) => (IBV_LINK_LAYER_ETHERNET, ip.octets()),
            Err(_) => (1, [0; 16]),
        };
        let (gid, gid_type) = (ibv_gid(gid), IBV_GID_TYPE_ROCE_V2);
        let entry = ibv_gid_entry { gid, gid_index, gid_type, ..Default::default() };
        Source::new(&ibv_port_attr { link_layer, ..Default::default() }, &entry)
    }

    fn four_lanes(active_speed: u8) -> u32 {
        rate(&ibv_port_attr { active_width: 2, active_speed, ..Default::default() })
    }

    /// Which of `ports` a host takes that listens on 10.0.0.1.
    fn chosen(ports: &[(u8, &str)]) -> Vec<usize> {
        best((0..ports.len()).collect(), |&index| {
            let (speed, address) = ports[index];
            merit(four_lanes(speed), &source(0, address).address, &[ip("10.0.0.1")])
        })
    }

    #[test]
    fn the_fastest_configured_ports_are_chosen() {
        assert_eq!([EDR, NDR, 0].map(four_lanes), [100_000, 400_000, 0]);
        // A management port, a front-end card, and two cards for computing.
        let host = [(EDR, ""), (EDR, "10.0.0.1"), (NDR, "10.1.0.1"), (NDR, "10.2.0.1")];
        assert_eq!(chosen(&host), [2, 3]);
        assert_eq!(chosen(&[(EDR, ""), (NDR, ""), (NDR, "10.0.0.1"), (NDR, "")]), [1, 3]);
        assert_eq!(chosen(&[(NDR, "fe80::1"), (EDR, "10.1.0.1")]), [1]);
        assert_eq!(chosen(&[(NDR, "10.1.0.1"), (NDR, "10.0.0.1")]), [1]);
    }

    #[test]
    fn a_port_on_several_vlans_sends_from_the_one_that_tcp_uses() {
        let table = ["fe80::1", "10.1.0.1", "10.2.0.1", "10.3.0.1"];
        let index = |listening: &str, connected: &str| {
            let sources = (0..).zip(table).map(|(index, address)| source(index, address));
            let sources = best_sources(sources.collect(), &[ip(listening)]);
            source_for(&sources, Some(ip(connected))).gid_index
        };
        assert_eq!(index("10.9.0.1", "10.9.0.1"), 1);
        assert_eq!(index("10.2.0.1", "10.9.0.1"), 2);
        assert_eq!(index("10.2.0.1", "::ffff:10.3.0.1"), 3);
        // The peer would still send from IPv4, if its own end of the connection were on another card.
        assert_eq!(index("fe80::1", "fe80::1"), 1);
    }

    #[test]
    fn a_partition_is_found_by_its_key_and_full_membership_comes_first() {
        let table = [0x7fff, 0x0005, 0x8005, 0x8000, 0];
        let found = [0xffff, 0x0005, 0x8005].map(|key| partition_index(&table, key).unwrap());
        assert_eq!(found, [0, 2, 2]);
        for key in [0, 1] {
            let error = partition_index(&table, key).unwrap_err();
            assert!(error.ends_with("its keys are [0x7fff, 0x0005, 0x8005]"), "{error}");
        }
    }
}
