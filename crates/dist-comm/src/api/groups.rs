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
        Mesh {
            axes: self
                .axes
                .into_iter()
                .map(|(name, communicator)| (name, wrap(communicator)))
                .collect(),
        }
    }
}

/// New communicators. These calls are collective. What they make has its own calls and messages, and
/// fails only for its own ranks.
impl Communicator {
    /// Groups the ranks that pass the same `colour`, ordered by `key` and then by rank. A rank that
    /// passes `None` gets none.
    #[track_caller]
    pub fn split(&self, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        let wishes =
            self.gather_wishes(self.caller(), Fingerprint::new(Kind::Split), colour, key)?;
        colour.map(|_| self.form_child(wishes)).transpose()
    }

    /// The same ranks in the same order, for another thread or a library to use.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        self.form_child(self.gather_wishes(
            self.caller(),
            Fingerprint::new(Kind::Duplicate),
            Some(0),
            0,
        )?)
    }

    /// The ranks of this host, in their present order.
    #[track_caller]
    pub fn split_by_host(&self) -> Result<Self> {
        self.form_child(self.gather_wishes(
            self.caller(),
            Fingerprint::new(Kind::SplitByHost),
            self.local_ranks().next(),
            0,
        )?)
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
        let repeated = axes
            .iter()
            .enumerate()
            .find(|(index, axis)| axes[..*index].iter().any(|other| other.0 == axis.0));
        let refusal = if let Some((_, (name, _))) = repeated {
            Some(format!("the mesh has two axes named {name:?}"))
        } else {
            let cells = axes.iter().try_fold(1usize, |cells, (_, len)| cells.checked_mul(*len));
            (cells != Some(self.size())).then(|| {
                format!(
                    "the mesh {axes:?} does not have one cell for each of {} ranks",
                    self.size()
                )
            })
        };
        if let Some(reason) = refusal {
            return Err(self.comm().refuse(fingerprint, caller.site, reason));
        }
        let mut stride = self.size();
        let along = |&(name, len): &(&str, usize)| {
            stride /= len;
            let first_of_line = self.rank() - self.rank() / stride % len * stride;
            Ok((
                name.to_owned(),
                self.form_child(self.gather_wishes(
                    caller,
                    fingerprint,
                    Some(first_of_line),
                    0,
                )?)?,
            ))
        };
        Ok(Mesh { axes: axes.iter().map(along).collect::<Result<_>>()? })
    }

    pub(super) fn gather_wishes(
        &self,
        caller: Caller<'_>,
        fingerprint: Fingerprint,
        colour: Option<usize>,
        key: usize,
    ) -> Result<Wishes> {
        let (comm, tint) = (self.comm(), colour.unwrap_or(0) as u64);
        let time = comm.splits.fetch_add(1, Ordering::Relaxed);
        let context = comm.group.context().derive(Derived::Part { colour: tint }, time);
        let own = [u64::from(colour.is_some()), tint, key as u64];
        let mut all = vec![[0; 3]; self.size()];
        self.block_on(caller.all_gather_as(fingerprint, &[own], &mut all, None)).inspect_err(
            |error| {
                // It may have succeeded on others of this colour, who would wait for this rank.
                if colour.is_some() {
                    let cause = Cause::Withdrew(comm.group.process.me.id, error.kind().to_string());
                    comm.group
                        .process
                        .tell_control(Command::Announce(Event::Failed(context, cause)));
                }
            },
        )?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        Ok(Wishes { context, ranks, call: Call { fingerprint, seq: 0, site: caller.site } })
    }

    pub(super) fn form_child(&self, Wishes { ranks, context, call }: Wishes) -> Result<Self> {
        let parent = &self.comm().group;
        let group = parent.select(context, ranks);
        Ok(Self::form(group, self.membership()?, call, parent.process.options.op_timeout)?
            .with_order(self.order))
    }
}

/// The ranks that chose this rank's colour, in their new order.
pub(super) struct Wishes {
    pub ranks: Vec<usize>,
    context: ContextId,
    pub call: Call,
}
