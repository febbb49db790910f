//! Backends: each carries out the collectives of one communicator.
//!
//! | Backend | Serves |
//! |---|---|
//! | `shm` | Ranks that all share memory. It has collectives of its own, in one segment. |
//! | `schedule` | Any other ranks. It runs generated steps over the links. |
//! | `deferred` | A split whose ranks all share memory: `schedule` at first, and `shm` once it is worth a segment. |
//! | `mlx_ring` | A process in a ring of MLX's, which has no links. |
//!
//! [`Protocol`] chooses among them, from facts that all ranks share, and says what carries messages. The
//! layers above use only it and [`Backend`]. `crate::tests::backends` checks each against the
//! trait's rules.

mod buffers;
mod collective;
mod count_check;
mod deferred;
mod large_elements;
mod mlx_ring;
mod protocol;
mod reduce_buffers;
mod schedule;
mod shm;
mod subtrees;

pub(crate) use buffers::{Input, Output, Slices};
pub(crate) use collective::{Collective, Compound, Parts};
#[cfg(test)]
pub(crate) use deferred::LACKS_MEMORY;
pub(crate) use mlx_ring::MlxRing;
pub(crate) use protocol::{Native, Protocol};
pub(crate) use reduce_buffers::ReduceBuffers;
pub(crate) use shm::{SegmentSlice, largest_segment};
pub(crate) use subtrees::{Forest, Values, subtrees};

use crate::transport::LinkError;
use crate::types::{Call, Cause, ErrorKind, Fingerprint, Group};

/// Every rank gives its backend the same collectives in the same order, one at a time.
pub(crate) trait Backend {
    /// Tries to finish a short call at once: with no future, no long wait, no error and no code of the
    /// user's. Returns whether it did. If not, [`run`](Self::run) comes next, with the same arguments.
    fn try_fast_path(&mut self, _: &Group, _: &Call, _: &mut Collective<'_>) -> bool {
        false
    }

    /// Returns `Ok` only after every rank has entered the call (on MLX's ring, only if the call moves
    /// data). The future may be dropped at any poll, and must then leave no pointer to the call's
    /// buffers. After that or an error, no call follows.
    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult;
}

/// Any one backend. It is an enum and not a `dyn Backend` so that a call allocates no future.
pub(crate) enum AnyBackend {
    Shm(shm::ShmBackend),
    Schedule(schedule::ScheduleBackend),
    Deferred(deferred::DeferredBackend),
    MlxRing(std::sync::Arc<MlxRing>),
}

impl Backend for AnyBackend {
    #[inline(always)]
    fn try_fast_path(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> bool {
        match self {
            Self::Shm(backend) => backend.try_fast_path(group, call, work),
            Self::Schedule(backend) => backend.try_fast_path(group, call, work),
            Self::Deferred(backend) => backend.try_fast_path(group, call, work),
            Self::MlxRing(backend) => backend.try_fast_path(group, call, work),
        }
    }

    #[inline]
    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult {
        if let Self::Deferred(backend) = self
            && backend.has_earned_segment(work)
        {
            *self = Box::pin(backend.attach(group, call)).await?;
        }
        match self {
            Self::Shm(backend) => backend.run(group, call, work).await,
            Self::Deferred(backend) => backend.run(group, call, work).await,
            Self::Schedule(backend) => backend.run(group, call, work).await,
            Self::MlxRing(backend) => Box::pin(backend.run(group, call, work)).await,
        }
    }
}

/// Runs any collective. One that takes several steps runs them all under the fingerprint of `call`.
#[inline]
pub(crate) async fn run_collective(
    backend: &mut AnyBackend,
    group: &Group,
    call: &Call,
    work: &mut Collective<'_>,
) -> OpResult {
    match work {
        Collective::Compound(work) => {
            return Box::pin(subtrees::run(backend, group, call, work)).await;
        }
        Collective::Exchange { longest: None, .. } => {
            Box::pin(count_check::check_counts(backend, group, call, work)).await?
        }
        _ if large_elements::is_needed(work) => {
            return Box::pin(large_elements::run(backend, group, call, work)).await;
        }
        _ => {}
    }
    backend.run(group, call, work).await
}

pub(crate) type OpResult<T = ()> = Result<T, OpError>;

/// Why an operation cannot go on, as far as its data shows. The runtime turns it into the user's error.
pub(crate) enum OpError {
    /// This rank made another call.
    Mismatch { rank: usize, theirs: Fingerprint },
    /// The operation needs this rank, from which nothing more will come.
    PeerGone { rank: usize, link: LinkError },
    /// Fails the communicator, for a cause that is known in full.
    Cause(Box<Cause>),
    /// Fails the communicator, with this error on this rank.
    Fatal(Box<ErrorKind>),
    /// Ends this call alone.
    Local(Box<ErrorKind>),
}

impl From<ErrorKind> for OpError {
    fn from(kind: ErrorKind) -> Self {
        Self::Fatal(Box::new(kind))
    }
}
