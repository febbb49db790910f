//! Which ranks are near each other, and what that lets them fold among themselves.

use std::collections::HashMap;

use crate::reduce::left_subtree;

/// Beyond this many ranks, even a flat world works in two levels, to keep a rank's links near 2√N.
const MOST_DIRECT_PEERS: usize = 32;

pub(super) struct Topology {
    /// Whether some hosts have several ranks, and there are several hosts.
    pub is_mixed: bool,
    /// Whether only neighbours in rank order have fast links.
    pub is_cabled_ring: bool,
    /// Ranks that fold together before anything goes further: hosts, or else runs of ranks.
    pub groups: Vec<Vec<usize>>,
    /// Each rank's group, and its index there.
    pub places: Vec<(usize, usize)>,
    /// An order of the ranks that visits each host once, and each rank's position in it.
    pub ring: Vec<usize>,
    pub ring_positions: Vec<usize>,
    /// How groups' results combine in the tree order, and in any order.
    pub tree: Recipe,
    pub free: Recipe,
}

/// A reduction as a postfix program over pieces, each of which one group can fold alone.
#[derive(Default)]
pub(super) struct Recipe {
    pub pieces: Vec<Piece>,
    pub program: Vec<Instruction>,
}

pub(super) struct Piece {
    pub group: usize,
    pub ranks: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Instruction {
    /// Takes the next piece.
    Push,
    Combine,
}

impl Topology {
    /// `hosts` has an equal value for the ranks of one host.
    pub(super) fn new(hosts: &[u64]) -> Self {
        let size = hosts.len();
        let (mut groups, mut known) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (rank, host) in hosts.iter().enumerate() {
            let group = *known.entry(host).or_insert(groups.len());
            groups.resize_with(known.len(), Vec::new);
            groups[group].push(rank);
        }
        let is_mixed = 1 < groups.len() && groups.len() < size;
        if !is_mixed {
            let run = if size <= MOST_DIRECT_PEERS { 1 } else { size.isqrt().next_power_of_two() };
            // The last run takes the remainder, since the smallest group sets how many ranks share the work.
            let runs = size / run;
            groups = (0..runs)
                .map(|index| {
                    (index * run..if index + 1 == runs { size } else { (index + 1) * run })
                        .collect()
                })
                .collect();
        }

        let ring = groups.concat();
        let (mut places, mut ring_positions) = (vec![(0, 0); size], vec![0; size]);
        for (group, ranks) in groups.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(index, &rank)| places[rank] = (group, index));
        }
        ring.iter().enumerate().for_each(|(position, &rank)| ring_positions[rank] = position);

        let (mut tree, mut free) = (Recipe::default(), Recipe::default());
        tree.add_subtree(0, size, &places);
        for (group, ranks) in groups.iter().enumerate() {
            free.push(group, ranks.clone());
            free.program.extend((group > 0).then_some(Instruction::Combine));
        }
        Self { is_mixed, is_cabled_ring: false, groups, places, ring, ring_positions, tree, free }
    }

    /// Two ranks or more.
    pub(super) fn cabled_ring(size: usize) -> Self {
        Self { is_cabled_ring: true, ..Self::new(&vec![0; size]) }
    }

    pub(super) fn size(&self) -> usize {
        self.places.len()
    }

    /// The rank `steps` after `rank` on the ring. `steps` counts modulo the size.
    pub(super) fn along_ring(&self, rank: usize, steps: usize) -> usize {
        self.ring[(self.ring_positions[rank] + steps) % self.size()]
    }
}

impl Recipe {
    fn push(&mut self, group: usize, ranks: Vec<usize>) {
        self.pieces.push(Piece { group, ranks });
        self.program.push(Instruction::Push);
    }

    /// The pieces are the largest subtrees that lie within one group.
    fn add_subtree(&mut self, first: usize, len: usize, places: &[(usize, usize)]) {
        let group = places[first].0;
        if places[first..first + len].iter().all(|place| place.0 == group) {
            return self.push(group, (first..first + len).collect());
        }
        let left = left_subtree(len);
        self.add_subtree(first, left, places);
        self.add_subtree(first + left, len - left, places);
        self.program.push(Instruction::Combine);
    }
}
