//! Collectives that only move data. Their elements are bytes.

use super::distances;
use crate::backend::Parts;
use crate::backend::collective::piece;
use crate::backend::schedule::step::{Area, Block, Schedule};
use crate::backend::schedule::topology::Topology;

/// How many peers an exchange talks to at once.
const MAX_CONCURRENT_PEERS: usize = 16;

/// The dissemination barrier, which can also broadcast `len` bytes from `root`. Some of its
/// messages form a binomial tree from the root, and those carry the data in place of a token.
pub(crate) fn disseminate(size: usize, len: usize, root: usize) -> Schedule<'static> {
    let generate = move |_, block: &mut Block| {
        let (rank, data) = (block.rank, Area::Output.at(0..len));
        let position = (rank + size - root) % size;
        for distance in distances(size) {
            let gets_data = len > 0 && (distance..2 * distance).contains(&position);
            let gives_data = len > 0 && position < distance && position + distance < size;
            let (from, to) = ((rank + size - distance) % size, (rank + distance) % size);
            block.receive(from, if gets_data { data } else { Area::Token.at(0..1) });
            block.send(to, if gives_data { data } else { Area::Token.at(1..2) });
            block.next_stage();
            block.wait();
        }
    };
    Schedule::new(1, true, generate)
}

/// A large broadcast, pipelined along the ring so that each rank sends the data once.
pub(crate) fn broadcast(
    topology: &Topology,
    len: usize,
    chunk: usize,
    root: usize,
) -> Schedule<'_> {
    let generate = move |index, block: &mut Block| {
        let (rank, data) = (block.rank, Area::Output.at(piece(0..len, index, chunk)));
        if rank != root {
            block.receive(topology.along_ring(rank, topology.size() - 1), data);
        }
        block.next_stage();
        if topology.along_ring(rank, 1) != root {
            block.send(topology.along_ring(rank, 1), data);
        }
    };
    Schedule { depth: 4, ..Schedule::new(len.div_ceil(chunk), false, generate) }
}

/// Bruck's all-gather, in log N rounds. In each, a rank doubles the run of parts that it has.
pub(crate) fn all_gather_doubling(size: usize, parts: &Parts, is_in_place: bool) -> Schedule<'_> {
    // The parts of `ranks` ranks from `first` on, with those that are adjacent in memory joined. A peer
    // that keeps its parts elsewhere cuts the same bytes differently, which a stream allows.
    let spans = move |first: usize, ranks: usize| {
        let parts = (first..first + ranks).map(move |rank| parts.of(rank % size));
        let mut parts = parts.filter(|part| !part.is_empty()).peekable();
        std::iter::from_fn(move || {
            let mut run = parts.next()?;
            while let Some(part) = parts.next_if(|part| part.start == run.end) {
                run.end = part.end;
            }
            Some(Area::Output.at(run))
        })
    };
    let generate = move |_, block: &mut Block| {
        let rank = block.rank;
        let own = Area::Output.at(parts.of(rank));
        let input = if is_in_place { own } else { Area::Input.at(0..own.len) };
        for distance in distances(size) {
            let ranks = distance.min(size - distance);
            let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
            spans(from, ranks).for_each(|span| _ = block.receive(from, span));
            if distance == 1 {
                block.send(to, input);
                block.copy(input, own);
            } else {
                spans(rank, ranks).for_each(|span| block.send(to, span));
            }
            block.next_stage();
            block.wait();
        }
        if size == 1 {
            block.copy(input, own);
        }
    };
    Schedule::new(1, parts.are_all_filled(size), generate)
}

/// An all-gather along the ring, in which each part enters each host once.
pub(crate) fn all_gather_ring<'a>(
    topology: &'a Topology,
    parts: &'a Parts,
    chunk: usize,
    is_in_place: bool,
) -> Schedule<'a> {
    let size = topology.size();
    let generate = move |index, block: &mut Block| {
        let rank = block.rank;
        let behind = |steps: usize| topology.along_ring(rank, size - steps);
        let part = |steps: usize| Area::Output.at(parts.piece(behind(steps), index, chunk));
        if !is_in_place {
            block.copy(Area::Input.at(piece(0..parts.of(rank).len(), index, chunk)), part(0));
        }
        for step in 0..size - 1 {
            block.receive(behind(1), part(step + 1));
            block.send(topology.along_ring(rank, 1), part(step));
            block.next_stage();
        }
    };
    Schedule::new(parts.longest().div_ceil(chunk), parts.are_all_filled(size), generate)
}

/// An all-to-all in which every part goes straight to its receiver, one block for each peer.
pub(crate) fn exchange<'a>(size: usize, sends: &'a Parts, receives: &'a Parts) -> Schedule<'a> {
    let generate = move |index: usize, block: &mut Block| {
        // A rank's own part comes last, to be copied while the others travel.
        let (to, from) = ((block.rank + index + 1) % size, (block.rank + size - index - 1) % size);
        let (outgoing, incoming) =
            (Area::Input.at(sends.of(to)), Area::Output.at(receives.of(from)));
        if to == block.rank {
            block.copy(outgoing, incoming);
        } else {
            block.receive(from, incoming);
            block.send(to, outgoing);
        }
    };
    // The exchange synchronizes only if no part of any rank is empty. All ranks must decide that
    // alike, and they can only if the parts are even.
    let is_synchronizing = matches!((sends, receives), (Parts::Even(1..), Parts::Even(1..)));
    Schedule { depth: MAX_CONCURRENT_PEERS, ..Schedule::new(size, is_synchronizing, generate) }
}
