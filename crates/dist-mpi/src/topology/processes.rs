//! Gives each process one identity, whatever communicators it is in, so that groups can be compared.

use std::ops::Range;
use std::sync::Mutex;

use distworld::Communicator;

use crate::environment::with_job;
use crate::lock;

/// The communicators through which processes of other worlds became known.
static SPAWNS: Mutex<Vec<Communicator>> = Mutex::new(Vec::new());

/// The first communicator that this process shared with it, where the world is 0, and its rank there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId(usize, usize);

pub(crate) fn remember(parents_and_children: &Communicator) {
    lock(&SPAWNS).push(parents_and_children.clone());
}

/// So a process of another world that still waits for this one gets an error.
pub(crate) fn close_all() {
    lock(&SPAWNS).drain(..).for_each(|comm| comm.close());
}

#[track_caller]
pub(super) fn of(comm: &Communicator, ranks: Range<usize>) -> Vec<ProcessId> {
    let (world, spawns) = (with_job(|job| (*job.world.comm).clone()), lock(&SPAWNS));
    let identify = |rank| {
        let mut known = std::iter::once(&world).chain(&*spawns).enumerate();
        known.find_map(|(index, other)| Some(ProcessId(index, comm.translate_rank(rank, other)?)))
    };
    ranks
        .map(|rank| identify(rank).expect("every process came with the world or a spawn"))
        .collect()
}

#[track_caller]
pub(super) fn own() -> ProcessId {
    ProcessId(0, with_job(|job| job.world.comm.rank()))
}
