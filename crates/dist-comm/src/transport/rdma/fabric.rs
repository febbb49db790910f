//! The ports that this process has opened, and which of them lead to whom.

use std::collections::HashMap;
use std::net::IpAddr;

use dist_env::{Backend, RdmaPort};

use super::locked;
use super::port::{Devices, Port};
use super::queue::{LOCKED, QueuePair};
use crate::types::{Connectivity, Member, Options, ProcessId, RdmaOptions};
use crate::util::{IdMap, digest};

/// The most ports that one link is spread over.
pub(super) const MAX_RAILS: usize = 4;

#[derive(Default)]
pub(crate) struct Fabric {
    pub connectivity: Connectivity,
    /// Sets of ports that are equally good, of which each link takes one.
    switched: Vec<Vec<Port>>,
    cabled: IdMap<ProcessId, Vec<Port>>,
}

/// Where a process stands in its world.
#[derive(Default)]
pub(crate) struct Placement<'a> {
    /// In rank order.
    pub world: &'a [ProcessId],
    /// How many of those are on its host, itself included.
    pub on_host: usize,
    pub local_rank: usize,
    /// The addresses at which other hosts reach it by TCP.
    pub listening: &'a [IpAddr],
}

/// Whether the `wanted` ports, or with none some port of this host, could carry a link; or why not.
pub fn probe(wanted: &[RdmaPort], partition_key: Option<u16>) -> Result<(), String> {
    let mut options = Options::default().backend(Backend::Rdma).rdma_devices(wanted.to_vec());
    options.rdma.partition_key = partition_key;
    Fabric::open(&options, &Placement::default()).map(drop)
}

impl Fabric {
    /// Whether `options` call for RDMA.
    pub(crate) fn is_wanted(options: &Options) -> bool {
        options.backend == Backend::Rdma
            || options.backend == Backend::Any && options.cabling.is_some()
    }

    /// Opens what `options` call for, which may be nothing.
    pub(crate) fn open(options: &Options, placement: &Placement<'_>) -> Result<Self, String> {
        let Placement { world, on_host, local_rank, listening } = *placement;
        let mut fabric = Self::default();
        let queue_pairs = match &options.cabling {
            _ if !Self::is_wanted(options) => 0,
            Some(cabling) => {
                if cabling.towards.len() != world.len() {
                    let (listed, size) = (cabling.towards.len(), world.len());
                    return Err(format!("its cabling lists {listed} ranks, in a world of {size}"));
                }
                let cables = world.iter().zip(&cabling.towards);
                let mut opener = Opener::new(&options.rdma, listening)?;
                for (&peer, wanted) in cables.filter(|(_, wanted)| !wanted.is_empty()) {
                    fabric.cabled.insert(peer, opener.open(wanted)?);
                }
                let peers = fabric.cabled.keys().copied().collect();
                fabric.connectivity =
                    Connectivity::Cabled { peers, prefers_ring: cabling.prefers_ring };
                fabric.cabled.values().map(Vec::len).sum()
            }
            None => {
                let mut opener = Opener::new(&options.rdma, listening)?;
                fabric.switched = match &options.rdma.devices[..] {
                    [] => opener.devices.open_best()?.into_iter().map(|it| vec![it]).collect(),
                    wanted => vec![opener.open(wanted)?],
                };
                let names = fabric.switched.iter().map(|it| (&it[0].device.name, it[0].number));
                let choices = digest(format!("{:?}", Vec::from_iter(names)).as_bytes());
                fabric.connectivity = Connectivity::Everyone { choices, local_rank };
                // The ranks of a host share memory, unless it is the only host.
                let peers = match world.len() - on_host {
                    0 => on_host.saturating_sub(1),
                    elsewhere => elsewhere,
                };
                peers * fabric.switched[0].len()
            }
        };
        fabric.try_out(queue_pairs).map(|()| fabric)
    }

    /// Links open when they are first needed. What would keep one from opening must show now, while
    /// all the ranks can still be told.
    fn try_out(&self, queue_pairs: usize) -> Result<(), String> {
        let ports = || self.cabled.values().chain(&self.switched).flatten();
        let needed = queue_pairs * LOCKED;
        if let Some(limit) = ports().next().and_then(|it| locked::limit_below(needed, &it.device)) {
            let purpose = format_args!("the {queue_pairs} queue pairs to its peers");
            return Err(locked::shortage(purpose, needed, limit));
        }
        ports().try_for_each(|port| QueuePair::new(port).map(drop))
    }

    /// This process's ports of its link to `peer`, which it reaches by RDMA.
    pub(super) fn ports_between(&self, me: &Member, peer: &Member) -> &[Port] {
        let switched = || &self.switched[turn(me, peer) % self.switched.len()];
        self.cabled.get(&peer.id).unwrap_or_else(switched)
    }
}

/// Which of their equally good ports two processes take for their link. Both take the same, since on
/// many fabrics a port reaches only its namesakes on other hosts.
fn turn(one: &Member, other: &Member) -> usize {
    let mut ends = [one, other];
    ends.sort_by_key(|end| (end.world_rank, end.id.0));
    match ends.map(|end| &end.connectivity) {
        [
            Connectivity::Everyone { choices, local_rank },
            Connectivity::Everyone { choices: others, .. },
        ] if choices == others => *local_rank,
        _ => 0,
    }
}

/// Opens each port once, however many peers it leads to.
struct Opener {
    devices: Devices,
    known: HashMap<RdmaPort, Port>,
}

impl Opener {
    fn new(options: &RdmaOptions, listening: &[IpAddr]) -> Result<Self, String> {
        if options.service_level > 15 {
            return Err(format!("service levels are 0 to 15, not {}", options.service_level));
        }
        Ok(Self {
            devices: Devices::list(listening, options.partition_key)?,
            known: HashMap::new(),
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_a_link_take_the_same_port_and_a_host_uses_all_of_its_own() {
        // Four ranks on each host. The third host has other cards than the first two.
        let member = |world_rank: usize| {
            let (choices, local_rank) = (world_rank as u64 / 8, world_rank % 4);
            let connectivity = Connectivity::Everyone { choices, local_rank };
            Member { world_rank, connectivity, ..Member::default() }
        };
        let turns = |others: [usize; 4]| {
            let links = (0..4).zip(others).map(|(one, other)| (member(one), member(other)));
            let turns = links.map(|(one, other)| (turn(&one, &other), turn(&other, &one)));
            Vec::from_iter(turns.inspect(|(here, there)| assert_eq!(here, there)).map(|it| it.0))
        };
        assert_eq!(turns([4, 5, 6, 7]), [0, 1, 2, 3]);
        assert_eq!(turns([7, 4, 4, 5]), [0, 1, 2, 3]);
        assert_eq!(turns([8, 9, 10, 11]), [0; 4]);
    }
}
