//! A port's address on its fabric, and the path from one to another. Calls no verb.
//!
//! A port has a table of *GIDs*, global addresses in the form of IPv6 addresses, and on InfiniBand
//! also a *LID*, its address within the subnet.

use std::ffi::c_uint;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::abi::*;
use crate::types::RdmaOptions;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PortAddress {
    pub layer: LinkLayer,
    lid: u16,
    gid: [u8; 16],
    /// An `IBV_MTU_*`.
    pub mtu: c_uint,
    /// Whether every packet of the port must have a global route header. Virtual functions that
    /// share a LID are told apart by it.
    requires_grh: bool,
}

/// In rising order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum LinkLayer {
    RoceV1,
    RoceV2,
    InfiniBand,
}

/// One of a port's addresses, and its index in the port's table of GIDs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source {
    pub gid_index: u8,
    pub address: PortAddress,
}

impl Source {
    pub(super) fn new(port: &ibv_port_attr, entry: &ibv_gid_entry) -> Self {
        let layer = match (port.link_layer, entry.gid_type) {
            (IBV_LINK_LAYER_ETHERNET, IBV_GID_TYPE_ROCE_V2) => LinkLayer::RoceV2,
            (IBV_LINK_LAYER_ETHERNET, _) => LinkLayer::RoceV1,
            _ => LinkLayer::InfiniBand,
        };
        let (lid, gid, mtu) = (port.lid, entry.gid.0, port.active_mtu);
        let requires_grh = port.flags & IBV_QPF_GRH_REQUIRED != 0;
        let address = PortAddress { layer, lid, gid, mtu, requires_grh };
        Self { gid_index: entry.gid_index as u8, address }
    }

    /// How packets go from this address, which is on port `port_num`, to `peer`.
    pub(super) fn path_to(
        &self,
        peer: &PortAddress,
        port_num: u8,
        options: &RdmaOptions,
    ) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid(peer.gid),
                sgid_index: self.gid_index,
                hop_limit: 64,
                traffic_class: options.traffic_class,
                ..Default::default()
            },
            dlid: peer.lid,
            sl: options.service_level,
            is_global: self.address.needs_gid_for(peer).into(),
            port_num,
            ..Default::default()
        }
    }
}

impl PortAddress {
    pub(super) fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// Whether the two addresses are of one kind, without which no packet can pass between them.
    pub(super) fn matches(&self, other: &Self) -> bool {
        self.layer == other.layer && self.ip().is_ipv4() == other.ip().is_ipv4()
    }

    /// Whether packets to `other` are routed by GID. Inside an InfiniBand subnet the LID is enough,
    /// unless either port says otherwise.
    fn needs_gid_for(&self, other: &Self) -> bool {
        self.layer != LinkLayer::InfiniBand
            || self.gid[..8] != other.gid[..8]
            || self.requires_grh
            || other.requires_grh
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layer {
            LinkLayer::InfiniBand => write!(f, "InfiniBand, LID {}", self.lid),
            LinkLayer::RoceV1 => write!(f, "RoCE v1, {}", self.ip()),
            LinkLayer::RoceV2 => write!(f, "RoCE v2, {}", self.ip()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn infiniband(gid: &str, flags: u8) -> Source {
        let gid = ibv_gid(gid.parse::<Ipv6Addr>().unwrap().octets());
        let port = ibv_port_attr { flags, ..Default::default() };
        Source::new(&port, &ibv_gid_entry { gid, ..Default::default() })
    }

    #[test]
    fn infiniband_is_routed_by_gid_between_subnets_and_where_a_port_requires_it() {
        let plain = infiniband("fe80::1", 0);
        for (other, is_global) in [
            (infiniband("fe80::2", 0), 0),
            (infiniband("fec0::2", 0), 1),
            (infiniband("fe80::2", IBV_QPF_GRH_REQUIRED), 1),
        ] {
            for (from, to) in [(plain, other), (other, plain)] {
                let path = from.path_to(&to.address, 1, &RdmaOptions::default());
                assert_eq!(path.is_global, is_global, "from {from:?} to {to:?}");
            }
        }
    }

    #[test]
    fn a_path_has_the_class_and_the_level_that_were_asked_for() {
        let options = RdmaOptions { traffic_class: 106, service_level: 3, ..Default::default() };
        let path = infiniband("fe80::1", 0).path_to(&infiniband("fec0::2", 0).address, 1, &options);
        assert_eq!((path.grh.traffic_class, path.sl), (106, 3));
    }
}
