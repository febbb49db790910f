//! Model-checks the real [`Lockstep`] under loom, through the interleavings and reorderings that
//! the memory model allows. A *cell* stands for a per-rank slot or a staging buffer. Loom fails the
//! test on a data race in a cell, and on a sleeping rank that is never woken.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::lockstep::{Flag, Flags, Lockstep};

/// Each cell holds who wrote it, and in which round.
type Cell = UnsafeCell<(usize, usize)>;

struct Memory {
    rounds: Vec<AtomicU64>,
    sleepers: Vec<AtomicU64>,
    slots: Vec<Cell>,
    staging_buffers: Vec<Cell>,
    doorbells: Vec<Notify>,
    sabotage: Sabotage,
}

/// A deliberate weakening of the protocol, to show that the model catches it.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    None,
    RelaxedStores,
    NoFences,
}

impl Memory {
    fn new(size: usize, sabotage: Sabotage) -> Self {
        let words = |len| (0..len).map(|_| AtomicU64::new(0)).collect();
        let cells = |len| (0..len).map(|_| Cell::new((0, 0))).collect();
        Self {
            rounds: words(2 * size),
            sleepers: words(size),
            slots: cells(2 * size),
            staging_buffers: cells(size * (size - 1)),
            doorbells: (0..size).map(|_| Notify::new()).collect(),
            sabotage,
        }
    }

    fn word(&self, flag: Flag) -> &AtomicU64 {
        match flag {
            Flag::Round { slot } => &self.rounds[slot],
            Flag::Sleepers { rank, .. } => &self.sleepers[rank],
        }
    }
}

impl Flags for Memory {
    fn load(&self, flag: Flag, order: Ordering) -> u64 {
        self.word(flag).load(order)
    }

    fn store(&self, flag: Flag, value: u64, order: Ordering) {
        let order =
            if self.sabotage == Sabotage::RelaxedStores { Ordering::Relaxed } else { order };
        self.word(flag).store(value, order);
    }

    fn set_bits(&self, flag: Flag, bits: u64, order: Ordering) {
        self.word(flag).fetch_or(bits, order);
    }

    fn take(&self, flag: Flag, order: Ordering) -> u64 {
        self.word(flag).swap(0, order)
    }

    fn fence(&self, order: Ordering) {
        if self.sabotage != Sabotage::NoFences {
            fence(order);
        }
    }
}

fn read(cell: &Cell) -> (usize, usize) {
    // SAFETY: loom runs one thread at a time, and reports any access that the protocol does not order.
    cell.with(|value| unsafe { *value })
}

fn write(cell: &Cell, new: (usize, usize)) {
    // SAFETY: as above.
    cell.with_mut(|value| unsafe { *value = new });
}

/// Runs one rank, which uses every cell that the protocol gives it, and sleeps whenever it must
/// wait.
fn be_rank(memory: &Memory, rank: usize, size: usize, rounds: usize) {
    let mut step = Lockstep::new(rank, size);
    let peers = || (0..size).filter(|&peer| peer != rank);
    for round in 1..=rounds {
        write(&memory.slots[step.own_slot()], (rank, round));
        peers().for_each(|peer| write(&memory.staging_buffers[step.staging(peer)], (rank, round)));
        step.publish(memory);
        step.wake_sleepers(memory, |sleeper| memory.doorbells[sleeper].notify());
        while let Some(peer) = step.missing(memory) {
            step.arm_wakeup(memory, peer);
            if step.missing(memory) == Some(peer) {
                memory.doorbells[rank].wait();
            }
        }
        for peer in peers() {
            assert_eq!(read(&memory.slots[step.slot_of(peer)]), (peer, round));
            assert_eq!(read(&memory.staging_buffers[step.staging(peer)]), (peer, round));
        }
    }
}

fn check(size: usize, rounds: usize, preemptions: usize, sabotage: Sabotage) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        // `Rc` is enough, since loom's threads share one real thread. Loom's `Arc` would add
        // synchronization that could hide a race.
        let memory = Rc::new(Memory::new(size, sabotage));
        let start = |rank| {
            let memory = Rc::clone(&memory);
            loom::thread::spawn(move || be_rank(&memory, rank, size, rounds))
        };
        let others: Vec<_> = (1..size).map(start).collect();
        be_rank(&memory, 0, size, rounds);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

/// Three rounds reuse every cell.
#[test]
fn two_ranks_never_race_or_oversleep() {
    check(2, 3, 3, Sabotage::None);
}

#[test]
fn three_ranks_never_race_or_oversleep() {
    check(3, 2, 1, Sabotage::None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_weaker_store_is_caught_as_a_race() {
    check(2, 2, 2, Sabotage::RelaxedStores);
}

#[test]
#[should_panic(expected = "deadlock")]
fn a_missing_fence_is_caught_as_a_lost_wakeup() {
    check(2, 1, 2, Sabotage::NoFences);
}
