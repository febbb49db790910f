//! What a call does once its stream has reached it.

use std::ffi::c_int;

use super::arithmetic::{element_size, reduce};
use super::wire::Wire;
use crate::cuda::memory;
use crate::require;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce { op: c_int },
    Reduce { op: c_int, root: usize },
    ReduceScatter { op: c_int },
    Broadcast { root: usize },
    AllGather,
    Send { peer: usize },
    Recv { peer: usize },
}

#[derive(Clone, Copy)]
pub struct Work {
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub dtype: c_int,
}

impl Work {
    fn bytes(&self) -> usize {
        self.count * element_size(self.dtype)
    }

    /// Buffers may overlap only in the ways that NCCL calls in place.
    pub fn check(&self, wire: &Wire) {
        let (each, size, rank) = (self.bytes() as u64, wire.size as u64, wire.rank as u64);
        let (input, output, is_in_place) = match self.kind {
            Kind::AllGather => (each, each * size, self.input == self.output + rank * each),
            Kind::ReduceScatter { .. } => {
                (each * size, each, self.output == self.input + rank * each)
            }
            _ => (each, each, self.input == self.output),
        };
        let are_apart = self.input + input <= self.output || self.output + output <= self.input;
        require!(is_in_place || are_apart, "the buffers of {:?} overlap", self.kind);
        if let Kind::Reduce { root: other, .. }
        | Kind::Broadcast { root: other }
        | Kind::Send { peer: other }
        | Kind::Recv { peer: other } = self.kind
        {
            require!(other < wire.size, "{:?} names no rank", self.kind);
        }
    }
}

/// Runs one collective, or a group of sends and receives. `None` once aborted.
pub fn run(wire: &Wire, group: &[Work]) -> Option<()> {
    match group {
        [only] if !matches!(only.kind, Kind::Send { .. } | Kind::Recv { .. }) => {
            collective(wire, only)
        }
        _ => transfers(wire, group),
    }
}

/// Every rank hears from every other, whatever the call.
fn collective(wire: &Wire, work: &Work) -> Option<()> {
    let Work { kind, input, output, dtype, .. } = *work;
    let bytes = work.bytes();
    let piece = |peer: usize| {
        let offset = if let Kind::ReduceScatter { .. } = kind { peer * bytes } else { 0 };
        (peer, memory::read(input + offset as u64, bytes))
    };
    let receives: Vec<_> = (0..wire.size).map(|peer| (peer, bytes)).collect();
    let label = format!("{kind:?} of type {dtype}");
    let rows = wire.exchange(&label, (0..wire.size).map(piece).collect(), &receives)?;
    let result = match kind {
        Kind::Reduce { root, .. } if root != wire.rank => return Some(()),
        Kind::AllReduce { op } | Kind::Reduce { op, .. } | Kind::ReduceScatter { op } => {
            reduce(dtype, op, &rows)
        }
        Kind::Broadcast { root } => rows[root].clone(),
        _ => rows.concat(),
    };
    memory::write(output, &result);
    Some(())
}

fn transfers(wire: &Wire, group: &[Work]) -> Option<()> {
    let (mut sends, mut receives, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (index, work) in group.iter().enumerate() {
        match work.kind {
            Kind::Send { peer } => sends.push((peer, memory::read(work.input, work.bytes()))),
            Kind::Recv { peer } => {
                let overlaps = |(other, theirs): (usize, &Work)| {
                    let end = |work: &Work| work.output + work.bytes() as u64;
                    other != index && work.output < end(theirs) && theirs.output < end(work)
                };
                let is_shared = group.iter().enumerate().any(overlaps);
                require!(!is_shared, "a receive overlaps another buffer of its group");
                receives.push((peer, work.bytes()));
                places.push(work.output);
            }
            kind => crate::violation(format!("{kind:?} in a group")),
        }
    }
    let to_self = sends.iter().filter(|(peer, _)| *peer == wire.rank).count();
    let from_self = receives.iter().filter(|(peer, _)| *peer == wire.rank).count();
    require!(to_self == from_self, "a send to this rank has no receive in its group");
    let received = wire.exchange("a message", sends, &receives)?;
    places.into_iter().zip(received).for_each(|(place, bytes)| memory::write(place, &bytes));
    Some(())
}
