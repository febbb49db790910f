//! The algorithms, as pure functions that generate schedules. They see ranks and element counts,
//! and never memory or links. N is the number of ranks.

pub(super) mod chain;
pub(super) mod doubling;
pub(super) mod halving;
pub(super) mod movement;
pub(super) mod ring;
pub(super) mod scan;
pub(super) mod striped;

/// 1, 2, 4, ... below `size`.
fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|level| 1 << level)
}
