//! Computes which bytes MLX's ring sends on which connection, and in what order.
//!
//! The protocol has no headers, so every rank must compute exactly the layout that MLX does. A
//! large collective is divided among *subrings*, each of which takes its part of the buffer round
//! the ring over one connection and in one direction.

use std::ops::Range;

use crate::backend::collective::piece;

/// A collective gets one subring for each this many bytes of a rank's share.
const BYTES_PER_SUBRING: usize = 256 << 10;
/// A message is divided among the connections in stripes of at least this length.
const MIN_STRIPE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Left,
    Right,
}

impl Side {
    pub(super) fn opposite(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

/// A rank's position in a ring of two or more.
#[derive(Clone, Copy)]
pub(super) struct RingPosition {
    pub rank: usize,
    pub size: usize,
    /// How many connections there are to each neighbour.
    pub connections: usize,
}

/// One part of a collective, which goes round the ring at the same time as the other parts.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Subring {
    pub connection: usize,
    /// The subring writes to this side, and reads from the other.
    pub towards: Side,
    /// Step `t` writes the bytes `path[t]`, and reads `path[t + 1]`.
    pub path: Vec<Range<usize>>,
    /// How many of the first steps reduce what they read into the buffer. The rest overwrite it.
    pub reduce_steps: usize,
}

impl RingPosition {
    pub(super) fn neighbour(self, side: Side) -> usize {
        match side {
            Side::Left => (self.rank + self.size - 1) % self.size,
            Side::Right => (self.rank + 1) % self.size,
        }
    }

    /// The side of `peer`, if it is a neighbour. In a ring of two it is on both, and this gives
    /// `first`.
    pub(super) fn side_of(self, peer: usize, first: Side) -> Option<Side> {
        [first, first.opposite()].into_iter().find(|&side| self.neighbour(side) == peer)
    }

    /// The subrings for `count` elements of `element` bytes. With fewer elements than ranks, MLX
    /// pads the buffer with zeros to one for each rank, and sends it round the other way.
    pub(super) fn all_reduce(self, count: usize, element: usize) -> Vec<Subring> {
        let (steps, reduce_steps) = (2 * (self.size - 1), self.size - 1);
        let subring = |(connection, towards, elements): (usize, Side, Range<usize>)| {
            let len = elements.len().div_ceil(self.size);
            let segments = self.visits(towards, steps).map(|at| piece(elements.clone(), at, len));
            let path = segments.map(|segment| segment.start * element..segment.end * element);
            Subring { connection, towards, path: path.collect(), reduce_steps }
        };
        if count < self.size {
            return vec![subring((0, Side::Right, 0..self.size))];
        }
        self.split(count, count * element / self.size).map(subring).collect()
    }

    /// The subrings for an all-gather to which every rank gives `block` bytes.
    pub(super) fn all_gather(self, block: usize) -> Vec<Subring> {
        let subring = |(connection, towards, part): (usize, Side, Range<usize>)| {
            let of = |rank: usize| rank * block + part.start..rank * block + part.end;
            let path = self.visits(towards, self.size - 1).map(of).collect();
            Subring { connection, towards, path, reduce_steps: 0 }
        };
        self.split(block, block).map(subring).collect()
    }

    /// The bytes of a message that each connection carries.
    pub(super) fn stripes(self, len: usize) -> Vec<Range<usize>> {
        let stripe = len.div_ceil(self.connections).max(MIN_STRIPE);
        (0..self.connections).map(|index| piece(0..len, index, stripe)).collect()
    }

    /// Divides `len` units among subrings, whose number depends on a rank's `share` in bytes. Gives
    /// each one's connection, direction and range.
    fn split(self, len: usize, share: usize) -> impl Iterator<Item = (usize, Side, Range<usize>)> {
        let subrings = (share / BYTES_PER_SUBRING).clamp(1, 2 * self.connections);
        (0..subrings).map(move |index| {
            let towards = if index % 2 == 0 { Side::Left } else { Side::Right };
            (index / 2, towards, piece(0..len, index, len.div_ceil(subrings)))
        })
    }

    /// The segments or blocks that pass through this rank in `steps`, its own first.
    fn visits(self, towards: Side, steps: usize) -> impl Iterator<Item = usize> {
        let stride = if towards == Side::Left { 1 } else { self.size - 1 };
        (0..=steps).map(move |step| (self.rank + step * stride) % self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_padded_reductions_go_opposite_ways() {
        let position = RingPosition { rank: 1, size: 3, connections: 2 };
        let subring = |towards, path: [Range<usize>; 5]| {
            [Subring { connection: 0, towards, path: path.into(), reduce_steps: 2 }]
        };
        assert_eq!(
            position.all_reduce(2, 4),
            subring(Side::Right, [4..8, 0..4, 8..12, 4..8, 0..4])
        );
        assert_eq!(position.all_reduce(4, 1), subring(Side::Left, [2..4, 4..4, 0..2, 2..4, 4..4]));
    }

    #[test]
    fn subrings_grow_with_the_data_up_to_two_for_each_connection() {
        let position = RingPosition { rank: 0, size: 4, connections: 2 };
        for (share, subrings) in
            [(1, 1), ((512 << 10) - 1, 1), (512 << 10, 2), (768 << 10, 3), (1 << 30, 4)]
        {
            assert_eq!(position.all_reduce(share, 4).len(), subrings, "{share}");
            assert_eq!(position.all_gather(share).len(), subrings, "{share}");
        }
        assert_eq!(position.stripes(1500), [0..1024, 1024..1500]);
        assert_eq!(position.stripes(4097), [0..2049, 2049..4097]);
    }
}
