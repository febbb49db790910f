//! A program that a seed generates: random calls on random datatypes and communicators. Rank 0 prints a hash
//! of every rank's results for each step, so a difference between two libraries shows which call it was.

use std::hash::{DefaultHasher, Hash, Hasher};

use mpi::collective::{SystemOperation, UserOperation};
use mpi::datatype::{MutView, Partition, PartitionMut, UserDatatype, View};
use mpi::request::scope;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use mpi::{Address, Count};

use crate::Particle;

const STEPS: usize = 40;
/// Enough `i32` for the elements that any step uses of any datatype.
const ROOM: usize = 1 << 16;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: Count) -> Count {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as Count
    }

    fn values(&mut self, len: usize) -> Vec<i32> {
        (0..len).map(|_| self.below(7) - 2).collect()
    }

    /// Places for parts of these lengths, in any order and with gaps.
    fn places(&mut self, counts: &[Count]) -> Vec<Count> {
        let (mut order, mut places, mut next) =
            (Vec::from_iter(0..counts.len()), vec![0; counts.len()], 0);
        while !order.is_empty() {
            let part = order.swap_remove(self.below(order.len() as Count) as usize);
            places[part] = next + self.below(2);
            next = places[part] + counts[part];
        }
        places
    }

    /// A datatype of `i32` whose elements do not overlap, and how many one has.
    fn datatype(&mut self, depth: usize) -> (UserDatatype, Count) {
        let Some(depth) = depth.checked_sub(1) else {
            return (i32::equivalent_datatype().dup(), 1);
        };
        let ((inner, each), count, len) =
            (self.datatype(depth), 1 + self.below(3), 1 + self.below(2));
        let places = self.places(&vec![len; count as usize]);
        let lens = Vec::from_iter(
            (0..count).map(|index| if index == 0 { len } else { self.below(len + 1) }),
        );
        let in_bytes = Vec::from_iter(places.iter().map(|&place| 4 * place as Address));
        let uneven = lens.iter().sum::<Count>();
        match self.below(if depth == 0 { 7 } else { 4 }) {
            0 => (UserDatatype::contiguous(count, &inner), count * each),
            1 => {
                (UserDatatype::vector(count, len, len + self.below(3), &inner), count * len * each)
            }
            2 => (UserDatatype::indexed(&lens, &places, &inner), uneven * each),
            3 => (UserDatatype::indexed_block(len, &places, &inner), count * len * each),
            4 => (UserDatatype::heterogeneous_vector(count, len, 12, &inner), count * len),
            5 => (UserDatatype::heterogeneous_indexed(&lens, &in_bytes, &inner), uneven),
            _ => (
                UserDatatype::structured(&lens, &in_bytes, &vec![inner.as_ref(); lens.len()]),
                uneven,
            ),
        }
    }
}

/// One step on one rank. `shared` gives the same numbers on every rank of `comm`, and `own` does not.
struct Step<'a> {
    comm: &'a SimpleCommunicator,
    shared: Random,
    own: Random,
    results: DefaultHasher,
}

/// Makes the blocking call or the immediate one. They do not match in MPI, so all ranks choose alike.
macro_rules! either {
    ($step:ident, $on:expr, $blocking:ident, $immediate:ident($($argument:expr),*)) => {
        match $step.shared.below(2) {
            0 => $on.$blocking($($argument),*),
            _ => scope(|scope| $on.$immediate(scope, $($argument),*).wait_without_status()),
        }
    };
}

impl Step<'_> {
    /// Each end has its own datatype, and the receiver has room to spare.
    fn message(&mut self) {
        let (comm, shift) = (self.comm, self.shared.below(4));
        let [to, from] = [shift, 4 * comm.size() - shift]
            .map(|it| comm.process_at_rank((comm.rank() + it) % comm.size()));
        let ((sent_as, each), (received_as, each_received)) =
            (self.own.datatype(2), self.own.datatype(2));
        let (input, mut output) = (self.own.values(ROOM), vec![-9; ROOM]);
        let (count, tag, mode) =
            (self.own.below(4).min(72 / each), self.own.below(100), self.own.below(3));
        // SAFETY: `ROOM` is enough for these elements.
        let (sent, mut received) = unsafe {
            (
                View::with_count_and_datatype(&input, count, &sent_as),
                MutView::with_count_and_datatype(&mut output, 72 / each_received + 1, &received_as),
            )
        };
        let status = scope(|scope| {
            let send = match mode {
                0 => to.immediate_synchronous_send_with_tag(scope, &sent, tag),
                _ => to.immediate_send_with_tag(scope, &sent, tag),
            };
            let status = match self.own.below(3) {
                0 => from.receive_into(&mut received),
                1 => from.receive_into_with_tag(&mut received, from.probe().tag()),
                _ => from.matched_probe().0.matched_receive_into(&mut received),
            };
            send.wait();
            status
        });
        let counts = (status.count(&received_as), status.count(i32::equivalent_datatype()));
        (output, status.source_rank(), status.tag(), counts).hash(&mut self.results);
    }

    /// A rank's datatype is either the shared one, or plain `i32`.
    fn even_parts(&mut self) {
        let (comm, (datatype, each), count) =
            (self.comm, self.shared.datatype(2), self.shared.below(3));
        let (root, plain) = (
            comm.process_at_rank(self.shared.below(comm.size())),
            i32::equivalent_datatype().dup(),
        );
        let [(sent_as, sent), (received_as, received)] = [(); 2].map(|()| {
            if self.own.below(2) == 0 { (&datatype, count) } else { (&plain, count * each) }
        });
        let (call, size) = (self.shared.below(5), comm.size());
        let (sends, receives) =
            [(1, 1), (1, size), (size, size), (1, size), (size, 1)][call as usize];
        let (input, mut output) = (self.own.values(ROOM), self.own.values(ROOM));
        // SAFETY: `ROOM` is enough for these elements.
        let (from, mut into) = unsafe {
            (
                View::with_count_and_datatype(&input, sent * sends, sent_as),
                MutView::with_count_and_datatype(&mut output, received * receives, received_as),
            )
        };
        match (call, root.is_self()) {
            (0, _) => either!(self, root, broadcast_into, immediate_broadcast_into(&mut into)),
            (1, _) => {
                either!(self, comm, all_gather_into, immediate_all_gather_into(&from, &mut into))
            }
            (2, _) => {
                either!(self, comm, all_to_all_into, immediate_all_to_all_into(&from, &mut into))
            }
            (3, true) => {
                either!(self, root, gather_into_root, immediate_gather_into_root(&from, &mut into))
            }
            (3, false) => either!(self, root, gather_into, immediate_gather_into(&from)),
            (_, true) => either!(
                self,
                root,
                scatter_into_root,
                immediate_scatter_into_root(&from, &mut into)
            ),
            (_, false) => either!(self, root, scatter_into, immediate_scatter_into(&mut into)),
        }
        output.hash(&mut self.results);
    }

    fn uneven_parts<T: Clone + Equivalence + std::fmt::Debug>(&mut self, make: fn(i32) -> T) {
        let (comm, size, rank) = (self.comm, self.comm.size() as usize, self.comm.rank() as usize);
        let table = Vec::from_iter(
            (0..size).map(|_| Vec::from_iter((0..size).map(|_| self.shared.below(4)))),
        );
        let (call, root) =
            (self.shared.below(4), comm.process_at_rank(self.shared.below(comm.size())));
        let column = Vec::from_iter(table.iter().map(|row| row[rank]));
        let (sends, receives) =
            if call == 0 { (&table[rank], &column) } else { (&table[0], &table[0]) };
        let [input, mut output] =
            [(); 2].map(|()| Vec::from_iter(self.own.values(5 * size).into_iter().map(make)));
        let (from, own) =
            (Partition::new(&input, &sends[..], self.own.places(sends)), table[0][rank] as usize);
        let places = self.own.places(receives);
        if call == 3 {
            let into = &mut output[..own];
            match root.is_self() {
                true => either!(
                    self,
                    root,
                    scatter_varcount_into_root,
                    immediate_scatter_varcount_into_root(&from, into)
                ),
                false => either!(
                    self,
                    root,
                    scatter_varcount_into,
                    immediate_scatter_varcount_into(into)
                ),
            }
        } else {
            let (part, into) =
                (&input[..own], &mut PartitionMut::new(&mut output, &receives[..], places));
            match (call, root.is_self()) {
                (0, _) => either!(
                    self,
                    comm,
                    all_to_all_varcount_into,
                    immediate_all_to_all_varcount_into(&from, into)
                ),
                (1, _) => either!(
                    self,
                    comm,
                    all_gather_varcount_into,
                    immediate_all_gather_varcount_into(part, into)
                ),
                (_, true) => either!(
                    self,
                    root,
                    gather_varcount_into_root,
                    immediate_gather_varcount_into_root(part, into)
                ),
                (_, false) => {
                    either!(self, root, gather_varcount_into, immediate_gather_varcount_into(part))
                }
            }
        }
        format!("{output:?}").hash(&mut self.results);
    }

    fn reduction(&mut self) {
        use SystemOperation as Op;
        let ops =
            [Op::sum(), Op::product(), Op::min(), Op::max(), Op::bitwise_and(), Op::bitwise_or()];
        let ops = [
            &ops[..],
            &[Op::bitwise_xor(), Op::logical_and(), Op::logical_or(), Op::logical_xor()],
        ]
        .concat();
        // It is associative, and does not commute.
        let first_not_zero = UserOperation::associative(|left, right| {
            let (left, right): (&[i32], &mut [i32]) =
                (left.downcast().unwrap(), right.downcast().unwrap());
            left.iter()
                .zip(right)
                .filter(|(left, _)| **left != 0)
                .for_each(|(left, right)| *right = *left);
        });
        match ops.get(self.shared.below(13) as usize) {
            Some(op) => self.reduce(op),
            None => self.reduce(&first_not_zero),
        }
    }

    fn reduce(&mut self, op: impl Operation + Copy) {
        let (comm, len) = (self.comm, [0, 1, 13, 1000, 70_000][self.shared.below(5) as usize]);
        let (call, root) =
            (self.shared.below(5), comm.process_at_rank(self.shared.below(comm.size())));
        let input = self.own.values(if call == 0 { len * comm.size() as usize } else { len });
        let (from, into) = (&input, &mut vec![-9; len]);
        match (call, root.is_self()) {
            (0, _) => either!(
                self,
                comm,
                reduce_scatter_block_into,
                immediate_reduce_scatter_block_into(from, into, op)
            ),
            (1, _) => {
                either!(self, comm, all_reduce_into, immediate_all_reduce_into(from, into, op))
            }
            (2, _) => either!(self, comm, scan_into, immediate_scan_into(from, into, op)),
            (3, _) => either!(
                self,
                comm,
                exclusive_scan_into,
                immediate_exclusive_scan_into(from, into, op)
            ),
            (_, true) => {
                either!(self, root, reduce_into_root, immediate_reduce_into_root(from, into, op))
            }
            (_, false) => either!(self, root, reduce_into, immediate_reduce_into(from, op)),
        }
        // MPI leaves rank 0's result of an exclusive scan undefined.
        (call != 3 || comm.rank() > 0).then_some(into).hash(&mut self.results);
    }
}

pub fn run(world: &SimpleCommunicator, seed: u64) {
    let (mut plan, mut comm) = (Random(seed), world.duplicate());
    for number in 0..STEPS {
        let (kind, step_seed) = (plan.below(10), plan.below(Count::MAX) as u64);
        let own = Random(step_seed << 8 | world.rank() as u64);
        let mut step =
            Step { comm: &comm, shared: Random(step_seed), own, results: DefaultHasher::new() };
        let mut next = None;
        match kind {
            0 | 1 => step.message(),
            2 | 3 => step.even_parts(),
            4 => step.uneven_parts(f64::from),
            5 => step.uneven_parts(Particle::new),
            6..=8 => step.reduction(),
            _ => {
                let colours = 1 + step.shared.below(2);
                let (colour, key) =
                    (Color::with_value(step.own.below(colours)), step.own.below(3) - 1);
                next = world.split_by_color_with_key(colour, key);
                let group = next
                    .as_ref()
                    .map(|next| next.group().difference(&comm.group()).union(&next.group()));
                let ranks = Vec::from_iter(0..world.size());
                group
                    .map(|group| world.group().translate_ranks(&ranks, &group))
                    .hash(&mut step.results);
            }
        }
        let mut hashes = vec![0u32; world.size() as usize];
        world.all_gather_into(&(step.results.finish() as u32), &mut hashes);
        if world.rank() == 0 {
            println!("seed {seed}, step {number}, kind {kind}: {hashes:08x?}");
        }
        comm = next.unwrap_or(comm);
    }
}
