//! Picks the algorithm for a collective, from facts that every rank shares.

use super::algorithms::relay::Relay;
use super::algorithms::striped::Striped;
use super::algorithms::{doubling, halving, movement, ring, scan};
use super::step::Schedule;
use super::topology::Topology;
use crate::backend::Parts;
use crate::reduce::Reducer;

/// A chunk is folded while it is still in cache, yet is long enough to pay for its system calls.
const CHUNK: usize = 256 << 10;
/// A message costs about as much as this many more bytes in one.
const MESSAGE_COST: usize = 32 << 10;
/// About the most scratch that one block may need.
const BLOCK_SCRATCH: usize = 4 << 20;
/// An all-gather along the ring brings parts back into their own host. Past this many hosts that is a
/// small share of the traffic, and two links are better than one for each host.
const FEW_HOSTS: usize = 8;

/// What an algorithm must know of a reduction.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub element_size: usize,
    /// Whether partial results fit in the user's buffer.
    pub folds_in_place: bool,
    pub is_order_free: bool,
}

/// Lengths are in bytes. `chunk` lets the simulator make many blocks of few elements.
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
            folds_in_place: reducer.partial_size() == element_size,
            is_order_free: reducer.is_order_free(),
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

    fn levels(&self) -> usize {
        self.size().next_power_of_two().ilog2() as usize
    }

    pub(super) fn agreement(&self) -> Schedule<'a> {
        movement::disseminate(self.size(), 0, 0)
    }

    pub(super) fn reduce(
        &self,
        len: usize,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Schedule<'a> {
        let (size, levels, is_mixed) = (self.size(), self.levels(), self.topology.is_mixed);
        let (count, chunk) = (len / reduction.element_size, reduction.elements(self.chunk));
        // Doubling sends the buffer once a level. The others send 2(N-1)/N of it, in twice the rounds.
        // Between hosts it sends a copy for each rank, where the others send one for each host.
        let extra_bytes =
            if is_mixed { len * 2 * levels } else { len * levels - len * 2 * (size - 1) / size };
        if let Some(relay) = self.relay(len, reduction) {
            match root {
                None if reduction.is_order_free && reduction.folds_in_place => {
                    ring::all_reduce(size, count, chunk)
                }
                _ => relay.reduce(count, root),
            }
        } else if extra_bytes <= levels * self.message_cost && (root.is_none() || len <= self.chunk)
        {
            doubling::reduce(size, count, chunk, root)
        } else if is_mixed || root.is_some() || !reduction.folds_in_place {
            self.striped(reduction).reduce(count, root)
        } else if reduction.is_order_free && len >= 2 * size * self.message_cost {
            ring::all_reduce(size, count, chunk)
        } else if size.is_power_of_two() {
            halving::all_reduce(
                size,
                count,
                reduction.elements((self.chunk * size / 2).min(BLOCK_SCRATCH)),
            )
        } else {
            self.striped(reduction).reduce(count, root)
        }
    }

    pub(super) fn reduce_scatter(&self, parts: &'a Parts, reduction: Reduction) -> Schedule<'a> {
        match self.relay(parts.longest(), reduction) {
            Some(relay) => relay.reduce_scatter(parts, reduction.element_size),
            None => self.striped(reduction).reduce_scatter(parts, reduction.element_size),
        }
    }

    /// Whether a message of `len` bytes had better go from cable to cable than straight over TCP.
    fn keeps_to_cables(&self, len: usize) -> bool {
        self.topology.is_cabled_ring && len >= self.message_cost
    }

    fn relay(&self, len: usize, reduction: Reduction) -> Option<Relay> {
        // Many blocks are under way, so they are short.
        let (chunk, is_order_free) = (reduction.elements(self.chunk / 4), reduction.is_order_free);
        self.keeps_to_cables(len).then_some(Relay { size: self.size(), chunk, is_order_free })
    }

    fn striped(&self, reduction: Reduction) -> Striped<'a> {
        let topology = self.topology;
        // An agent holds its group's operands for every group's stripe, and as many partial results.
        let stripes_held =
            2 * topology.groups.len() * topology.groups.iter().map(Vec::len).max().unwrap_or(1);
        let recipe = if reduction.is_order_free { &topology.free } else { &topology.tree };
        Striped {
            topology,
            recipe,
            stripe_len: reduction.elements(self.chunk.min(BLOCK_SCRATCH / stripes_held)),
        }
    }

    pub(super) fn scan(
        &self,
        len: usize,
        reduction: Reduction,
        is_inclusive: bool,
    ) -> Schedule<'a> {
        if let Some(relay) = self.relay(len, reduction) {
            return relay.scan(len / reduction.element_size, is_inclusive);
        }
        // Each level holds three spans, which may be twice as wide.
        let chunk = reduction.elements(self.chunk.min(BLOCK_SCRATCH / (6 * self.levels().max(1))));
        scan::scan(self.size(), len / reduction.element_size, chunk, is_inclusive)
    }

    pub(super) fn broadcast(&self, len: usize, root: usize) -> Schedule<'a> {
        let (size, levels) = (self.size(), self.levels());
        let chunk = (len / size).clamp(self.message_cost.min(self.chunk), self.chunk);
        // A tree's root sends the buffer once a level. A chain sends it once, but takes a while to fill.
        if len * levels.saturating_sub(1) <= size * (chunk + self.message_cost)
            && !self.keeps_to_cables(len)
        {
            movement::disseminate(size, len, root)
        } else {
            movement::chain(self.topology, len, chunk, root)
        }
    }

    pub(super) fn all_gather(&self, parts: &'a Parts) -> Schedule<'a> {
        let topology = self.topology;
        if !(topology.is_mixed || topology.is_cabled_ring) || parts.longest() < self.message_cost {
            movement::all_gather_doubling(self.size(), parts)
        } else if topology.is_cabled_ring || topology.groups.len() > FEW_HOSTS {
            movement::all_gather_ring(topology, parts, self.chunk)
        } else {
            Striped { topology, recipe: &topology.free, stripe_len: self.chunk }.all_gather(parts)
        }
    }

    pub(super) fn exchange(&self, sends: &'a Parts, receives: &'a Parts) -> Schedule<'a> {
        movement::exchange(self.size(), sends, receives)
    }
}
