//! Communicators whose processes lie on a grid, in row-major order.

use super::communicator::split;
use super::{Rank, SimpleCommunicator};
use crate::handle::Handle;
use crate::{Count, natural};

/// The length of each dimension, and whether it wraps round.
#[derive(Clone)]
pub(crate) struct Grid(Vec<(Count, bool)>);

impl Grid {
    /// Also gives how many ranks it takes, of the `size` that there are.
    #[track_caller]
    pub(super) fn new(dims: &[Count], periods: &[bool], size: Rank) -> (Self, Rank) {
        assert!(
            dims.len() == periods.len(),
            "there are {} dimensions, but {} periods",
            dims.len(),
            periods.len()
        );
        let multiply = |product: Rank, &len| product.checked_mul(len).filter(|_| len >= 0);
        let Some(cells) = dims.iter().try_fold(1, multiply).filter(|&cells| cells <= size) else {
            panic!("{size} ranks cannot fill a grid of {dims:?}");
        };
        (Self(dims.iter().copied().zip(periods.iter().copied()).collect()), cells)
    }

    /// `None` if the place is beyond an edge that does not wrap.
    fn rank_at(&self, coordinates: impl Iterator<Item = i64>) -> Option<Rank> {
        self.0.iter().zip(coordinates).try_fold(0, |rank, (&(len, wraps), at)| {
            let wrapped = at.rem_euclid(len.into());
            (wraps || wrapped == at).then_some(rank * len + wrapped as Rank)
        })
    }
}

/// A grid, and this process's place on it.
#[derive(Debug)]
pub struct CartesianLayout {
    /// The length of each dimension.
    pub dims: Vec<Count>,
    /// Whether each wraps round.
    pub periods: Vec<bool>,
    /// This process's coordinates.
    pub coords: Vec<Count>,
}

/// A communicator whose processes lie on a grid.
///
/// The `unchecked` methods check all that the others do.
pub struct CartesianCommunicator(pub(super) Handle);

impl CartesianCommunicator {
    fn grid(&self) -> &Grid {
        self.0.grid.as_ref().expect("it is made only with one")
    }

    /// How many dimensions the grid has.
    pub fn num_dimensions(&self) -> Count {
        self.grid().0.len() as Count
    }

    /// The grid, and this process's place on it.
    pub fn get_layout(&self) -> CartesianLayout {
        let (dims, periods) = self.grid().0.iter().copied().unzip();
        CartesianLayout {
            dims,
            periods,
            coords: self.rank_to_coordinates(self.0.comm.rank() as Rank),
        }
    }

    /// The same, in slices that have an element for each dimension.
    #[track_caller]
    pub fn get_layout_into(&self, dims: &mut [Count], periods: &mut [bool], coords: &mut [Count]) {
        self.check_dimensions(&[dims.len(), periods.len(), coords.len()]);
        let layout = self.get_layout();
        dims.copy_from_slice(&layout.dims);
        periods.copy_from_slice(&layout.periods);
        coords.copy_from_slice(&layout.coords);
    }

    /// The rank at `coords`. In a dimension that wraps round, any coordinate is on the grid.
    #[track_caller]
    pub fn coordinates_to_rank(&self, coords: &[Count]) -> Rank {
        self.check_dimensions(&[coords.len()]);
        match self.grid().rank_at(coords.iter().map(|&it| it.into())) {
            Some(rank) => rank,
            None => panic!("{coords:?} is not on a grid of {:?}", self.get_layout().dims),
        }
    }

    /// Where `rank` lies.
    #[track_caller]
    pub fn rank_to_coordinates(&self, rank: Rank) -> Vec<Count> {
        let mut coordinates = vec![0; self.grid().0.len()];
        self.rank_to_coordinates_into(rank, &mut coordinates);
        coordinates
    }

    /// The same, in a slice that has an element for each dimension.
    #[track_caller]
    pub fn rank_to_coordinates_into(&self, rank: Rank, coords: &mut [Count]) {
        self.check_dimensions(&[coords.len()]);
        let mut rest = self.0.peer(rank) as Rank;
        for (coordinate, (len, _)) in coords.iter_mut().zip(&self.grid().0).rev() {
            (*coordinate, rest) = (rest % len, rest / len);
        }
    }

    /// The source and the destination of a shift by `displacement` along `dimension`. Each is `None` if it
    /// is beyond the grid's edge.
    #[track_caller]
    pub fn shift(&self, dimension: Count, displacement: Count) -> (Option<Rank>, Option<Rank>) {
        let (axis, own) = (natural("the dimension", dimension), self.get_layout().coords);
        assert!(axis < own.len(), "there is no dimension {axis} in a grid of {}", own.len());
        let moved_by = |steps: i64| {
            let moved =
                |(index, &at): (_, &Count)| i64::from(at) + if index == axis { steps } else { 0 };
            self.grid().rank_at(own.iter().enumerate().map(moved))
        };
        (moved_by(-i64::from(displacement)), moved_by(displacement.into()))
    }

    /// The processes that share this one's coordinates in every dimension that is not retained. It is
    /// collective.
    #[track_caller]
    pub fn subgroup(&self, retain: &[bool]) -> CartesianCommunicator {
        self.check_dimensions(&[retain.len()]);
        let own = self.get_layout().coords;
        let corner =
            own.iter().zip(retain).map(|(&at, &is_kept)| if is_kept { 0 } else { at.into() });
        let kept = self.grid().0.iter().zip(retain).filter(|(_, is_kept)| **is_kept);
        let grid = Grid(kept.map(|(dimension, _)| *dimension).collect());
        let SimpleCommunicator(handle) = split(&self.0, self.grid().rank_at(corner), 0, Some(grid))
            .expect("a corner is on the grid");
        Self(handle)
    }

    #[track_caller]
    fn check_dimensions(&self, lens: &[usize]) {
        let dimensions = self.grid().0.len();
        if let Some(len) = lens.iter().find(|&&len| len != dimensions) {
            panic!("a slice has {len} elements, but the grid has {dimensions} dimensions");
        }
    }
}

macro_rules! unchecked {
    ($($name:ident = $checked:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        impl CartesianCommunicator {$(
            #[doc = concat!("[`", stringify!($checked), "`](Self::", stringify!($checked), ").")]
            ///
            /// # Safety
            /// Nothing is required. It is `unsafe` because rsmpi's is.
            #[track_caller]
            pub unsafe fn $name(&self, $($argument: $type),*) $(-> $result)? {
                self.$checked($($argument),*)
            }
        )*}
    };
}

unchecked! {
    get_layout_into_unchecked = get_layout_into(dims: &mut [Count], periods: &mut [bool], coords: &mut [Count]);
    coordinates_to_rank_unchecked = coordinates_to_rank(coords: &[Count]) -> Rank;
    rank_to_coordinates_into_unchecked = rank_to_coordinates_into(rank: Rank, coords: &mut [Count]);
    shift_unchecked = shift(dimension: Count, displacement: Count) -> (Option<Rank>, Option<Rank>);
    subgroup_unchecked = subgroup(retain: &[bool]) -> CartesianCommunicator;
}
