//! The wire protocol that a process speaks: distworld's own, or that of MLX's ring.
//!
//! It is fixed when the process joins. It decides which calls exist, which backend a communicator
//! gets, and what carries its messages.

use std::sync::Arc;

use super::deferred::DeferredBackend;
use super::schedule::ScheduleBackend;
use super::shm::ShmBackend;
use super::{AnyBackend, MlxRing, OpResult, mlx_ring};
use crate::control::Control;
use crate::link::Links;
use crate::progress::{Doorbell, Interest};
use crate::reduce::{Dtype, Kernel, Op, Order, Reducer};
use crate::transport::{TransportKind, classify};
use crate::types::{Call, ErrorKind, Group};
use crate::util::SpinLock;

pub(crate) enum Protocol {
    Native(Native),
    MlxRing(Arc<MlxRing>),
}

/// What distworld's own protocol runs on.
pub(crate) struct Native {
    pub links: Arc<SpinLock<Links>>,
    pub control: Arc<Control>,
    /// A process that can have no peers has none.
    pub doorbell: Option<Arc<Doorbell>>,
}

impl Protocol {
    /// What a thread that parks must watch, beside the links.
    pub(crate) fn interests(&self) -> Vec<Interest> {
        self.bare_messages().map_or(Vec::new(), MlxRing::interests)
    }

    /// Makes a new communicator's backend, with its segment if it is to have one. Collective.
    pub(crate) async fn open_backend(&self, group: &Group) -> OpResult<AnyBackend> {
        match self.backend(group) {
            AnyBackend::Deferred(DeferredBackend { links, control, doorbell, .. }) => {
                Ok(match ShmBackend::new(group, control, doorbell).await? {
                    Some(backend) => AnyBackend::Shm(backend),
                    None => AnyBackend::Schedule(ScheduleBackend::new(group, links)),
                })
            }
            backend => Ok(backend),
        }
    }

    /// Makes a backend that needs nothing of the other ranks or of the system until its first call.
    pub(crate) fn backend(&self, group: &Group) -> AnyBackend {
        match (self, self.transport(group)) {
            (
                Self::Native(Native { links, control, doorbell: Some(doorbell) }),
                TransportKind::Shm,
            ) => AnyBackend::Deferred(DeferredBackend::new(
                links.clone(),
                control.clone(),
                doorbell.clone(),
            )),
            (Self::Native(it), _) => {
                AnyBackend::Schedule(ScheduleBackend::new(group, it.links.clone()))
            }
            (Self::MlxRing(ring), _) => AnyBackend::MlxRing(ring.clone()),
        }
    }

    pub(crate) fn transport(&self, group: &Group) -> TransportKind {
        match self {
            Self::Native(_) => classify(&group.members),
            Self::MlxRing(_) => TransportKind::MlxRing,
        }
    }

    /// What a built-in operator does to `dtype`, if it is defined. `ranks` is what a mean divides by.
    #[inline(always)]
    pub(crate) fn reducer(
        &self,
        dtype: Dtype,
        op: Op,
        order: Order,
        ranks: usize,
    ) -> Option<Reducer<'static>> {
        if let Self::MlxRing(_) = self
            && let Some(comparison) = mlx_ring::comparison(dtype, op)
        {
            return Some(Reducer::User(*comparison));
        }
        Some(Reducer::BuiltIn(Kernel::new(dtype, op, ranks)?, order))
    }

    /// Refuses a collective, a spawn or a shrink that the protocol lacks. It sees the calls in the order
    /// in which they were made, and each collective that it admits must then be run.
    #[inline]
    pub(crate) fn admit(&self, call: &Call) -> Result<(), ErrorKind> {
        match self {
            Self::Native(_) => Ok(()),
            Self::MlxRing(ring) => ring.admit(call),
        }
    }

    /// A communicator has failed or been closed on this rank.
    pub(crate) fn on_failure(&self) {
        match self {
            // The control plane tells the peers.
            Self::Native(_) => {}
            Self::MlxRing(ring) => ring.close(),
        }
    }

    /// What an error that blames a rank must add, if the protocol cannot be sure of that rank.
    pub(crate) fn caveat(&self) -> Option<&'static str> {
        matches!(self, Self::MlxRing(_)).then_some(mlx_ring::CAVEAT)
    }

    /// What carries messages, if not the links. Such messages are bare bytes, with no envelope, and each
    /// is a future.
    #[inline]
    pub(crate) fn bare_messages(&self) -> Option<&MlxRing> {
        match self {
            Self::Native(_) => None,
            Self::MlxRing(ring) => Some(ring),
        }
    }
}
