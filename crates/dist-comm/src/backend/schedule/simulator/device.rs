//! The GPUs' exchange plan on the simulated network. Host memory stands in for each GPU's.

use std::cell::RefCell;
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::executor::{Port, Region};
use super::properties::tree;
use super::{Network, Program, SimulatedPort, drive, mix};
use crate::device::plan::{ALIGNMENT, Operation, Planner, Rows, Step, Transfer};
use crate::progress::until;

const WORD: u64 = 8;

#[derive(Clone, Copy, Debug)]
enum Kind {
    AllReduce,
    Reduce { root: usize },
    ReduceScatter,
}

/// One rank's buffers. A step may touch nothing else.
struct Memory([Range<u64>; 3]);

impl Memory {
    fn region(&self, address: u64, bytes: u64) -> Region {
        let holds = |buffer: &Range<u64>| buffer.start <= address && address + bytes <= buffer.end;
        assert!(self.0.iter().any(holds), "a step is out of bounds");
        assert!(address.is_multiple_of(WORD) && bytes.is_multiple_of(WORD), "an element is cut");
        Region { ptr: address as *mut u8, len: bytes as usize }
    }

    fn fold(&self, rows: Rows, out: u64) {
        let row = |index: usize| match rows.own {
            Some((own, address)) if own == index => address,
            _ => rows.first + index as u64 * rows.stride,
        };
        for offset in (0..rows.bytes).step_by(WORD as usize) {
            let word = |address: u64| self.region(address + offset, WORD).ptr.cast::<u64>();
            // SAFETY: `region` checked each word, and this rank has no transfer under way.
            unsafe {
                let column = (0..rows.count).map(|index| word(row(index)).read());
                word(out).write(tree(column.collect(), mix));
            }
        }
    }
}

/// Runs the steps as a stream would: each to its end before the next. Returns the bytes sent.
async fn follow(
    mut port: SimulatedPort<'_>,
    size: usize,
    memory: Memory,
    steps: Vec<Step>,
) -> usize {
    let (rank, mut sent) = (port.rank, 0);
    for step in steps {
        let transfers = match step {
            Step::Fold { rows, out } => {
                memory.fold(rows, out);
                continue;
            }
            Step::Nccl(Operation::Exchange(transfers)) => transfers,
            Step::Nccl(Operation::AllGather { input, output, bytes }) => {
                let part = |rank: usize| output + rank as u64 * bytes;
                let (from, into) = (memory.region(input, bytes), memory.region(part(rank), bytes));
                // SAFETY: `region` checked both.
                unsafe { std::ptr::copy(from.ptr, into.ptr, from.len) };
                let both = |peer| {
                    let ends = [(true, input), (false, part(peer))];
                    ends.map(|(is_send, address)| Transfer { peer, is_send, address, bytes })
                };
                (0..size).filter(|&peer| peer != rank && bytes > 0).flat_map(both).collect()
            }
            Step::Nccl(other) => panic!("{other:?} is no part of a plan"),
        };
        let post = |Transfer { peer, is_send, address, bytes }| {
            sent += if is_send { bytes as usize } else { 0 };
            // SAFETY: the buffers outlive the run, and this rank only waits until the transfer is over.
            unsafe { port.post(peer, !is_send, memory.region(address, bytes)) }
        };
        let mut marks: Vec<_> = transfers.into_iter().map(post).collect();
        until(|| {
            marks.retain(|mark| port.network.borrow_mut().over.remove(mark).is_none());
            marks.is_empty().then_some(())
        })
        .await;
    }
    sent
}

/// Checks every rank's buffers afterwards, and returns the most bytes that any sent.
fn check(kind: Kind, size: usize, count: usize, scratch_words: usize, seed: u64) -> usize {
    let len = if let Kind::ReduceScatter = kind { count * size } else { count };
    let input =
        |rank: usize| -> Vec<_> { (0..len).map(|at| mix(rank as u64, at as u64)).collect() };
    let mut buffers: Vec<_> =
        (0..size).map(|rank| [input(rank), vec![0; count], vec![0; scratch_words]]).collect();
    let network = RefCell::new(Network::default());
    let start = |(rank, buffers): (usize, &mut [Vec<u64>; 3])| {
        let spans = buffers.each_mut().map(|buffer| buffer.as_mut_ptr_range());
        let memory = Memory(spans.map(|span| span.start as u64..span.end as u64));
        let [data, output, scratch] = memory.0.each_ref().map(|span| span.start);
        let planner = Planner { rank, size, scratch, scratch_bytes: scratch_words as u64 * WORD };
        let bytes = count as u64 * WORD;
        let steps = match kind {
            Kind::AllReduce => planner.all_reduce(data, bytes).collect(),
            Kind::Reduce { root } => planner.reduce(data, bytes, root).collect(),
            Kind::ReduceScatter => planner.reduce_scatter(data, output, bytes).collect(),
        };
        let port = SimulatedPort { network: &network, rank, round: 0 };
        Some(Box::pin(follow(port, size, memory, steps)) as Program<'_>)
    };
    let run = drive(&network, buffers.iter_mut().enumerate().map(start).collect(), Some(seed));
    assert_eq!(run.finished, size, "a deadlock");

    let column = |at| (0..size).map(|rank| mix(rank as u64, at as u64)).collect();
    let expected: Vec<_> = (0..len).map(|at| tree(column(at), mix)).collect();
    for (rank, [data, output, _]) in buffers.iter().enumerate() {
        match kind {
            Kind::AllReduce => assert!(*data == expected),
            Kind::Reduce { root } if root == rank => assert!(*data == expected),
            Kind::Reduce { .. } => assert!(*data == input(rank)),
            Kind::ReduceScatter => {
                assert!(*data == input(rank) && *output == expected[rank * count..][..count]);
            }
        }
    }
    run.rounds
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
