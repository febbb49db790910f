//! Making new communicators from an old one.

use std::sync::atomic::Ordering;

use super::Communicator;
use super::caller::Caller;
use crate::control::{Command, Event};
use crate::types::{Call, Cause, ContextId, Derived, Fingerprint, Kind, Result};

/// The communicators along the axes of a grid of ranks, such as data x tensor.
#[derive(Clone, Debug)]
pub struct Mesh<C = Communicator> {
    axes: Vec<(String, C)>,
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

    /// Wraps each communicator in another type.
    #[doc(hidden)]
    pub fn map<D>(self, mut wrap: impl FnMut(C) -> D) -> Mesh<D> {
        Mesh { axes: self.axes.into_iter().map(|(name, axis)| (name, wrap(axis))).collect() }
    }
}

/// New communicators. These calls are collective. What they make has its own calls and messages, and
/// fails only for its own ranks.
impl Communicator {
    /// Groups the ranks that pass the same `colour`, ordered by `key` and then by rank. A rank that
    /// passes `None` gets none.
    #[track_caller]
    pub fn split(&self, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        let split = self.plan_split(self.caller(), Fingerprint::new(Kind::Split), colour, key)?;
        colour.map(|_| self.form_child(split)).transpose()
    }

    /// The same ranks in the same order, for another thread or a library to use.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        let fingerprint = Fingerprint::new(Kind::Duplicate);
        self.form_child(self.plan_split(self.caller(), fingerprint, Some(0), 0)?)
    }

    /// The ranks of this host, in their present order.
    #[track_caller]
    pub fn split_by_host(&self) -> Result<Self> {
        let (fingerprint, colour) =
            (Fingerprint::new(Kind::SplitByHost), self.local_ranks().next());
        self.form_child(self.plan_split(self.caller(), fingerprint, colour, 0)?)
    }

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
        let caller = self.caller();
        let fingerprint = Fingerprint::new(Kind::Mesh).digest(format!("{axes:?}").as_bytes());
        let is_repeated = |&index: &usize| axes[..index].iter().any(|it| it.0 == axes[index].0);
        if let Some((name, _)) = (0..axes.len()).find(is_repeated).map(|index| axes[index]) {
            return Err(caller.refuse(fingerprint, format!("the mesh has two axes named {name:?}")));
        }
        let mut stride = self.size();
        if axes.iter().try_fold(1usize, |cells, (_, len)| cells.checked_mul(*len)) != Some(stride) {
            let reason =
                format!("the mesh {axes:?} does not have one cell for each of {stride} ranks");
            return Err(caller.refuse(fingerprint, reason));
        }
        let along = |&(name, len): &(&str, usize)| {
            stride /= len;
            let first_of_line = self.rank() - self.rank() / stride % len * stride;
            let split = self.plan_split(caller, fingerprint, Some(first_of_line), 0)?;
            Ok((name.to_owned(), self.form_child(split)?))
        };
        Ok(Mesh { axes: axes.iter().map(along).collect::<Result<_>>()? })
    }

    /// Gathers every rank's colour and key, and finds this rank's part.
    pub(super) fn plan_split(
        &self,
        caller: Caller<'_>,
        fingerprint: Fingerprint,
        colour: Option<usize>,
        key: usize,
    ) -> Result<Split> {
        let (comm, own) =
            (self.comm(), [colour.is_some().into(), colour.unwrap_or(0) as u64, key as u64]);
        let count = comm.splits.fetch_add(1, Ordering::Relaxed);
        let context = comm.group.context.derive(Derived::Split(own[1]), count);
        let mut all = vec![[0; 3]; self.size()];
        let gathered = self.block_on(caller.all_gather_as(fingerprint, &[own], &mut all, None));
        // The gather may have succeeded on other ranks of this colour, who would wait for this one.
        if let (Err(error), Some(_)) = (&gathered, colour) {
            let cause = Cause::Withdrew(comm.process.me.id, error.kind().to_string());
            comm.process.control.send(Command::Gossip(Event::Failed(context, cause)));
        }
        gathered?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        Ok(Split { context, ranks, call: Call { fingerprint, seq: 0, site: caller.site } })
    }

    pub(super) fn form_child(&self, Split { ranks, context, call }: Split) -> Result<Self> {
        let (group, limit) = (self.group().select(context, &ranks), self.limit());
        Ok(Self::form((group, self.membership()?), call, limit)?.with_order(self.settings.order))
    }
}

/// This rank's part of a split.
pub(super) struct Split {
    /// The ranks that chose its colour, in their new order.
    pub ranks: Vec<usize>,
    context: ContextId,
    pub call: Call,
}
