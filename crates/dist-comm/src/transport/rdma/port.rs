//! Opens the active ports of RDMA devices, and reads their addresses.

use std::ffi::CStr;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use dist_env::RdmaPort;

use super::abi::*;
use super::address::Source;
use super::choice;
use super::library::{Library, Owned, check};

/// An open device.
pub(super) struct Device {
    pub library: &'static Library,
    pub name: String,
    /// The protection domain. It is declared before the context, so that it drops first.
    pub pd: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
}

#[derive(Clone)]
pub(super) struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    /// Where its table has the partition that links use.
    pub pkey_index: u16,
    /// In Mbit/s.
    rate: u32,
    /// The addresses that it may send from, the likeliest first. There is at least one.
    pub sources: Vec<Source>,
}

/// This host's devices, by name.
pub(super) struct Devices {
    library: &'static Library,
    list: *mut *mut ibv_device,
    found: Vec<NamedDevice>,
    /// The addresses at which other hosts reach this one by TCP.
    listening: Vec<IpAddr>,
    partition_key: Option<u16>,
}

type NamedDevice = (String, *mut ibv_device);

impl Devices {
    pub(super) fn list(listening: &[IpAddr], partition_key: Option<u16>) -> Result<Self, String> {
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
        let (found, listening) = ((0..count as usize).map(named).collect(), listening.to_vec());
        let mut devices = Self { library, list, found, listening, partition_key };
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
        self.find_port(self.open_device(found)?, wanted.port, wanted.gid_index)
    }

    /// Opens the ports that are most likely to reach other hosts: one, or several that are equally so.
    pub(super) fn open_best(&self) -> Result<Vec<Port>, String> {
        let (mut ports, mut errors) = (Vec::new(), Vec::new());
        for found in &self.found {
            match self.open_device(found).and_then(|device| self.find_port(device, None, None)) {
                Ok(port) => ports.push(port),
                Err(error) => errors.push(error),
            }
        }
        let merit = |it: &Port| choice::merit(it.rate, &it.sources[0].address, &self.listening);
        if ports.is_empty() { Err(errors.join("; ")) } else { Ok(choice::best(ports, merit)) }
    }

    /// The first active port and its best GIDs, unless `number` or `gid_index` chooses one.
    fn find_port(
        &self,
        device: Arc<Device>,
        number: Option<u8>,
        gid_index: Option<u8>,
    ) -> Result<Port, String> {
        let name = &device.name;
        let numbers = number.map_or(1..=u8::MAX, |number| number..=number);
        let mut ports = numbers.map_while(|number| Some((number, device.query_port(number)?)));
        let Some((number, port)) = ports.find(|(_, port)| port.state == IBV_PORT_ACTIVE) else {
            let which = number.map_or(String::new(), |number| format!(" {number}"));
            return Err(format!("{name} has no active port{which}; see `rdma link`"));
        };
        let last = (port.gid_tbl_len - 1).clamp(0, u8::MAX.into()) as u8;
        let indices = gid_index.map_or(0..=last, |index| index..=index);
        let entries = indices.filter_map(|index| device.query_gid(number, index));
        let sources = entries.map(|entry| Source::new(&port, &entry)).collect();
        let sources = choice::best_sources(sources, &self.listening);
        if sources.is_empty() {
            let which = gid_index.map_or(String::new(), |index| format!(" with index {index}"));
            return Err(format!("port {number} of {name} has no GID{which}"));
        }
        let pkey_index = self.partition_key.map_or(Ok(0), |key| {
            let table = (0..port.pkey_tbl_len).map_while(|index| device.query_pkey(number, index));
            choice::partition_index(&Vec::from_iter(table), key)
                .map_err(|why| format!("port {number} of {name} {why}"))
        })?;
        Ok(Port { device, number, pkey_index, rate: choice::rate(&port), sources })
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
    fn query_port(&self, number: u8) -> Option<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and `port` has room for all that this function writes.
        let code = unsafe { (self.library.ibv_query_port)(self.context.get(), number, &mut port) };
        check(code).ok().map(|()| port)
    }

    fn query_gid(&self, number: u8, index: u8) -> Option<ibv_gid_entry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let (query, context) = (self.library._ibv_query_gid_ex, self.context.get());
        // SAFETY: the context is open, and `entry` has the stated size.
        let code = unsafe { query(context, number.into(), index.into(), &mut entry, 0, size) };
        check(code).ok().map(|()| entry)
    }

    fn query_pkey(&self, number: u8, index: u16) -> Option<u16> {
        let (query, mut key) = (self.library.ibv_query_pkey, 0);
        // SAFETY: the context is open, and `key` is a valid place for the result.
        let code = unsafe { query(self.context.get(), number, index.into(), &mut key) };
        check(code).ok().map(|()| u16::from_be(key))
    }
}

impl Port {
    /// This port with the one address that a link sends from, whose TCP connection is from `connected`.
    pub(super) fn for_link(&self, connected: Option<IpAddr>) -> Self {
        Self { sources: vec![choice::source_for(&self.sources, connected)], ..self.clone() }
    }
}

/// The port as `DIST_RDMA_DEVICES` would name it, and its address.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Source { gid_index, address } = self.sources[0];
        write!(f, "{}:{}:{gid_index} ({address})", self.device.name, self.number)
    }
}
