//! Checks every schedule against a simple model, for random sizes, host layouts, lengths and
//! delays.

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::choose::Chooser;
use super::super::topology::Topology;
use super::{mix, simulate};
use crate::backend::{Collective, Parts, Slices};
use crate::reduce::{Dtype, Kernel, Op, Order, Reducer, UserOp};

const WORD: usize = size_of::<u64>();

#[derive(Debug)]
struct Case {
    hosts: Vec<u64>,
    is_cabled_ring: bool,
    count: usize,
    /// Scaled down, so that a few elements reach every algorithm and make many blocks.
    chunk: usize,
    message_cost: usize,
    seed: u64,
}

fn cases() -> impl Strategy<Value = Case> {
    let size = prop_oneof![3 => 1..=9usize, 1 => 10..=64usize, 1 => (1..=6u32).prop_map(|level| 1 << level)];
    let hosts = (size, 1..=8u64, 0..5u8, any::<u64>()).prop_map(|(size, n, layout, seed)| {
        let host = |rank| [0, rank, rank / n, rank % n, mix(seed, rank) % n][usize::from(layout)];
        (0..size as u64).map(host).collect()
    });
    let count = prop_oneof![0..3usize, 0..40usize, 0..600usize];
    (hosts, count, 2..64usize, prop_oneof![Just(1usize), 1..500usize], any::<u64>()).prop_map(
        |(hosts, count, chunk, message_cost, seed)| Case {
            is_cabled_ring: (4..=16).contains(&Vec::len(&hosts)) && seed % 5 < 2,
            hosts,
            count,
            chunk: chunk * WORD,
            message_cost,
            seed,
        },
    )
}

fn tree<T: Copy>(mut level: Vec<T>, op: impl Fn(T, T) -> T) -> T {
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| pair.iter().copied().reduce(&op).unwrap()).collect();
    }
    level[0]
}

fn mix_reducer() -> Reducer<'static> {
    Reducer::User(UserOp::new(&mix))
}

fn parts(counts: impl Iterator<Item = usize>) -> Parts {
    Parts::of_lengths(counts.map(|count| count * WORD))
}

impl Case {
    fn size(&self) -> usize {
        self.hosts.len()
    }

    fn some_rank(&self, salt: u64) -> usize {
        mix(self.seed, salt) as usize % self.size()
    }

    fn input(&self, rank: usize, len: usize) -> Vec<u64> {
        (0..len).map(|index| mix(rank as u64, index as u64)).collect()
    }

    fn inputs(&self, len: usize) -> Vec<Vec<u64>> {
        (0..self.size()).map(|rank| self.input(rank, len)).collect()
    }

    /// The tree over the inputs of the first `ranks` ranks.
    fn expected(&self, ranks: usize, len: usize) -> Vec<u64> {
        (0..len)
            .map(|index| tree((0..ranks).map(|rank| mix(rank as u64, index as u64)).collect(), mix))
            .collect()
    }

    /// Even for half of the seeds; otherwise uneven, and often empty.
    fn count_between(&self, from: usize, to: usize) -> usize {
        let most = self.count.div_ceil(8);
        if self.seed.is_multiple_of(2) {
            most
        } else {
            mix(mix(self.seed, from as u64), to as u64) as usize % 3 * most
        }
    }

    /// Runs the collective that `work` describes, and returns each rank's output. Also checks that
    /// nobody would have returned had one rank stayed away.
    fn run<T: Clone>(
        &self,
        outputs: Vec<T>,
        work: impl for<'a> Fn(usize, &'a mut T) -> Collective<'a>,
    ) -> Vec<T> {
        let topology = match self.is_cabled_ring {
            true => Topology::cabled_ring(self.size()),
            false => Topology::new(&self.hosts),
        };
        let choose =
            Chooser { topology: &topology, chunk: self.chunk, message_cost: self.message_cost };
        let attempt = |absent| {
            let mut outputs = outputs.clone();
            let mut work: Vec<_> =
                outputs.iter_mut().enumerate().map(|(rank, output)| work(rank, output)).collect();
            let finished = simulate(&choose, &mut work, Some(self.seed), absent).finished;
            drop(work);
            (finished, outputs)
        };
        assert_eq!(attempt(Some(self.some_rank(0))).0, 0, "a rank returned before all had entered");
        let (finished, outputs) = attempt(None);
        assert_eq!(finished, self.size(), "deadlock");
        outputs
    }

    fn check_reduce(&self, root: Option<usize>) {
        let outputs = self.run(self.inputs(self.count), |_, data| Collective::Reduce {
            data: cast_slice_mut::<_, u8>(data).into(),
            reducer: mix_reducer(),
            root,
        });
        let expected = self.expected(self.size(), self.count);
        for (rank, output) in outputs.into_iter().enumerate() {
            if root.is_none_or(|root| root == rank) {
                assert_eq!(output, expected, "rank {rank}");
            } else {
                assert_eq!(output, self.input(rank, self.count), "rank {rank}");
            }
        }
    }

    fn check_scan(&self, is_inclusive: bool) {
        let outputs = self.run(self.inputs(self.count), |_, data| Collective::Scan {
            data: cast_slice_mut::<_, u8>(data).into(),
            reducer: mix_reducer(),
            is_inclusive,
        });
        for (rank, output) in outputs.into_iter().enumerate() {
            assert_eq!(
                output,
                self.expected((rank + usize::from(is_inclusive)).max(1), self.count)
            );
        }
    }

    fn check_broadcast(&self) {
        let root = self.some_rank(1);
        let outputs = self.run(self.inputs(self.count), |_, data| Collective::Broadcast {
            data: cast_slice_mut(data),
            root,
        });
        assert!(outputs.iter().all(|output| *output == self.input(root, self.count)));
    }

    fn check_all_gather(&self) {
        let counts = || (0..self.size()).map(|rank| self.count_between(rank, 0));
        let all: Vec<_> =
            counts().enumerate().flat_map(|(rank, count)| self.input(rank, count)).collect();
        let parts = parts(counts());
        let buffers = counts().enumerate().map(|(rank, count)| {
            let (mut input, mut output) = (self.input(rank, count), vec![0u64; all.len()]);
            if (rank + self.size()).is_multiple_of(3) {
                // This rank gathers in place.
                output[parts.elements(rank, WORD)].copy_from_slice(&std::mem::take(&mut input));
            }
            (input, output)
        });
        let buffers = buffers.collect();
        let outputs = self.run(buffers, |_, (input, output)| Collective::AllGather {
            input: cast_slice(input),
            output: Slices::One(cast_slice_mut(output)),
            parts: parts.clone(),
        });
        assert!(outputs.iter().all(|(_, output)| *output == all));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn reductions_are_the_tree(case in cases(), is_rooted: bool) {
        case.check_reduce(is_rooted.then(|| case.some_rank(1)));
    }

    #[test]
    fn scans_are_the_tree_of_each_prefix(case in cases(), is_inclusive: bool) {
        case.check_scan(is_inclusive);
    }

    #[test]
    fn ascending_reductions_and_scans_are_the_plain_fold(case in cases(), is_rooted: bool, is_inclusive: bool) {
        let (reducer, size) = (Reducer::User(UserOp::new(&mix).in_order(Order::Ascending)), case.size());
        let fold = |ranks: usize, len: usize| {
            let at = |index| (0..ranks as u64).map(|rank| mix(rank, index)).reduce(mix).unwrap();
            (0..len as u64).map(at).collect::<Vec<_>>()
        };
        let (root, total) = (is_rooted.then(|| case.some_rank(1)), fold(size, case.count));
        let outputs = case.run(case.inputs(case.count), |_, data| Collective::Reduce { data: cast_slice_mut::<_, u8>(data).into(), reducer, root });
        for (rank, output) in outputs.into_iter().enumerate() {
            let expected = if root.is_none_or(|root| root == rank) { &total } else { &case.input(rank, case.count) };
            prop_assert_eq!(&output, expected);
        }

        let outputs = case.run(case.inputs(case.count), |_, data| Collective::Scan { data: cast_slice_mut::<_, u8>(data).into(), reducer, is_inclusive });
        for (rank, output) in outputs.into_iter().enumerate() {
            prop_assert_eq!(output, fold((rank + usize::from(is_inclusive)).max(1), case.count));
        }

        let counts = || (0..size).map(|rank| case.count_between(0, rank).min(9));
        let len = counts().sum();
        let buffers = counts().enumerate().map(|(rank, count)| (case.input(rank, len), vec![0u64; count])).collect();
        let outputs = case.run(buffers, |_, (input, output)| Collective::ReduceScatter {
            input: Slices::One(cast_slice(input)),
            output: cast_slice_mut(output),
            parts: parts(counts()),
            reducer,
        });
        prop_assert!(outputs.into_iter().flat_map(|(_, output)| output).eq(fold(size, len)));
    }

    /// Ranks rotate their parts differently and leave different gaps, so they join different parts into
    /// one transfer.
    #[test]
    fn all_gathers_follow_each_ranks_own_displacements(case in cases()) {
        let (case, size) = (&case, case.size());
        let own = |rank| case.input(rank, case.count_between(rank, 0));
        let place = |rank: usize| {
            let (mut values, mut ranges) = (Vec::new(), vec![0..0; size]);
            for from in (0..size).map(|place| (place + case.some_rank(rank as u64)) % size) {
                values.extend(mix(rank as u64, from as u64).is_multiple_of(3).then_some(0));
                let start = values.len();
                values.extend(own(from));
                ranges[from] = start * WORD..values.len() * WORD;
            }
            (values, Parts::Ranges(ranges))
        };
        let placed: Vec<_> = (0..size).map(place).collect();
        let buffers = (0..size).map(|rank| (own(rank), vec![0u64; placed[rank].0.len()])).collect();
        let outputs = case.run(buffers, |rank, (input, output)| Collective::AllGather {
            input: cast_slice(input),
            output: Slices::One(cast_slice_mut(output)),
            parts: placed[rank].1.clone(),
        });
        prop_assert!((0..size).all(|rank| outputs[rank].1 == placed[rank].0));
    }

    #[test]
    fn broadcasts_reach_everyone(case in cases()) {
        case.check_broadcast();
    }

    #[test]
    fn all_gathers_place_every_part(case in cases()) {
        case.check_all_gather();
    }

    #[test]
    fn barriers_wait_for_everyone(case in cases()) {
        case.run(vec![(); case.size()], |_, ()| Collective::Barrier);
    }

    /// Integer sums may go in any order, so they reach the ring, and reduce each host's ranks
    /// together.
    #[test]
    fn integer_sums_count_every_rank_once(case in cases(), is_rooted: bool) {
        let root = is_rooted.then(|| case.some_rank(1));
        let reducer = Reducer::BuiltIn(Kernel::new(Dtype::U64, Op::Sum, case.size()).unwrap(), Order::Tree);
        let inputs = case.inputs(case.count);
        let sums: Vec<_> = (0..case.count).map(|index| inputs.iter().fold(0u64, |sum, input| sum.wrapping_add(input[index]))).collect();
        let outputs = case.run(inputs, |_, data| Collective::Reduce { data: cast_slice_mut::<_, u8>(data).into(), reducer, root });
        prop_assert!(outputs[root.map_or(0..case.size(), |root| root..root + 1)].iter().all(|output| *output == sums));
    }

    /// Partial results are wider than the operands, and only the last step may scale and round.
    #[test]
    fn half_means_are_rounded_once(case in cases()) {
        let reducer = Reducer::BuiltIn(Kernel::new(Dtype::Bf16, Op::Mean, case.size()).unwrap(), Order::Tree);
        let narrow = |input: Vec<u64>| input.iter().map(|&word| bf16::from_f32((word % 9973) as f32 / (1 << (word % 11)) as f32)).collect();
        let inputs: Vec<Vec<_>> = case.inputs(case.count).into_iter().map(narrow).collect();
        let sum = |index: usize| tree(inputs.iter().map(|input| input[index].to_f32()).collect(), |left, right| left + right);
        let means: Vec<_> = (0..case.count).map(|index| bf16::from_f32(sum(index) * (1.0 / case.size() as f32))).collect();
        let outputs = case.run(inputs, |_, data| Collective::Reduce { data: cast_slice_mut::<_, u8>(data).into(), reducer, root: None });
        prop_assert!(outputs.iter().all(|output| *output == means));
    }

    #[test]
    fn reduce_scatters_give_each_rank_its_part_of_the_tree(case in cases()) {
        let counts = || (0..case.size()).map(|rank| case.count_between(0, rank));
        let total = counts().sum();
        let buffers = counts().enumerate().map(|(rank, count)| (case.input(rank, total), vec![0u64; count])).collect();
        let outputs = case.run(buffers, |_, (input, output)| Collective::ReduceScatter {
            input: Slices::One(cast_slice(input)),
            output: cast_slice_mut(output),
            parts: parts(counts()),
            reducer: mix_reducer(),
        });
        prop_assert!(outputs.into_iter().flat_map(|(_, output)| output).eq(case.expected(case.size(), total)));
    }

    #[test]
    fn exchanges_deliver_every_part(case in cases()) {
        let (case, ranks) = (&case, || 0..case.size());
        let part = |from, to| case.input(from * case.size() + to, case.count_between(from, to));
        let expected = |to| ranks().flat_map(|from| part(from, to)).collect::<Vec<_>>();
        let buffers = ranks().map(|rank| (ranks().flat_map(|to| part(rank, to)).collect::<Vec<_>>(), vec![0u64; expected(rank).len()]));
        let divide = |counts: Parts| if case.seed.is_multiple_of(2) { Parts::Even(counts.longest()) } else { counts };
        let outputs = case.run(buffers.collect(), |rank, (input, output)| Collective::Exchange {
            input: Slices::One(cast_slice(input)),
            sends: divide(parts(ranks().map(|to| case.count_between(rank, to)))),
            output: Slices::One(cast_slice_mut(output)),
            receives: divide(parts(ranks().map(|from| case.count_between(from, rank)))),
            longest: None,
        });
        prop_assert!(ranks().all(|rank| outputs[rank].1 == expected(rank)));
    }

    /// A gather, and then the scatter that undoes it.
    #[test]
    fn rooted_exchanges_deliver_every_part(case in cases()) {
        let (case, root, ranks) = (&case, case.some_rank(1), || 0..case.size());
        let own = |rank| case.input(rank, case.count_between(rank, root));
        let at_root = |rank| if rank == root { parts(ranks().map(|rank| own(rank).len())) } else { Parts::NONE };
        let with_root = |rank| Parts::Only { rank: root, len: own(rank).len() * WORD };
        let all: Vec<_> = ranks().flat_map(own).collect();
        let buffers = ranks().map(|rank| (own(rank), vec![0u64; if rank == root { all.len() } else { 0 }]));
        let mut buffers = case.run(buffers.collect(), |rank, (part, whole)| Collective::Exchange {
            input: Slices::One(cast_slice(part)),
            sends: with_root(rank),
            output: Slices::One(cast_slice_mut(whole)),
            receives: at_root(rank),
            longest: None,
        });
        prop_assert_eq!(&buffers[root].1, &all);

        buffers.iter_mut().for_each(|(part, _)| part.fill(0));
        let buffers = case.run(buffers, |rank, (part, whole)| Collective::Exchange {
            input: Slices::One(cast_slice(whole)),
            sends: at_root(rank),
            output: Slices::One(cast_slice_mut(part)),
            receives: with_root(rank),
            longest: None,
        });
        prop_assert!(ranks().all(|rank| buffers[rank].0 == own(rank)));
    }
}

/// These shapes reach recursive doubling with forwarding, halving, stripes in two levels, and hosts
/// of many ranks.
#[test]
fn very_large_worlds_reduce_and_broadcast() {
    let shapes = [(1000, 1, 1), (1000, 1, 100), (1000, 8, 30), (4096, 1, 1), (4096, 1, 100)];
    for (size, per_host, count) in shapes {
        let hosts = (0..size).map(|rank| rank / per_host).collect();
        let case =
            Case { hosts, is_cabled_ring: false, count, chunk: 4096, message_cost: 64, seed: size };
        case.check_reduce(None);
        case.check_broadcast();
    }
}

#[test]
fn a_very_large_world_scans_and_gathers() {
    let case = Case {
        hosts: (0..1000).collect(),
        is_cabled_ring: false,
        count: 2,
        chunk: 4096,
        message_cost: 64,
        seed: 1,
    };
    case.check_scan(true);
    case.check_all_gather();
}
