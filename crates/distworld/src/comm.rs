//! The handle that programs hold: a communicator, and what the launcher said of this process.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

#[cfg(feature = "nccl")]
use dist_comm::device::{DeviceComm, DeviceCommCache, DeviceOptions};
use dist_comm::{Communicator, Dtype, Order, Result};
use dist_env::Launcher;
use dist_rdzv::guest::LeakOnFork;
use dist_spawn::Member;

/// A group of ranks. Its collectives and messages are the methods of [`Communicator`].
///
/// Clones are cheap and mean the same group. Dropping the last handle leaves the group gracefully,
/// and tells the other ranks so; there is no call to finalize.
#[derive(Clone)]
pub struct Comm {
    /// Fields drop in order. This one is first, so that pending GPU calls finish before the group
    /// closes.
    #[cfg(feature = "nccl")]
    device_comm_cache: DeviceCommCache,
    /// The communicator, if it was derived from the world's by a split, a shrink or the like.
    /// `None` stands for the world's own.
    derived: Option<Communicator>,
    /// The world. Every group keeps it alive, so that a later `init` finds it and does not join
    /// again. A forked child never lets go of it, so that `init` there always finds out what it is.
    member: LeakOnFork<Arc<Member>>,
    /// Whether the group has the world's ranks in the world's order, so that the launcher's local
    /// rank and size hold for it.
    has_world_layout: bool,
}

/// The groups along the axes of a grid of ranks, from [`Comm::mesh`].
pub type Mesh = dist_comm::Mesh<Comm>;

impl Comm {
    pub(crate) fn world(member: Arc<Member>) -> Self {
        Self {
            #[cfg(feature = "nccl")]
            device_comm_cache: member.device_comm_cache(),
            derived: None,
            member: LeakOnFork::new(member),
            has_world_layout: true,
        }
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.member
    }

    pub(crate) fn downgrade(&self) -> Weak<Member> {
        Arc::downgrade(&self.member)
    }

    pub(crate) fn wrap(&self, derived: Communicator) -> Self {
        Self {
            #[cfg(feature = "nccl")]
            device_comm_cache: DeviceCommCache::default(),
            derived: Some(derived),
            member: self.member.clone(),
            has_world_layout: false,
        }
    }

    /// This process's device, as an index among those that it can see. It is the one that the config
    /// names, or else `DIST_DEVICE`, or else follows the local rank and `CUDA_VISIBLE_DEVICES`; `None`
    /// if that variable hides them all.
    pub fn device(&self) -> Option<usize> {
        self.member.device
    }

    /// The group's ranks on their GPUs, each on its [`device`](Self::device).
    ///
    /// A group's first call forms the communicator, and is collective; under the backend `nccl`, the
    /// world's is formed while joining. Later calls return the same one, even if it has failed, with
    /// this handle's reduction order. The group keeps it until its last handle is dropped.
    ///
    /// # Errors
    /// Those of [`DeviceComm::new`], which forms a further one.
    #[cfg(feature = "nccl")]
    #[track_caller]
    pub fn device_comm(&self) -> Result<DeviceComm> {
        self.device_comm_cache.get_or_form(self, self.device_options())
    }

    /// The options that [`device_comm`](Self::device_comm) uses, to adjust for [`DeviceComm::new`]:
    /// this process's [`device`](Self::device), and the timeout for joining.
    #[cfg(feature = "nccl")]
    pub fn device_options(&self) -> DeviceOptions {
        self.member.device_options()
    }

    /// The job's seed, from `DIST_SEED` or the config; 0 if neither gives one.
    pub fn seed(&self) -> u64 {
        self.member.seed
    }

    /// The job's name, from `DIST_JOB_ID`, the config or the launcher.
    pub fn job_id(&self) -> Option<&str> {
        self.member.job_id.as_ref().map(|id| id.as_str())
    }

    /// What started this process. Self-spawned ranks have [`Launcher::Distworld`].
    pub fn launcher(&self) -> Option<Launcher> {
        self.member.launcher
    }

    /// This rank's index among the group's ranks on its node. In the world, that is the
    /// launcher's local rank, whereas [`Communicator::local_rank`] always counts by host.
    pub fn local_rank(&self) -> usize {
        if self.has_world_layout { self.member.local_rank } else { (**self).local_rank() }
    }

    /// The number of the group's ranks on this node.
    pub fn local_size(&self) -> usize {
        if self.has_world_layout { self.member.local_size } else { (**self).local_size() }
    }

    /// See [`Communicator::split`].
    #[track_caller]
    pub fn split(&self, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        Ok((**self).split(colour, key)?.map(|derived| self.wrap(derived)))
    }

    /// See [`Communicator::split_by_host`].
    #[track_caller]
    pub fn split_by_host(&self) -> Result<Self> {
        Ok(self.wrap((**self).split_by_host()?))
    }

    /// See [`Communicator::duplicate`].
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self { has_world_layout: self.has_world_layout, ..self.wrap((**self).duplicate()?) })
    }

    /// See [`Communicator::with_order`].
    #[must_use]
    pub fn with_order(&self, order: Order) -> Self {
        self.view((**self).with_order(order))
    }

    /// See [`Communicator::with_timeout`].
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.view((**self).with_timeout(timeout))
    }

    /// See [`Communicator::with_location`].
    #[must_use]
    pub fn with_location(&self, file: &str, line: u32) -> Self {
        self.view((**self).with_location(file, line))
    }

    /// See [`Communicator::with_synchronous_sends`].
    #[must_use]
    pub fn with_synchronous_sends(&self) -> Self {
        self.view((**self).with_synchronous_sends())
    }

    /// See [`Communicator::with_partial_receives`].
    #[must_use]
    pub fn with_partial_receives(&self) -> Self {
        self.view((**self).with_partial_receives())
    }

    /// See [`Communicator::with_dtype`].
    #[must_use]
    pub fn with_dtype(&self, dtype: Dtype) -> Self {
        self.view((**self).with_dtype(dtype))
    }

    /// See [`Communicator::with_signature`].
    #[must_use]
    pub fn with_signature(&self, signature: u32) -> Self {
        self.view((**self).with_signature(signature))
    }

    /// The same group, through another handle to its communicator.
    fn view(&self, handle: Communicator) -> Self {
        Self { derived: Some(handle), ..self.clone() }
    }

    /// The survivors of a failure, in their old order. See [`Communicator::shrink`].
    ///
    /// Pass the new communicator to the code that needs it: [`init`](crate::init) and
    /// [`default_group`](crate::default_group) never return it.
    #[track_caller]
    pub fn shrink(&self) -> Result<Self> {
        let survivors = (**self).shrink()?;
        // The new communicator may have failed already, and the blame for that must stand.
        if survivors.health().is_ok() {
            self.member.report_recovery();
        }
        Ok(self.wrap(survivors))
    }

    /// Admits the processes that wait to join, ranked last. See [`Communicator::grow`], and
    /// [`Elastic`](crate::Elastic) for a loop that calls it.
    #[track_caller]
    pub fn grow(&self) -> Result<Self> {
        self.grow_to(usize::MAX)
    }

    #[track_caller]
    pub(crate) fn grow_to(&self, max_size: usize) -> Result<Self> {
        let grown = (**self).grow_to(max_size)?;
        Ok(if grown.size() == self.size() { self.clone() } else { self.wrap(grown) })
    }

    /// Whether this process joined the job while it was running, by `DIST_JOIN`. Its `init` then returned what
    /// the others got from [`grow`](Self::grow).
    pub fn is_newcomer(&self) -> bool {
        self.member.is_newcomer
    }

    /// See [`Communicator::mesh`].
    #[track_caller]
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        Ok((**self).mesh(axes)?.map(|derived| self.wrap(derived)))
    }

    /// See [`Communicator::periodic_mesh`].
    #[track_caller]
    pub fn periodic_mesh(&self, axes: &[(&str, usize, bool)]) -> Result<Mesh> {
        Ok((**self).periodic_mesh(axes)?.map(|derived| self.wrap(derived)))
    }

    /// See [`Communicator::subgroup`].
    #[track_caller]
    pub fn subgroup(&self, ranks: &[usize], tag: u32) -> Result<Self> {
        Ok(self.wrap((**self).subgroup(ranks, tag)?))
    }
}

impl Deref for Comm {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        self.derived.as_ref().unwrap_or(&self.member.communicator)
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("launcher", &self.launcher())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
