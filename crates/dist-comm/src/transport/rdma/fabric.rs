//! The ports that this process has opened, and which of them lead to whom.

use std::collections::HashMap;
use std::net::IpAddr;

use dist_env::{Backend, RdmaPort};

use super::port::{Devices, Port};
use super::queue::QueuePair;
use crate::types::{Connectivity, Options, ProcessId};
use crate::util::IdMap;

/// The most ports that one link is spread over.
pub(super) const MAX_RAILS: usize = 4;

#[derive(Default)]
pub(crate) struct Fabric {
    pub connectivity: Connectivity,
    switched: Vec<Port>,
    cabled: IdMap<ProcessId, Vec<Port>>,
}

/// Whether the `wanted` ports, or with none some port of this host, could carry a link; or why not.
pub fn probe(wanted: &[RdmaPort]) -> Result<(), String> {
    let options = Options::default().backend(Backend::Rdma).rdma_devices(wanted.to_vec());
    Fabric::open(&options, &[], &[]).map(drop)
}

impl Fabric {
    /// Opens what `options` call for, which may be nothing. `world` is in rank order, and
    /// `reachable` is where other hosts reach this one by TCP.
    pub(crate) fn open(
        options: &Options,
        world: &[ProcessId],
        reachable: &[IpAddr],
    ) -> Result<Self, String> {
        let mut fabric = Self::default();
        match (options.backend, &options.cabling) {
            (Backend::Rdma | Backend::Any, Some(cabling)) => {
                if cabling.towards.len() != world.len() {
                    let (listed, size) = (cabling.towards.len(), world.len());
                    return Err(format!("its cabling lists {listed} ranks, in a world of {size}"));
                }
                let cables = world.iter().zip(&cabling.towards);
                let mut opener = Opener::new()?;
                for (&peer, wanted) in cables.filter(|(_, wanted)| !wanted.is_empty()) {
                    fabric.cabled.insert(peer, opener.open(wanted)?);
                }
                let peers = fabric.cabled.keys().copied().collect();
                fabric.connectivity =
                    Connectivity::Cabled { peers, prefers_ring: cabling.prefers_ring };
            }
            (Backend::Rdma, None) => {
                let mut opener = Opener::new()?;
                fabric.connectivity = Connectivity::Everyone;
                fabric.switched = match &options.rdma_devices[..] {
                    [] => vec![opener.devices.open_best(reachable)?],
                    wanted => opener.open(wanted)?,
                };
            }
            _ => {}
        }
        // A trial, so that what is wrong here shows while all the ranks can still be told.
        let ports = fabric.cabled.values().flatten().chain(&fabric.switched);
        ports.map(QueuePair::new).collect::<Result<Vec<_>, _>>()?;
        Ok(fabric)
    }

    pub(super) fn ports_towards(&self, peer: ProcessId) -> &[Port] {
        self.cabled.get(&peer).unwrap_or(&self.switched)
    }
}

/// Opens each port once, however many peers it leads to.
struct Opener {
    devices: Devices,
    known: HashMap<RdmaPort, Port>,
}

impl Opener {
    fn new() -> Result<Self, String> {
        Ok(Self { devices: Devices::list()?, known: HashMap::new() })
    }

    fn open(&mut self, wanted: &[RdmaPort]) -> Result<Vec<Port>, String> {
        let open = |wanted: &RdmaPort| {
            if !self.known.contains_key(wanted) {
                self.known.insert(wanted.clone(), self.devices.open(wanted)?);
            }
            Ok(self.known[wanted].clone())
        };
        wanted.iter().take(MAX_RAILS).map(open).collect()
    }
}
