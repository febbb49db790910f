//! Grids of ranks, in row-major order: the communicators along their axes, and who lies where.

use crate::api::Communicator;
use crate::types::{Call, Error, ErrorKind, Fingerprint, Kind, Result, Site};

/// The communicators along the axes of a grid of ranks, such as data x tensor.
///
/// Where its methods take or give a rank, that is a rank of the communicator that it was made from.
#[derive(Clone, Debug)]
pub struct Mesh<C = Communicator> {
    axes: Vec<(String, C)>,
    /// One for each axis.
    extents: Vec<Extent>,
    rank: usize,
    size: usize,
}

#[derive(Clone, Copy, Debug)]
struct Extent {
    len: usize,
    /// How far apart the ranks of two neighbours along the axis are.
    stride: usize,
    is_periodic: bool,
}

impl Extent {
    fn coordinate(self, rank: usize) -> usize {
        rank / self.stride % self.len
    }

    /// The rank that differs from `rank` only in having the coordinate 0 on this axis.
    fn first_of_line(self, rank: usize) -> usize {
        rank - self.coordinate(rank) * self.stride
    }

    /// What `coordinate` adds to a rank; `None` past an edge.
    fn offset(self, coordinate: i128) -> Option<usize> {
        let wrapped = coordinate.rem_euclid(self.len as i128);
        (self.is_periodic || wrapped == coordinate).then_some(wrapped as usize * self.stride)
    }
}

impl<C> Mesh<C> {
    /// The ranks that differ from this one only along the axis `name`. This rank's number there is its
    /// coordinate on the axis.
    pub fn axis(&self, name: &str) -> Option<&C> {
        self.axes().find(|(axis, _)| *axis == name).map(|(_, communicator)| communicator)
    }

    /// Every axis with its name, in the order in which they were given.
    pub fn axes(&self) -> impl ExactSizeIterator<Item = (&str, &C)> {
        self.axes.iter().map(|(name, communicator)| (name.as_str(), communicator))
    }

    /// Where `rank` lies: a coordinate for each axis.
    ///
    /// # Errors
    /// If there is no such rank.
    #[doc(alias = "MPI_Cart_coords")]
    #[track_caller]
    pub fn coordinates(&self, rank: usize) -> Result<Vec<usize>> {
        if rank >= self.size {
            return Err(self.refusal(format!("there is no rank {rank} in a mesh of {}", self.size)));
        }
        Ok(self.extents.iter().map(|extent| extent.coordinate(rank)).collect())
    }

    /// The rank at `coordinates`, which wrap around on a periodic axis. `None` past the edge of any other.
    ///
    /// # Errors
    /// Unless there is one coordinate for each axis.
    #[doc(alias = "MPI_Cart_rank")]
    #[track_caller]
    pub fn rank_at(&self, coordinates: &[isize]) -> Result<Option<usize>> {
        let axes = self.extents.len();
        if coordinates.len() != axes {
            let reason = format!(
                "the mesh got the coordinates {coordinates:?}, but needs one for each of its {axes} axes"
            );
            return Err(self.refusal(reason));
        }
        Ok(self.extents.iter().zip(coordinates).map(|(it, &at)| it.offset(at as i128)).sum())
    }

    /// The source and the destination of this rank, when all ranks pass data `displacement` steps up the
    /// axis `name`. Either is `None` if it lies past the edge of an axis that is not periodic.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let ring = world.periodic_mesh(&[("x", world.size(), true)])?;
    /// let (Some(source), Some(dest)) = ring.shift("x", 1)? else { unreachable!("a ring has no edge") };
    /// let mut from_left = [0usize];
    /// world.send_recv(&[world.rank()], dest, 0, &mut from_left, source, 0)?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no such axis.
    #[doc(alias = "MPI_Cart_shift")]
    #[track_caller]
    pub fn shift(&self, name: &str, displacement: isize) -> Result<(Option<usize>, Option<usize>)> {
        let Some(axis) = self.axes().position(|(axis, _)| axis == name) else {
            let names: Vec<_> = self.axes().map(|(axis, _)| axis).collect();
            return Err(self.refusal(format!("the mesh has no axis {name:?}, only {names:?}")));
        };
        let (extent, steps) = (self.extents[axis], displacement as i128);
        let (first, own) = (extent.first_of_line(self.rank), extent.coordinate(self.rank) as i128);
        let rank_at = |coordinate| extent.offset(coordinate).map(|offset| first + offset);
        Ok((rank_at(own - steps), rank_at(own + steps)))
    }

    /// Wraps each communicator in another type.
    #[doc(hidden)]
    pub fn map<D>(self, mut wrap: impl FnMut(C) -> D) -> Mesh<D> {
        let Self { axes, extents, rank, size } = self;
        let axes = axes.into_iter().map(|(name, axis)| (name, wrap(axis))).collect();
        Mesh { axes, extents, rank, size }
    }

    #[track_caller]
    fn refusal(&self, reason: String) -> Error {
        let call = Call::unnumbered(Kind::Mesh, Site::caller());
        Error::on_rank(ErrorKind::InvalidArgument(reason), self.rank, self.size, Some(call), None)
    }
}

/// Grids. These calls are collective.
impl Communicator {
    /// Lays the ranks out on a grid with these named axes, whose lengths multiply to `size()`.
    /// Neighbouring ranks differ along the last axis, so name last the one that talks the most.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let mesh = world.mesh(&[("data", world.size()), ("tensor", 1)])?;
    /// assert_eq!(mesh.axis("data").unwrap().rank(), world.rank());
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[track_caller]
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        self.periodic_mesh(&Vec::from_iter(axes.iter().map(|&(name, len)| (name, len, false))))
    }

    /// Like [`mesh`](Self::mesh), but each axis also says whether it is periodic: whether its last rank
    /// and its first are neighbours, for [`Mesh::shift`] and [`Mesh::rank_at`].
    #[doc(alias = "MPI_Cart_create")]
    #[track_caller]
    pub fn periodic_mesh(&self, axes: &[(&str, usize, bool)]) -> Result<Mesh> {
        let (caller, rank, size) = (self.caller(), self.rank(), self.size());
        let fingerprint = Fingerprint::new(Kind::Mesh).digest(format!("{axes:?}").as_bytes());
        let is_repeated = |&index: &usize| axes[..index].iter().any(|it| it.0 == axes[index].0);
        if let Some((name, ..)) = (0..axes.len()).find(is_repeated).map(|index| axes[index]) {
            return Err(caller.refuse(fingerprint, format!("the mesh has two axes named {name:?}")));
        }
        if axes.iter().try_fold(1usize, |cells, (_, len, _)| cells.checked_mul(*len)) != Some(size)
        {
            let axes: Vec<_> = axes.iter().map(|&(name, len, _)| (name, len)).collect();
            let reason =
                format!("the mesh {axes:?} does not have one cell for each of {size} ranks");
            return Err(caller.refuse(fingerprint, reason));
        }
        let (mut mesh, mut stride) =
            (Mesh { axes: Vec::new(), extents: Vec::new(), rank, size }, size);
        for &(name, len, is_periodic) in axes {
            stride /= len;
            let extent = Extent { len, stride, is_periodic };
            let split =
                self.plan_split(caller, fingerprint, Some(extent.first_of_line(rank)), 0)?;
            mesh.axes.push((name.to_owned(), self.form_child(split)?));
            mesh.extents.push(extent);
        }
        Ok(mesh)
    }
}
