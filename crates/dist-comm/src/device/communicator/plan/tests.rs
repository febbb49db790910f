//! Runs every rank's plan on one thread, with vectors in place of device memory, and compares the
//! bits with those of the CPU's kernel on all ranks' data at once.
//!
//! The ranks take each step together, and every transfer must meet its other end in that step. So no
//! plan relies on buffering. A pipelined plan's folds run both as early and as late as they may.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::reduce::{self, Dtype, Kernel, Op, Operand};

/// The device addresses of a rank's three buffers are multiples of this.
const SPACING: u64 = 1 << 32;
const DATA: u64 = SPACING;
const OUTPUT: u64 = 2 * SPACING;
const SCRATCH: u64 = 3 * SPACING;

/// The data, the output and the scratch. A step may touch nothing else.
struct Memory([Vec<u32>; 3]);

impl Memory {
    fn at(&mut self, address: u64, bytes: u64) -> &mut [u8] {
        let buffer = bytemuck::cast_slice_mut(&mut self.0[(address / SPACING) as usize - 1]);
        &mut buffer[(address % SPACING) as usize..][..bytes as usize]
    }

    fn fold(&mut self, kernel: Kernel, Fold { rows, out, operands }: Fold) {
        let size = |is_partial| if is_partial { kernel.partial_size() } else { kernel.raw_size() };
        let count = rows.bytes as usize / kernel.raw_size();
        let span = |start: u64, is_partial| start..start + (count * size(is_partial)) as u64;
        let out = span(out, !operands.is_last);
        let read = |row: usize| {
            let start = rows.second.filter(|_| row == 1);
            let is_partial = operands.are_partial.get(row) == Some(&true);
            let from = span(start.unwrap_or(rows.first + row as u64 * rows.stride), is_partial);
            assert!(from == out || are_apart(&from, &out), "a fold's threads would race");
            (self.at(from.start, from.end - from.start).to_vec(), is_partial)
        };
        let rows: Vec<_> = (0..rows.count).map(read).collect();
        let result = reduce_on_cpu(kernel, &rows, !operands.is_last);
        self.at(out.start, out.end - out.start).copy_from_slice(&result);
    }
}

fn are_apart(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.end <= b.start || b.end <= a.start
}

/// Each row has its bytes, and whether they are partial results.
fn reduce_on_cpu(kernel: Kernel, rows: &[(Vec<u8>, bool)], partial: bool) -> Vec<u8> {
    let size = |is_partial| if is_partial { kernel.partial_size() } else { kernel.raw_size() };
    let count = rows[0].0.len() / size(rows[0].1);
    assert!(rows.iter().all(|(row, is_partial)| row.len() == count * size(*is_partial)));
    let mut result = vec![0; count * size(partial)];
    let operand = |row: usize| Operand { ptr: rows[row].0.as_ptr(), partial: rows[row].1 };
    let target = reduce::Target { ptr: result.as_mut_ptr(), copy: std::ptr::null_mut(), partial };
    // SAFETY: each row and the result is a vector of its own, with `count` elements of its width.
    unsafe { kernel.reduce(count, rows.len(), operand, target) };
    result
}

/// Carries out one step's operation of every rank.
fn exchange(memories: &mut [Memory], steps: &[Step]) {
    let mut sent = HashMap::<_, VecDeque<_>>::new();
    let mut receives = Vec::new();
    for (rank, step) in steps.iter().enumerate() {
        let transfers = match step.operation {
            Operation::Exchange(ref transfers) => transfers.clone(),
            Operation::AllGather { input, output, bytes } => {
                let part = |peer: usize| output + peer as u64 * bytes;
                let pair =
                    |peer| Transfer::pair(peer, input..input + bytes, part(peer)..part(peer + 1));
                (0..steps.len()).flat_map(pair).collect()
            }
            ref other => panic!("{other:?} is no part of a plan"),
        };
        let span = |end: &Transfer| end.address..end.address + end.bytes;
        for (index, end) in transfers.iter().enumerate() {
            if end.is_send {
                let bytes = memories[rank].at(end.address, end.bytes).to_vec();
                sent.entry((rank, end.peer)).or_default().push_back(bytes);
            } else {
                let is_alone = |(at, other)| at == index || are_apart(&span(end), &span(other));
                assert!(transfers.iter().enumerate().all(is_alone), "a receive overlaps another");
                receives.push((rank, *end));
            }
        }
    }
    for (rank, end) in receives {
        let bytes = sent.entry((end.peer, rank)).or_default().pop_front().expect("a lone receive");
        memories[rank].at(end.address, end.bytes).copy_from_slice(&bytes);
    }
    assert!(sent.values().all(VecDeque::is_empty), "a lone send");
}

#[derive(Clone, Copy, Debug)]
struct Case {
    target: Target,
    dtype: Dtype,
    size: usize,
    /// Of the output.
    bytes: u64,
    spare_scratch: u64,
}

impl Case {
    fn planner(self, rank: usize) -> Planner {
        let scratch_bytes = Planner::least_scratch(self.size) + self.spare_scratch;
        Planner { rank, size: self.size, scratch: SCRATCH, scratch_bytes }
    }

    fn plan(self, rank: usize) -> Plan {
        let Self { target, bytes, .. } = self;
        let output = if target == Target::Parts { OUTPUT } else { DATA };
        let widens = self.dtype == Dtype::Bf16;
        self.planner(rank).plan(Reduction { target, input: DATA, output, bytes, widens })
    }

    /// Checks every rank's buffers after a mean.
    fn check(self, are_folds_late: bool) {
        let Self { target, size, bytes, .. } = self;
        let kernel = Kernel::new(self.dtype, Op::Mean, size).unwrap();
        let words = bytes as usize / 4 * if target == Target::Parts { size } else { 1 };
        // As an f32 or as two bf16, each word is near enough to the others for the order to matter.
        let input = |rank: usize| -> Vec<u32> {
            let mut random = fastrand::Rng::with_seed(rank as u64);
            (0..words).map(|_| random.u32(..) & 0x8fff_8fff | 0x3000_3000).collect()
        };
        let plans: Vec<_> = (0..size).map(|rank| self.plan(rank)).collect();
        let scratch = vec![u32::MAX; self.planner(0).scratch_bytes as usize / 4];
        let memory = |rank| Memory([input(rank), vec![0; bytes as usize / 4], scratch.clone()]);
        let mut memories: Vec<_> = (0..size).map(memory).collect();

        let mut ranks: Vec<_> = plans.iter().map(Plan::steps).collect();
        let mut unfolded = VecDeque::new();
        while let Some(steps) = ranks.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            exchange(&mut memories, &steps);
            unfolded.push_back(steps);
            if unfolded.len() > usize::from(are_folds_late && plans[0].is_pipelined()) {
                fold_all(kernel, &mut memories, unfolded.pop_front().unwrap());
            }
        }
        unfolded.into_iter().for_each(|steps| fold_all(kernel, &mut memories, steps));

        let rows = (0..size).map(|rank| (bytemuck::cast_slice(&input(rank)).to_vec(), false));
        let expected = reduce_on_cpu(kernel, &rows.collect::<Vec<_>>(), false);
        let expected: Vec<u32> = bytemuck::pod_collect_to_vec(&expected);
        for (rank, Memory([data, output, _])) in memories.iter().enumerate() {
            let has_result = target == Target::All || target == Target::Root(rank);
            assert!(*data == if has_result { expected.clone() } else { input(rank) }, "{self:?}");
            if target == Target::Parts {
                assert!(*output == expected[rank * output.len()..][..output.len()], "{self:?}");
            }
        }
    }
}

fn fold_all(kernel: Kernel, memories: &mut [Memory], steps: Vec<Step>) {
    for (memory, step) in memories.iter_mut().zip(steps) {
        step.folds.into_iter().for_each(|fold| memory.fold(kernel, fold));
    }
}

fn check_all_targets(size: usize, bytes: u64, spare_scratch: u64, root: usize) {
    for target in [Target::All, Target::Root(root % size), Target::Parts] {
        let bytes = if target == Target::Parts { bytes / 4 / size as u64 * 4 } else { bytes };
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let case = Case { target, dtype, size, bytes, spare_scratch };
            [false, true].into_iter().for_each(|are_folds_late| case.check(are_folds_late));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn plans_have_the_cpus_bits_within_their_scratch(
        size in prop_oneof![4 => 1..=9usize, 1 => 10..=40usize],
        words in prop_oneof![0..20u64, 0..700u64, 0..6000u64],
        spare_words in prop_oneof![Just(0u64), 0..2000u64],
        root: usize,
    ) {
        check_all_targets(size, 4 * words, 4 * spare_words, root);
    }
}

/// Enough rounds that every copy of every area is used again.
#[test]
fn full_pipelines_have_the_cpus_bits() {
    for size in (2..=13).chain([16, 24]) {
        let bytes = 4 * Planner::least_scratch(size) + 20;
        let case = Case { target: Target::All, dtype: Dtype::F32, size, bytes, spare_scratch: 0 };
        assert!(case.plan(0).is_pipelined() && case.plan(0).rounds() > 4);
        check_all_targets(size, bytes, 0, size / 2 + 1);
    }
}

#[test]
fn the_least_scratch_is_as_documented() {
    for size in (1..=130).chain([1025, 4095]) {
        assert!(Planner::least_scratch(size) <= (8 << 10) * size as u64, "{size} ranks");
    }
}

/// So they connect no peer that forming has not, but for one in a reduce-scatter of an uneven tree.
#[test]
fn large_reductions_use_the_peers_that_were_greeted() {
    let peers = |operation: Operation| match operation {
        Operation::Exchange(transfers) => BTreeSet::from_iter(transfers.iter().map(|it| it.peer)),
        other => panic!("{other:?} may connect any peer"),
    };
    for (size, target) in (1..=20).flat_map(|size| {
        [Target::All, Target::Root(size - 1), Target::Parts].map(|target| (size, target))
    }) {
        let case = Case { target, dtype: Dtype::F32, size, bytes: 1 << 16, spare_scratch: 0 };
        for rank in 0..size {
            let greeted = peers(case.planner(rank).greeting());
            let used =
                BTreeSet::from_iter(case.plan(rank).steps().flat_map(|it| peers(it.operation)));
            let more = usize::from(target == Target::Parts && !size.is_power_of_two());
            assert!(used.difference(&greeted).count() <= more, "rank {rank}: {case:?}");
            assert!(target != Target::All || used == greeted, "rank {rank}: {case:?}");
        }
    }
}
