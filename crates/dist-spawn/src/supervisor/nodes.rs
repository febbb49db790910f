//! Joins the supervisors of several nodes, so that their ranks form one world and end together.
//!
//! The supervisors form a small world of their own, with one rank per node. That gives them every
//! launcher's bootstrap method, authenticated connections, and detection of a node that dies or
//! goes silent. With one node nothing here opens a socket.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;

use dist_comm::{Communicator, Op, Options};
use dist_env::{Backend, Contract, Launcher, MAX_WORLD, Rendezvous, Settings, Vars, var};
use dist_rdzv::Exchange;
use dist_rdzv::dial::Interfaces;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::generation::NodeOutcome;
use super::node_monitor::NodeMonitor;
use crate::config::Config;
use crate::error::Error;
use crate::inherit::{UNNAMED, job_name};
use crate::launched;
use crate::options::{base_options, join_deadline, launch_deadline, options};
use crate::output::warn;
use crate::report::{RankRecord, Report};

/// The most bytes in one gather, over all supervisors.
const MAX_GATHERED: usize = 1 << 30;

pub(super) struct Nodes {
    pub count: usize,
    pub index: usize,
    pub first_rank: usize,
    pub world: usize,
    pub job_id: String,
    /// Where other hosts might reach this one, best first. Empty if all nodes are on this host.
    pub own_hosts: Vec<String>,
    min_ranks: Option<usize>,
    /// The supervisors' communicator. With a minimum of ranks, it shrinks when a node is lost.
    supervisors: RefCell<Communicator>,
}

/// What each supervisor tells the others at the start.
#[derive(Serialize, Deserialize)]
struct NodeInfo {
    ranks: usize,
    max_restarts: usize,
    min_ranks: Option<usize>,
    job_id: String,
    seed: Option<u64>,
}

impl Nodes {
    /// Joins the other supervisors, if there are any. A rendezvous in `settings` is then the one
    /// that the supervisors met at, so it is removed: the ranks get a store of their own.
    pub fn join(
        config: &Config,
        vars: &Vars,
        settings: &mut Settings,
        relay: Option<&mut dyn Exchange>,
        ranks: usize,
    ) -> Result<Self, Error> {
        let contract = if relay.is_some() { None } else { find_contract(config, vars, settings)? };
        // A supervisor may wait in one call for as long as another node's ranks take to end, so the
        // user's timeout for operations must not apply.
        let mut own = settings.clone();
        own.op_timeout = None;
        let (supervisors, own_hosts) = match (&contract, relay.filter(|relay| relay.size() > 1)) {
            (Some(contract), _) => {
                let deadline = launch_deadline(contract, settings);
                let exchange = dist_rdzv::join_with(contract, settings, deadline, warn);
                let options = options(contract, &own, deadline);
                join_supervisors(&mut *exchange.map_err(Error::nodes)?, options, settings)?
            }
            (None, Some(relay)) => {
                join_supervisors(relay, base_options(&own, join_deadline(settings)), settings)?
            }
            (None, None) => (Communicator::alone(), Vec::new()),
        };
        let named = settings.job_id.as_ref().or(contract.as_ref().and_then(|c| c.job_id.as_ref()));
        let is_unnamed = settings.join.is_some() && settings.job_id.is_none();
        let job_id = [if is_unnamed { UNNAMED } else { "" }, &job_name(named)?].concat();
        if contract.is_some() {
            settings.rendezvous = None;
        }
        let (count, index) = (supervisors.size(), supervisors.rank());
        let (min_ranks, supervisors) = (config.min_ranks, RefCell::new(supervisors));
        let mut nodes = Self {
            count,
            index,
            first_rank: 0,
            world: 0,
            job_id,
            own_hosts,
            min_ranks,
            supervisors,
        };
        let all = nodes.gather(&NodeInfo {
            ranks,
            max_restarts: config.max_restarts,
            min_ranks,
            job_id: nodes.job_id.clone(),
            seed: settings.seed,
        })?;
        let shared = |node: &NodeInfo| (node.max_restarts, node.min_ranks, node.seed);
        if let Some(node) = all.iter().position(|node| shared(node) != shared(&all[0])) {
            let what = match &all[node] {
                odd if odd.seed != all[0].seed => "seed",
                odd if odd.min_ranks != all[0].min_ranks => "minimum of ranks",
                _ => "number of restarts",
            };
            return Err(Error::config(format!(
                "node {node} was given a different {what} than node 0; give all nodes the same"
            )));
        }
        let total = |nodes: &[NodeInfo]| {
            nodes.iter().fold(0, |sum: usize, node| sum.saturating_add(node.ranks))
        };
        (nodes.first_rank, nodes.world) = (total(&all[..index]), total(&all));
        nodes.job_id.clone_from(&all[0].job_id);
        if nodes.world > MAX_WORLD {
            return Err(Error::config(format!("a world has at most {MAX_WORLD} ranks")));
        }
        if let Some(least) = min_ranks.filter(|&least| least > nodes.world) {
            let world = nodes.world;
            return Err(Error::config(format!(
                "a job of {world} rank(s) cannot keep a minimum of {least}"
            )));
        }
        Ok(nodes)
    }

    /// Every node's `value`, in order of node.
    fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, Error> {
        let garbled = |error| Error::io("understand another supervisor")(io::Error::other(error));
        let supervisors = self.supervisors.borrow();
        let mut mine = postcard::to_stdvec(value).map_err(garbled)?;
        let mut longest = [mine.len().max(1) as u64];
        supervisors.all_reduce(&mut longest, Op::Max).map_err(Error::nodes)?;
        let longest = (longest[0] as usize).min(MAX_GATHERED / self.count);
        mine.resize(longest, 0);
        let mut all = vec![0u8; longest * supervisors.size()];
        supervisors.all_gather(&mine, &mut all).map_err(Error::nodes)?;
        all.chunks(longest).map(|bytes| postcard::from_bytes(bytes).map_err(garbled)).collect()
    }

    /// The `value` that node `from` passed.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        from: usize,
        value: T,
    ) -> Result<T, Error> {
        Ok(self.gather(&value)?.swap_remove(from))
    }

    /// Whether every node passed true.
    pub fn all(&self, holds: bool) -> Result<bool, Error> {
        Ok(self.gather(&holds)?.into_iter().all(|holds| holds))
    }

    /// Puts the nodes' outcomes together. Every node gets the same root cause.
    pub fn report(&self, mut outcome: NodeOutcome, restarts: usize) -> Result<Report, Error> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut tails = Vec::new();
        for record in &mut outcome.records {
            record.host = (self.count > 1).then(|| format!("{host}, node {}", self.index));
            tails.push(std::mem::take(&mut record.stderr_tail));
        }
        if self.count > 1 {
            outcome.lost_output =
                outcome.lost_output.map(|why| format!("node {} {why}", self.index));
        }
        let all = self.gather(&outcome)?;
        let lost_output = all.iter().find_map(|node| node.lost_output.clone());
        let post_mortem = all.iter().find_map(|node| node.post_mortem.clone());
        let post_mortem =
            post_mortem.or_else(|| all.iter().find_map(|it| it.late_post_mortem.clone()));
        let interrupted_by = all.iter().find_map(|node| node.interrupted_by);
        let signal_came_first = all.iter().any(|node| node.signal_came_first);
        let lost_at = all.iter().filter_map(|node| node.node_lost_at).min().unwrap_or(0);
        let mut records: Vec<_> =
            (0..self.world).map(|rank| RankRecord::lost(rank, lost_at)).collect();
        for record in all.into_iter().flat_map(|node| node.records) {
            records.get_mut(record.rank).into_iter().for_each(|place| *place = record.clone());
        }
        let succeeded = records.iter().filter(|record| record.succeeded()).count();
        if self.min_ranks.is_some_and(|least| succeeded >= least) && interrupted_by.is_none() {
            records.iter_mut().for_each(|record| record.tolerated = true);
        }
        let mut report = Report::new(records, self.min_ranks, interrupted_by, restarts);
        report.set_lost_output(lost_output);
        report.set_post_mortem(post_mortem);
        if signal_came_first {
            report.clear_root_cause();
        }
        for rank in report.quoted_ranks() {
            let mine = rank.checked_sub(self.first_rank).and_then(|local| tails.get(local));
            let tail = self.gather(&mine.cloned())?.into_iter().flatten().next();
            report.set_tail(rank, tail.unwrap_or_default());
        }
        for (local, tail) in tails.into_iter().enumerate() {
            report.set_tail(self.first_rank + local, tail);
        }
        Ok(report)
    }

    /// Starts comparing states with the other nodes, if there are any. This node has `ranks`.
    pub fn start_monitor(&self, ranks: usize) -> io::Result<Option<NodeMonitor>> {
        let start = || NodeMonitor::start(self.supervisors.borrow().clone(), ranks, self.min_ranks);
        (self.count > 1).then(start).transpose()
    }

    /// Says that this node's ranks have ended, and waits until all nodes' have. Returns when a
    /// node was last lost, if one was.
    pub fn finish(&self, monitor: NodeMonitor) -> Result<Option<u64>, Error> {
        let survivors = monitor.finish().map_err(Error::nodes)?;
        self.supervisors.replace(survivors.supervisors);
        Ok(survivors.node_lost_at)
    }

    /// Whether the job went on without some node.
    pub fn has_lost_nodes(&self) -> bool {
        self.supervisors.borrow().size() < self.count
    }
}

/// This supervisor's contract as one of several, from the config or else from an outer launcher.
/// `None` if it is the only one.
fn find_contract(
    config: &Config,
    vars: &Vars,
    settings: &mut Settings,
) -> Result<Option<Contract>, Error> {
    let outer = match config.nodes {
        None => launched::contract(config, vars, settings)?,
        Some(_) => None,
    };
    outer.iter().flat_map(|contract| &contract.warnings).for_each(warn);
    if outer.is_none() && config.nodes.is_none() {
        // To a supervisor, a rendezvous only says where its own ranks meet.
        launched::check_is_alone(vars.clone().remove(var::RENDEZVOUS), settings)?;
    }
    if let Some(contract) = outer.filter(|contract| contract.world != Some(1)) {
        return Ok(Some(contract));
    }
    if vars.get(var::SUPERVISOR_FD).is_some() {
        // This process is a rank of an outer distworld supervisor. The store and key in the
        // variables belong to that outer job, so our own ranks must not use them.
        let mut vars = vars.clone();
        *settings = config.settings(vars.remove(var::RENDEZVOUS).remove(var::KEY))?;
    }
    let Some((count, index)) = config.nodes.filter(|&(count, _)| count > 1) else {
        return Ok(None);
    };
    if settings.rendezvous.is_none() {
        return Err(Error::config(format!(
            "{count} nodes need a place to meet: give each the same --store HOST:PORT, on node 0"
        )));
    }
    let vars = Vars::from_iter([
        (var::LAUNCHER, Launcher::Distworld.to_string()),
        (var::RANK, index.to_string()),
        (var::WORLD, count.to_string()),
    ]);
    Ok(Contract::detect_with(&vars, settings)?)
}

/// Forms the supervisors' communicator. Also returns the value of [`Nodes::own_hosts`].
fn join_supervisors(
    exchange: &mut dyn Exchange,
    options: Options,
    settings: &Settings,
) -> Result<(Communicator, Vec<String>), Error> {
    let supervisors =
        Communicator::join(exchange, options.backend(Backend::Tcp)).map_err(Error::nodes)?;
    if supervisors.local_size() == supervisors.size() {
        return Ok((supervisors, Vec::new()));
    }
    let interfaces = Interfaces::read().map_err(Error::io("list the interfaces"))?;
    let addresses = interfaces.offer(settings.interface.as_deref(), exchange.local_ip());
    let mut hosts = Vec::from_iter(addresses.map_err(Error::config)?.iter().map(IpAddr::to_string));
    let named = match &settings.rendezvous {
        Some(Rendezvous::Tcp(place)) if !place.is_loopback() => Some(place.host.clone()),
        _ => None,
    };
    hosts.extend(named.filter(|named| !hosts.contains(named)));
    Ok((supervisors, hosts))
}
