//! Which bytes MLX puts on which connection, and in what order. Pure arithmetic.
//!
//! Nothing on the wire describes it, so every rank must work out exactly the same.

use std::ops::Range;

/// A collective gets another lane for each of these in a rank's share.
const BYTES_PER_LANE: usize = 256 << 10;
/// A message is not striped into less than this.
const LEAST_STRIPE: usize = 1024;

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

/// Where a rank stands in a ring of two or more.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    /// To each neighbour.
    pub connections: usize,
}

/// One pass round the ring, which runs beside the other lanes of its collective.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Lane {
    pub connection: usize,
    /// It writes to this side, and reads from the other.
    pub towards: Side,
    /// Step `t` writes the bytes `path[t]`, and reads `path[t + 1]`.
    pub path: Vec<Range<usize>>,
    /// So many steps fold what they read into the buffer. The rest overwrite it.
    pub folds: usize,
}

impl Place {
    pub(super) fn neighbour(self, side: Side) -> usize {
        match side {
            Side::Left => (self.rank + self.size - 1) % self.size,
            Side::Right => (self.rank + 1) % self.size,
        }
    }

    /// The side of `peer`, if it is a neighbour. In a ring of two it is on both, so `first` counts.
    pub(super) fn side_of(self, peer: usize, first: Side) -> Option<Side> {
        [first, first.opposite()].into_iter().find(|&side| self.neighbour(side) == peer)
    }

    /// Fewer elements than ranks are padded with zeros to one each, and go round the other way.
    pub(super) fn all_reduce(self, count: usize, element: usize) -> Vec<Lane> {
        let (steps, folds) = (2 * (self.size - 1), self.size - 1);
        let lane = |(connection, towards, elements): (usize, Side, Range<usize>)| {
            let len = elements.len().div_ceil(self.size);
            let segments = self.visits(towards, steps).map(|index| cut(&elements, len, index));
            let path = segments.map(|segment| segment.start * element..segment.end * element);
            Lane { connection, towards, path: path.collect(), folds }
        };
        if count < self.size {
            return vec![lane((0, Side::Right, 0..self.size))];
        }
        self.lanes(count, count * element / self.size).map(lane).collect()
    }

    /// Every rank gives `block` bytes.
    pub(super) fn all_gather(self, block: usize) -> Vec<Lane> {
        let lane = |(connection, towards, part): (usize, Side, Range<usize>)| {
            let of = |rank: usize| rank * block + part.start..rank * block + part.end;
            let path = self.visits(towards, self.size - 1).map(of).collect();
            Lane { connection, towards, path, folds: 0 }
        };
        self.lanes(block, block).map(lane).collect()
    }

    /// The bytes of a message that each connection carries.
    pub(super) fn stripes(self, len: usize) -> Vec<Range<usize>> {
        let stripe = len.div_ceil(self.connections).max(LEAST_STRIPE);
        (0..self.connections).map(|index| cut(&(0..len), stripe, index)).collect()
    }

    /// Divides `len` units among as many lanes as a rank's `share` of bytes earns.
    fn lanes(self, len: usize, share: usize) -> impl Iterator<Item = (usize, Side, Range<usize>)> {
        let lanes = (share / BYTES_PER_LANE).clamp(1, 2 * self.connections);
        (0..lanes).map(move |index| {
            let towards = if index % 2 == 0 { Side::Left } else { Side::Right };
            (index / 2, towards, cut(&(0..len), len.div_ceil(lanes), index))
        })
    }

    /// The segments or blocks that pass through this rank in `steps`, its own first.
    fn visits(self, towards: Side, steps: usize) -> impl Iterator<Item = usize> {
        let stride = if towards == Side::Left { 1 } else { self.size - 1 };
        (0..=steps).map(move |step| (self.rank + step * stride) % self.size)
    }
}

/// Piece number `index` of `whole`, cut into pieces of `len`. The last ones may be short or empty.
fn cut(whole: &Range<usize>, len: usize, index: usize) -> Range<usize> {
    let start = (whole.start + index * len).min(whole.end);
    start..(start + len).min(whole.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_padded_reductions_go_opposite_ways() {
        let place = Place { rank: 1, size: 3, connections: 2 };
        let lane = |towards, path: [Range<usize>; 5]| {
            [Lane { connection: 0, towards, path: path.into(), folds: 2 }]
        };
        assert_eq!(place.all_reduce(2, 4), lane(Side::Right, [4..8, 0..4, 8..12, 4..8, 0..4]));
        assert_eq!(place.all_reduce(4, 1), lane(Side::Left, [2..4, 4..4, 0..2, 2..4, 4..4]));
    }

    #[test]
    fn lanes_grow_with_the_data_up_to_two_for_each_connection() {
        let place = Place { rank: 0, size: 4, connections: 2 };
        for (share, lanes) in
            [(1, 1), ((512 << 10) - 1, 1), (512 << 10, 2), (768 << 10, 3), (1 << 30, 4)]
        {
            assert_eq!(place.all_reduce(share, 4).len(), lanes, "{share}");
            assert_eq!(place.all_gather(share).len(), lanes, "{share}");
        }
        assert_eq!(place.stripes(1500), [0..1024, 1024..1500]);
        assert_eq!(place.stripes(4097), [0..2049, 2049..4097]);
    }
}
