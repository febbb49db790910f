//! Runs every rank's plan on one thread, with vectors in place of device memory.
//!
//! A rank runs its steps as a stream does, each to its end before the next. The simulated network
//! buffers nothing: a transfer happens at a random moment after both its ends are posted. So a plan
//! that needs buffering deadlocks here.

use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ALIGNMENT, Operation, Planner, Rows, Step, Transfer};

const WORD: u64 = 8;
/// The device addresses of a rank's three buffers are multiples of this.
const SPACING: u64 = 1 << 32;
const DATA: u64 = SPACING;
const OUTPUT: u64 = 2 * SPACING;
const SCRATCH: u64 = 3 * SPACING;

#[derive(Clone, Copy, Debug)]
enum Kind {
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
}

struct Rank {
    /// The data, the output and the scratch. A step may touch nothing else.
    buffers: [Vec<u64>; 3],
    steps: VecDeque<Step>,
    /// How many transfers of the current step are unfinished.
    in_flight: usize,
    bytes_sent: usize,
}

impl Rank {
    /// Panics unless the range is whole elements of one buffer.
    fn words(&mut self, address: u64, bytes: u64) -> &mut [u64] {
        assert!(address.is_multiple_of(WORD) && bytes.is_multiple_of(WORD), "an element is cut");
        let buffer = &mut self.buffers[(address / SPACING) as usize - 1];
        &mut buffer[(address % SPACING / WORD) as usize..][..(bytes / WORD) as usize]
    }

    fn reduce(&mut self, rows: Rows, out: u64) {
        let row = |index: usize| match rows.own {
            Some((own, address)) if own == index => address,
            _ => rows.first + index as u64 * rows.stride,
        };
        for offset in (0..rows.bytes).step_by(WORD as usize) {
            let result = tree((0..rows.count).map(|r| self.words(row(r) + offset, WORD)[0]));
            self.words(out + offset, WORD)[0] = result;
        }
    }

    /// Does the local part of `step`, and returns the transfers that it posts.
    fn start(&mut self, step: Step, rank: usize, size: usize) -> Vec<Transfer> {
        match step {
            Step::Reduce { rows, out } => {
                self.reduce(rows, out);
                Vec::new()
            }
            Step::Nccl(Operation::Exchange(transfers)) => transfers,
            Step::Nccl(Operation::AllGather { input, output, bytes }) => {
                let part = |rank: usize| output + rank as u64 * bytes;
                let own = self.words(input, bytes).to_vec();
                self.words(part(rank), bytes).copy_from_slice(&own);
                let pair =
                    |peer| Transfer::pair(peer, input..input + bytes, part(peer)..part(peer + 1));
                (0..size).filter(|&peer| peer != rank && bytes > 0).flat_map(pair).collect()
            }
            Step::Nccl(other) => panic!("{other:?} is no part of a plan"),
        }
    }
}

/// Runs all ranks until nothing more can happen.
fn simulate(ranks: &mut [Rank], mut random: u64) {
    let size = ranks.len();
    // The posted receives and sends of each sender and receiver.
    let mut posted = HashMap::<(usize, usize), [VecDeque<Transfer>; 2]>::new();
    // A sender and a receiver, once for each transfer that has both its ends posted.
    let mut matched = Vec::new();
    loop {
        for (index, rank) in ranks.iter_mut().enumerate() {
            while rank.in_flight == 0
                && let Some(step) = rank.steps.pop_front()
            {
                for end in rank.start(step, index, size) {
                    assert!(end.peer != index && end.bytes > 0);
                    let pair = if end.is_send { (index, end.peer) } else { (end.peer, index) };
                    let (queues, side) = (posted.entry(pair).or_default(), end.is_send as usize);
                    queues[side].push_back(end);
                    matched.extend((queues[side].len() <= queues[1 - side].len()).then_some(pair));
                    rank.in_flight += 1;
                }
            }
        }
        if matched.is_empty() {
            return;
        }
        random = mix(random, 1);
        let (from, to) = matched.swap_remove(random as usize % matched.len());
        let queues = posted.get_mut(&(from, to)).unwrap();
        let [receive, send] = queues.each_mut().map(|queue| queue.pop_front().unwrap());
        assert_eq!(send.bytes, receive.bytes, "the ends differ, from rank {from} to rank {to}");
        let data = ranks[from].words(send.address, send.bytes).to_vec();
        ranks[to].words(receive.address, receive.bytes).copy_from_slice(&data);
        ranks[from].bytes_sent += send.bytes as usize;
        ranks[from].in_flight -= 1;
        ranks[to].in_flight -= 1;
    }
}

/// An operator that is neither commutative nor associative, so its result shows a tree's shape.
fn mix(left: u64, right: u64) -> u64 {
    let mixed = (left.rotate_left(23) ^ right)
        .wrapping_add(0x9e37_79b9_7f4a_7c15)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ mixed >> 29
}

/// The pairwise tree of [`mix`].
fn tree(leaves: impl Iterator<Item = u64>) -> u64 {
    let mut level: Vec<_> = leaves.collect();
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| pair.iter().copied().reduce(mix).unwrap()).collect();
    }
    level[0]
}

/// Checks every rank's buffers afterwards, and returns the most bytes that any rank sent.
fn check(kind: Kind, size: usize, count: usize, scratch_words: usize, seed: u64) -> usize {
    let len = if let Kind::ReduceScatter = kind { count * size } else { count };
    let element = |rank: usize, at: usize| mix(rank as u64, at as u64);
    let input = |rank| (0..len).map(|at| element(rank, at)).collect::<Vec<_>>();
    let (bytes, scratch_bytes) = (count as u64 * WORD, scratch_words as u64 * WORD);
    let new_rank = |rank| {
        let planner = Planner { rank, size, scratch: SCRATCH, scratch_bytes };
        let steps = match kind {
            Kind::AllReduce => planner.all_reduce(DATA, bytes).collect(),
            Kind::Reduce { root } => planner.reduce(DATA, bytes, root).collect(),
            Kind::ReduceScatter => planner.reduce_scatter(DATA, OUTPUT, bytes).collect(),
        };
        let buffers = [input(rank), vec![0; count], vec![0; scratch_words]];
        Rank { buffers, steps, in_flight: 0, bytes_sent: 0 }
    };
    let mut ranks: Vec<_> = (0..size).map(new_rank).collect();
    simulate(&mut ranks, seed);
    assert!(ranks.iter().all(|rank| rank.in_flight == 0 && rank.steps.is_empty()), "a deadlock");

    let expected: Vec<_> = (0..len).map(|at| tree((0..size).map(|r| element(r, at)))).collect();
    for (rank, Rank { buffers: [data, output, _], .. }) in ranks.iter().enumerate() {
        match kind {
            Kind::AllReduce => assert!(*data == expected),
            Kind::Reduce { root } if root == rank => assert!(*data == expected),
            Kind::Reduce { .. } => assert!(*data == input(rank)),
            Kind::ReduceScatter => {
                assert!(*data == input(rank) && *output == expected[rank * count..][..count]);
            }
        }
    }
    ranks.iter().map(|rank| rank.bytes_sent).max().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn plans_make_the_tree_within_their_scratch(
        size in prop_oneof![4 => 1..=9usize, 1 => 10..=33usize],
        count in prop_oneof![0..20usize, 0..700usize, (1..40usize).prop_map(|lines| 16 * lines)],
        spare_words in prop_oneof![Just(0usize), 0..2000usize],
        seed: u64,
    ) {
        let scratch_words = (ALIGNMENT / WORD) as usize * size + spare_words;
        check(Kind::AllReduce, size, count, scratch_words, seed);
        check(Kind::Reduce { root: seed as usize % size }, size, count, scratch_words, seed);
        check(Kind::ReduceScatter, size, count / 4, scratch_words, seed);
    }
}

#[test]
fn a_large_all_reduce_sends_what_a_ring_would() {
    for size in [2, 3, 8] {
        let count = 1024 * size;
        let ring = 2 * (size - 1) * 1024 * WORD as usize;
        assert_eq!(check(Kind::AllReduce, size, count, 256 * size, 1), ring);
    }
}
