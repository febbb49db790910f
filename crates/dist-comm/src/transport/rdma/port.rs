//! Finds an active port of an RDMA device, and the address by which peers reach it.
//!
//! A port has a table of *GIDs*, global addresses in the form of IPv6 addresses, and on InfiniBand
//! also a *LID*, its address within the subnet.

use std::ffi::{CStr, c_uint};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use dist_env::RdmaPort;
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::library::{Library, Owned, check};

/// An open device.
pub(super) struct Device {
    pub library: &'static Library,
    name: String,
    /// The protection domain. It is declared before the context, so that it drops first.
    pub pd: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
}

#[derive(Clone)]
pub(super) struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    pub gid_index: u8,
    pub address: PortAddress,
}

/// A port's address on its fabric.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PortAddress {
    pub layer: LinkLayer,
    pub lid: u16,
    pub gid: [u8; 16],
    /// An `IBV_MTU_*`.
    pub mtu: c_uint,
}

/// In rising order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum LinkLayer {
    RoceV1,
    RoceV2,
    InfiniBand,
}

/// This host's devices, by name.
pub(super) struct Devices {
    library: &'static Library,
    list: *mut *mut ibv_device,
    found: Vec<NamedDevice>,
}

type NamedDevice = (String, *mut ibv_device);

impl Devices {
    pub(super) fn list() -> Result<Self, String> {
        const NONE: &str = "this host has no RDMA device; see `rdma link`, and in a container pass \
                            /dev/infiniband in";
        let (library, mut count) = (Library::get()?, 0);
        // SAFETY: `count` is a valid place for the length.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            let error = std::io::Error::last_os_error();
            let has_no_support = error.raw_os_error() == Some(libc::ENOSYS);
            return Err(if has_no_support { NONE.to_owned() } else { format!("{NONE} ({error})") });
        }
        let named = |index| {
            // SAFETY: the list has `count` devices, each with a name that ends in a zero.
            unsafe {
                let device = *list.add(index);
                let name = CStr::from_ptr((&raw const (*device).name).cast());
                (name.to_string_lossy().into_owned(), device)
            }
        };
        let mut devices = Self { library, list, found: (0..count as usize).map(named).collect() };
        devices.found.sort();
        if devices.found.is_empty() { Err(NONE.to_owned()) } else { Ok(devices) }
    }

    /// Opens the port that the user named.
    pub(super) fn open(&self, wanted: &RdmaPort) -> Result<Port, String> {
        let is_wanted = |(name, _): &&(String, _)| name.eq_ignore_ascii_case(&wanted.device);
        let Some(found) = self.found.iter().find(is_wanted) else {
            let names: Vec<_> = self.found.iter().map(|(name, _)| name.as_str()).collect();
            let (name, names) = (&wanted.device, names.join(", "));
            return Err(format!("this host has no RDMA device {name:?}, only {names}"));
        };
        self.open_device(found)?.find_port(wanted.port, wanted.gid_index)
    }

    /// Opens the port that is most likely to reach other hosts. `reachable` has the addresses at
    /// which they reach this host by TCP.
    pub(super) fn open_best(&self, reachable: &[IpAddr]) -> Result<Port, String> {
        let (mut ports, mut errors) = (Vec::new(), Vec::new());
        for found in &self.found {
            match self.open_device(found).and_then(|device| device.find_port(None, None)) {
                Ok(port) => ports.push(port),
                Err(error) => errors.push(error),
            }
        }
        let preference = |Port { address, .. }: &Port| {
            (address.layer, reachable.contains(&address.ip()), address.routability())
        };
        ports.into_iter().rev().max_by_key(preference).ok_or_else(|| errors.join("; "))
    }

    fn open_device(&self, (name, device): &NamedDevice) -> Result<Arc<Device>, String> {
        let library = self.library;
        // SAFETY: the device is valid while its list is.
        if unsafe { (**device).transport_type } != IBV_TRANSPORT_IB {
            return Err(format!("{name} is neither InfiniBand nor RoCE"));
        }
        let failed = |error| format!("cannot open {name}: {error}");
        let (open, alloc_pd) = (library.ibv_open_device, library.ibv_alloc_pd);
        // SAFETY: the device is valid while its list is, and once open it outlives the list.
        let context = unsafe { Owned::new(open(*device), library.ibv_close_device) };
        let context = context.map_err(failed)?;
        // SAFETY: the context is open, and `Device` drops it last.
        let pd = unsafe { Owned::new(alloc_pd(context.get()), library.ibv_dealloc_pd) };
        let pd = pd.map_err(failed)?;
        Ok(Arc::new(Device { library, name: name.clone(), pd, context }))
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        // SAFETY: the library made this list, and nothing that points into it outlives `self`.
        unsafe { (self.library.ibv_free_device_list)(self.list) };
    }
}

impl Device {
    /// The first active port and its best GID, unless `number` or `gid_index` chooses one.
    fn find_port(
        self: Arc<Self>,
        number: Option<u8>,
        gid_index: Option<u8>,
    ) -> Result<Port, String> {
        let name = &self.name;
        let numbers = number.map_or(1..=u8::MAX, |number| number..=number);
        let mut ports = numbers.map_while(|number| Some((number, self.query_port(number)?)));
        let Some((number, port)) = ports.find(|(_, port)| port.state == IBV_PORT_ACTIVE) else {
            let which = number.map_or(String::new(), |number| format!(" {number}"));
            return Err(format!("{name} has no active port{which}; see `rdma link`"));
        };
        let last = (port.gid_tbl_len - 1).clamp(0, u8::MAX.into()) as u8;
        let indices = gid_index.map_or(0..=last, |index| index..=index);
        let usable = indices.filter_map(|index| Some((index, self.address(number, &port, index)?)));
        let best = usable.rev().max_by_key(|(_, address)| (address.layer, address.routability()));
        let Some((gid_index, address)) = best else {
            let which = gid_index.map_or(String::new(), |index| format!(" with index {index}"));
            return Err(format!("port {number} of {name} has no GID{which}"));
        };
        Ok(Port { device: self, number, gid_index, address })
    }

    fn query_port(&self, number: u8) -> Option<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and `port` has room for all that this function writes.
        let code = unsafe { (self.library.ibv_query_port)(self.context.get(), number, &mut port) };
        check(code).ok().map(|()| port)
    }

    fn address(&self, number: u8, port: &ibv_port_attr, index: u8) -> Option<PortAddress> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let (query, context) = (self.library._ibv_query_gid_ex, self.context.get());
        // SAFETY: the context is open, and `entry` has the stated size.
        check(unsafe { query(context, number.into(), index.into(), &mut entry, 0, size) }).ok()?;
        let layer = match (port.link_layer, entry.gid_type) {
            (IBV_LINK_LAYER_ETHERNET, IBV_GID_TYPE_ROCE_V2) => LinkLayer::RoceV2,
            (IBV_LINK_LAYER_ETHERNET, _) => LinkLayer::RoceV1,
            _ => LinkLayer::InfiniBand,
        };
        Some(PortAddress { layer, lid: port.lid, gid: entry.gid.0, mtu: port.active_mtu })
    }
}

impl PortAddress {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// Higher for an address that more peers are likely to reach.
    fn routability(&self) -> u8 {
        match self.ip() {
            _ if self.layer == LinkLayer::InfiniBand => 0,
            IpAddr::V4(ip) if !ip.is_link_local() => 3,
            IpAddr::V6(ip) if !ip.is_unicast_link_local() => 2,
            IpAddr::V4(_) => 1,
            IpAddr::V6(_) => 0,
        }
    }

    /// Whether the two addresses are of one kind, without which no packet can pass between them.
    pub(super) fn matches(&self, other: &Self) -> bool {
        self.layer == other.layer && self.ip().is_ipv4() == other.ip().is_ipv4()
    }

    /// Whether packets to `other` are routed by GID. Inside an InfiniBand subnet, the LID is enough.
    pub(super) fn needs_gid_for(&self, other: &Self) -> bool {
        self.layer != LinkLayer::InfiniBand || self.gid[..8] != other.gid[..8]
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

/// The port as `DIST_RDMA_DEVICES` would name it, and its address.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{} ({})", self.device.name, self.number, self.gid_index, self.address)
    }
}
