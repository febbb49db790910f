//! Model-checks the real [`Rings`] under loom, on rings so small that a few writes reuse every
//! cache line. Loom fails the test on a data race in a line, and on a sleeping thread that is never
//! woken.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::rings::{DATA, LINE, Rings, Shared};

const CAPACITY: usize = 2 * LINE;

struct CacheLine {
    word: AtomicU64,
    /// Stands for its other bytes, so that loom sees who touches them.
    access: UnsafeCell<()>,
}

struct Memory {
    lines: HashMap<usize, CacheLine>,
    bytes: Vec<Cell<u8>>,
    doorbells: [Notify; 2],
}

/// A deliberate weakening of the protocol, to show that the model catches it.
#[derive(Clone, Copy, PartialEq)]
enum Mutation {
    None,
    RelaxedStores,
    NoFences,
}

#[derive(Clone)]
struct End {
    // `Rc` is enough, since loom's threads share one real thread. Loom's `Arc` would add
    // synchronization that could hide a race.
    memory: Rc<Memory>,
    side: usize,
    mutation: Mutation,
}

impl End {
    fn line(&self, offset: usize) -> &CacheLine {
        &self.memory.lines[&(offset / LINE)]
    }

    fn lines(&self, offset: usize, len: usize) -> impl Iterator<Item = &CacheLine> {
        (offset / LINE..(offset + len).div_ceil(LINE)).map(|index| &self.memory.lines[&index])
    }

    /// Repeats `attempt` until it moves some bytes, and sleeps in between as a link does.
    fn retry(
        &self,
        rings: &mut Rings<Self>,
        mut attempt: impl FnMut(&mut Rings<Self>) -> usize,
    ) -> usize {
        loop {
            if let moved @ 1.. = attempt(rings) {
                return moved;
            }
            rings.arm_wakeup(self.side == 0);
            match attempt(rings) {
                0 => self.memory.doorbells[self.side].wait(),
                moved => return moved,
            }
        }
    }
}

impl Shared for End {
    const RECORDS: u32 = 2;

    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.line(word).word.load(order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        let is_weak = self.mutation == Mutation::RelaxedStores;
        self.line(word).word.store(value, if is_weak { Ordering::Relaxed } else { order });
    }

    fn take(&self, word: usize, order: Ordering) -> u64 {
        self.line(word).word.swap(0, order)
    }

    fn fence(&self, order: Ordering) {
        if self.mutation != Mutation::NoFences {
            fence(order);
        }
    }

    fn wake_peer(&self) {
        self.memory.doorbells[1 - self.side].notify();
    }

    unsafe fn put(&self, offset: usize, head: &[u8], body: &[u8]) {
        let record = [head, body].concat();
        self.lines(offset, record.len()).for_each(|line| line.access.with_mut(drop));
        for (cell, byte) in self.memory.bytes[offset..].iter().zip(record) {
            cell.set(byte);
        }
    }

    unsafe fn get(&self, offset: usize, len: usize) -> &[u8] {
        self.lines(offset, len).for_each(|line| line.access.with(drop));
        // SAFETY: a `Cell<u8>` has the layout of a `u8`. Loom runs one thread at a time, and switches only
        // in an atomic operation, of which the rings make none while they borrow this.
        unsafe {
            std::slice::from_raw_parts(self.memory.bytes[offset..][..len].as_ptr().cast(), len)
        }
    }
}

fn check(writes: &'static [usize], mutation: Mutation) {
    let mut model = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        // Only the lines in use are modelled: each ring's control words, two records and data area.
        let used = (0..10).chain(DATA / LINE..(DATA + CAPACITY) / LINE);
        let used = used.flat_map(|line| [line, line + (DATA + CAPACITY) / LINE]);
        let line = || CacheLine { word: AtomicU64::new(0), access: UnsafeCell::new(()) };
        let lines = used.map(|index| (index, line())).collect();
        let bytes = vec![Cell::new(0); 2 * (DATA + CAPACITY)];
        let memory = Rc::new(Memory { lines, bytes, doorbells: [Notify::new(), Notify::new()] });
        let [writer, reader] =
            [0, 1].map(|side| End { memory: Rc::clone(&memory), side, mutation });
        let stream = move || (1..).take(writes.iter().sum()).collect::<Vec<u8>>();

        let writing = loom::thread::spawn(move || {
            let (mut rings, stream) = (Rings::new(writer.clone(), CAPACITY, true), stream());
            let mut rest = &stream[..];
            for &len in writes {
                let mut bytes = rest.split_off(..len).unwrap();
                while !bytes.is_empty() {
                    let (head, body) = bytes.split_at(bytes.len() / 2);
                    bytes = &bytes[writer.retry(&mut rings, |rings| rings.write(head, body))..];
                }
            }
        });
        let (mut rings, mut received) =
            (Rings::new(reader.clone(), CAPACITY, false), Vec::<u8>::new());
        while received.len() < stream().len() {
            let mut room = [0; LINE];
            let count = reader.retry(&mut rings, |rings| rings.read(&mut room).unwrap());
            received.extend(&room[..count]);
        }
        assert_eq!(received, stream());
        writing.join().unwrap();
    });
}

#[test]
fn reused_records_never_race_or_oversleep() {
    check(&[8, 9, 10], Mutation::None);
}

/// The second write is cut in two by the end of the data area.
#[test]
fn reused_data_never_races_or_oversleeps() {
    check(&[60, 130], Mutation::None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_weaker_store_is_caught_as_a_race() {
    check(&[8], Mutation::RelaxedStores);
}

#[test]
#[should_panic(expected = "deadlock")]
fn a_missing_fence_is_caught_as_a_lost_wakeup() {
    check(&[8], Mutation::NoFences);
}
