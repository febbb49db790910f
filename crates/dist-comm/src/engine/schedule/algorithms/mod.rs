//! Pure generators of schedules. They see ranks and element counts, never memory or links.

pub(super) mod doubling;
pub(super) mod halving;
pub(super) mod moves;
pub(super) mod relay;
pub(super) mod ring;
pub(super) mod scan;
pub(super) mod striped;
