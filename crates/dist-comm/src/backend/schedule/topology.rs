//! Divides a communicator's ranks into *subgroups* that are near each other, and works out which
//! parts of a reduction each subgroup can do alone.

use std::collections::HashMap;

use crate::reduce::left_subtree;

/// Beyond this many ranks, subgroups are formed even if the hosts give none. That keeps each rank's
/// number of links near 2√N.
const MAX_DIRECT_PEERS: usize = 32;

pub(super) struct Topology {
    /// Whether there are several hosts, and some of them have several ranks.
    pub is_hierarchical: bool,
    /// Whether only neighbours in rank order have fast links.
    pub is_cabled_ring: bool,
    /// The ranks of each host if the topology is hierarchical, and otherwise runs of consecutive
    /// ranks.
    pub subgroups: Vec<Vec<usize>>,
    /// Each rank's subgroup, and its index there.
    pub coords: Vec<(usize, usize)>,
    /// An order of the ranks that visits each host once, and each rank's position in it.
    pub ring: Vec<usize>,
    pub ring_positions: Vec<usize>,
    /// How the subgroups' results combine in the tree order, and when any order will do.
    pub tree: ReductionPlan,
    pub any_order: ReductionPlan,
}

/// A reduction as a postfix program whose operands are subtrees.
#[derive(Default)]
pub(super) struct ReductionPlan {
    pub subtrees: Vec<Subtree>,
    pub program: Vec<Instruction>,
}

/// Ranks of one subgroup whose values can be reduced without any other rank's.
pub(super) struct Subtree {
    pub subgroup: usize,
    pub ranks: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Instruction {
    /// Pushes the value of the next subtree.
    Push,
    /// Replaces the top two values with their reduction.
    Combine,
}

impl Topology {
    /// `hosts` has an equal value for the ranks of one host.
    pub(super) fn new(hosts: &[u64]) -> Self {
        let size = hosts.len();
        let (mut subgroups, mut known) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (rank, host) in hosts.iter().enumerate() {
            let subgroup = *known.entry(host).or_insert(subgroups.len());
            subgroups.resize_with(known.len(), Vec::new);
            subgroups[subgroup].push(rank);
        }
        let is_hierarchical = 1 < subgroups.len() && subgroups.len() < size;
        if !is_hierarchical {
            let run = if size <= MAX_DIRECT_PEERS { 1 } else { size.isqrt().next_power_of_two() };
            // The smallest subgroup limits how many ranks share the work, so the last one takes the
            // remainder rather than leaving a short one.
            let runs = size / run;
            let end = |index| if index + 1 == runs { size } else { (index + 1) * run };
            subgroups = (0..runs).map(|index| (index * run..end(index)).collect()).collect();
        }

        let ring = subgroups.concat();
        let (mut coords, mut ring_positions) = (vec![(0, 0); size], vec![0; size]);
        for (subgroup, ranks) in subgroups.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(index, &rank)| coords[rank] = (subgroup, index));
        }
        ring.iter().enumerate().for_each(|(position, &rank)| ring_positions[rank] = position);

        let (mut tree, mut any_order) = (ReductionPlan::default(), ReductionPlan::default());
        tree.add_subtree(0, size, &coords);
        for (subgroup, ranks) in subgroups.iter().enumerate() {
            any_order.push(subgroup, ranks.clone());
            any_order.program.extend((subgroup > 0).then_some(Instruction::Combine));
        }
        Self {
            is_hierarchical,
            is_cabled_ring: false,
            subgroups,
            coords,
            ring,
            ring_positions,
            tree,
            any_order,
        }
    }

    /// A ring of two or more ranks, in which only neighbours are cabled to each other.
    pub(super) fn cabled_ring(size: usize) -> Self {
        Self { is_cabled_ring: true, ..Self::new(&vec![0; size]) }
    }

    pub(super) fn size(&self) -> usize {
        self.coords.len()
    }

    /// The rank `steps` after `rank` on the ring. `steps` counts modulo the size.
    pub(super) fn along_ring(&self, rank: usize, steps: usize) -> usize {
        self.ring[(self.ring_positions[rank] + steps) % self.size()]
    }
}

impl ReductionPlan {
    fn push(&mut self, subgroup: usize, ranks: Vec<usize>) {
        self.subtrees.push(Subtree { subgroup, ranks });
        self.program.push(Instruction::Push);
    }

    /// Adds the pairwise tree over `len` ranks from `first` on, cut into the largest subtrees that
    /// each lie within one subgroup.
    fn add_subtree(&mut self, first: usize, len: usize, coords: &[(usize, usize)]) {
        let subgroup = coords[first].0;
        if coords[first..first + len].iter().all(|coord| coord.0 == subgroup) {
            return self.push(subgroup, (first..first + len).collect());
        }
        let left = left_subtree(len);
        self.add_subtree(first, left, coords);
        self.add_subtree(first + left, len - left, coords);
        self.program.push(Instruction::Combine);
    }
}
