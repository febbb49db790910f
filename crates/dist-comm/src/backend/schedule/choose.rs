//! Picks the algorithm for a collective, from facts that all ranks share, so that all pick alike.

use super::algorithms::chain::Chain;
use super::algorithms::striped::Striped;
use super::algorithms::{doubling, halving, movement, ring, scan};
use super::step::Schedule;
use super::topology::Topology;
use crate::backend::Parts;
use crate::reduce::Reducer;

/// The usual length of a transfer: short enough to be reduced while it is still in cache, and long
/// enough to pay for its system calls.
const CHUNK: usize = 256 << 10;
/// The fixed cost of a message, as the number of bytes that take as long to send.
const MESSAGE_COST: usize = 32 << 10;
/// About the most scratch that one block may need.
const BLOCK_SCRATCH: usize = 4 << 20;
/// An all-gather along the ring needs two links for each rank rather than one to each host, but it
/// also carries each part back into the host that it came from. With more hosts than this, that
/// waste is a small share of the traffic, and the ring wins.
const FEW_HOSTS: usize = 8;

/// What an algorithm must know of a reduction.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub element_size: usize,
    /// Whether partial results fit in the user's buffer.
    pub fits_in_place: bool,
    pub is_order_free: bool,
    pub is_ascending: bool,
}

/// All lengths are in bytes. `chunk` and `message_cost` are fields so that the simulator can scale
/// them down, and reach every algorithm with a few elements.
pub(super) struct Chooser<'a> {
    pub topology: &'a Topology,
    pub chunk: usize,
    pub message_cost: usize,
}

impl Reduction {
    pub(super) fn of(reducer: &Reducer<'_>) -> Self {
        let element_size = reducer.raw_size();
        Self {
            element_size,
            fits_in_place: reducer.partial_size() == element_size,
            is_order_free: reducer.is_order_free(),
            is_ascending: reducer.is_ascending(),
        }
    }

    fn elements(&self, bytes: usize) -> usize {
        (bytes / self.element_size).max(1)
    }
}

impl<'a> Chooser<'a> {
    pub(super) fn new(topology: &'a Topology) -> Self {
        Self { topology, chunk: CHUNK, message_cost: MESSAGE_COST }
    }

    fn size(&self) -> usize {
        self.topology.size()
    }

    /// The height of the pairwise tree.
    fn levels(&self) -> usize {
        self.size().next_power_of_two().ilog2() as usize
    }

    pub(super) fn barrier(&self) -> Schedule<'a> {
        movement::disseminate(self.size(), 0, 0)
    }

    pub(super) fn reduce(
        &self,
        len: usize,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Schedule<'a> {
        let (size, levels) = (self.size(), self.levels());
        let (count, chunk) = (len / reduction.element_size, reduction.elements(self.chunk));
        // Recursive doubling takes half the rounds of the other algorithms, but sends more: the
        // whole buffer at each level, against 2(N-1)/N of it in all. Between hosts it also sends a
        // copy for each rank, where the others send one for each host.
        let extra_bytes = match self.topology.is_hierarchical {
            true => len * 2 * levels,
            false => len * levels - len * 2 * (size - 1) / size,
        };
        if let Some(chain) = self.chain(len, reduction) {
            match root {
                None if reduction.is_order_free && reduction.fits_in_place => {
                    ring::all_reduce(size, count, chunk)
                }
                _ => chain.reduce(count, root),
            }
        } else if extra_bytes <= levels * self.message_cost && (root.is_none() || len <= self.chunk)
        {
            doubling::reduce(size, count, chunk, root)
        } else if self.topology.is_hierarchical || root.is_some() || !reduction.fits_in_place {
            self.striped(reduction).reduce(count, root)
        } else if reduction.is_order_free && len >= 2 * size * self.message_cost {
            ring::all_reduce(size, count, chunk)
        } else if size.is_power_of_two() {
            let block_bytes = (self.chunk * size / 2).min(BLOCK_SCRATCH);
            halving::all_reduce(size, count, reduction.elements(block_bytes))
        } else {
            self.striped(reduction).reduce(count, root)
        }
    }

    pub(super) fn reduce_scatter(&self, parts: &'a Parts, reduction: Reduction) -> Schedule<'a> {
        match self.chain(parts.longest(), reduction) {
            Some(chain) => chain.reduce_scatter(parts, reduction.element_size),
            None => self.striped(reduction).reduce_scatter(parts, reduction.element_size),
        }
    }

    /// Whether a message of `len` bytes is long enough that hopping along the ring's cables beats
    /// going straight to its receiver over TCP.
    fn prefers_neighbours(&self, len: usize) -> bool {
        self.topology.is_cabled_ring && len >= self.message_cost
    }

    fn chain(&self, len: usize, reduction: Reduction) -> Option<Chain> {
        // A chain keeps two blocks for each rank in progress, each with its own scratch, so they are
        // short.
        let size = self.size();
        let chunk = reduction.elements((self.chunk / 4).min(BLOCK_SCRATCH / (4 * size)));
        // Every other algorithm follows the tree, which is the ascending fold only on up to three ranks.
        let is_needed = reduction.is_ascending && size > 3;
        let is_ascending = reduction.is_ascending || reduction.is_order_free;
        (is_needed || self.prefers_neighbours(len)).then_some(Chain { size, chunk, is_ascending })
    }

    fn striped(&self, reduction: Reduction) -> Striped<'a> {
        let topology = self.topology;
        // A local leader holds each of its subgroup's operands for one stripe of every subgroup,
        // and as many partial results.
        let largest = topology.subgroups.iter().map(Vec::len).max().unwrap_or(1);
        let stripes_held = 2 * topology.subgroups.len() * largest;
        let stripe_len = reduction.elements(self.chunk.min(BLOCK_SCRATCH / stripes_held));
        let plan = if reduction.is_order_free { &topology.any_order } else { &topology.tree };
        Striped { topology, plan, stripe_len }
    }

    pub(super) fn scan(&self, len: usize, reduction: Reduction, inclusive: bool) -> Schedule<'a> {
        if let Some(chain) = self.chain(len, reduction) {
            return chain.scan(len / reduction.element_size, inclusive);
        }
        // Each level needs three spans of scratch, whose partial results may be twice as wide as
        // the elements.
        let chunk = reduction.elements(self.chunk.min(BLOCK_SCRATCH / (6 * self.levels().max(1))));
        scan::scan(self.size(), len / reduction.element_size, chunk, inclusive)
    }

    pub(super) fn broadcast(&self, len: usize, root: usize) -> Schedule<'a> {
        let (size, levels) = (self.size(), self.levels());
        let chunk = (len / size).clamp(self.message_cost.min(self.chunk), self.chunk);
        // In a binomial tree the root sends the buffer once at each level. In a chain every rank
        // sends it only once, but the pipeline takes one chunk for each rank to fill.
        if len * levels.saturating_sub(1) <= size * (chunk + self.message_cost)
            && !self.prefers_neighbours(len)
        {
            movement::disseminate(size, len, root)
        } else {
            movement::broadcast(self.topology, len, chunk, root)
        }
    }

    /// `is_in_place` concerns this rank alone, and changes none of the transfers.
    pub(super) fn all_gather(&self, parts: &'a Parts, is_in_place: bool) -> Schedule<'a> {
        let topology = self.topology;
        let is_flat = !(topology.is_hierarchical || topology.is_cabled_ring);
        if is_flat || parts.longest() < self.message_cost {
            movement::all_gather_doubling(self.size(), parts, is_in_place)
        } else if topology.is_cabled_ring || topology.subgroups.len() > FEW_HOSTS {
            movement::all_gather_ring(topology, parts, self.chunk, is_in_place)
        } else {
            let (plan, stripe_len) = (&topology.any_order, self.chunk);
            Striped { topology, plan, stripe_len }.all_gather(parts, is_in_place)
        }
    }

    pub(super) fn exchange(&self, sends: &'a Parts, receives: &'a Parts) -> Schedule<'a> {
        movement::exchange(self.size(), sends, receives)
    }
}
