//! Carries out a described collective, by means chosen only from facts that all ranks share.
//!
//! A communicator on one host has collectives of its own in shared memory. Any other runs
//! schedules over links, which themselves use shared memory inside a host.

mod collective;
mod count_check;
pub(crate) mod mlx_ring;
mod schedule;
mod shm;
mod subtrees;

use crate::reduce::{Reducer, UserOp};
pub(crate) use collective::{Collective, Compound, Parts};
pub(crate) use shm::SegmentSlice;
pub(crate) use subtrees::{Forest, Values, subtrees};

use crate::transport::LinkError;
use crate::types::{Call, Cause, ErrorKind, Fingerprint, Group};

/// Why an operation cannot go on, as far as the data plane can tell.
pub(crate) enum OpError {
    Mismatch {
        rank: usize,
        theirs: Fingerprint,
    },
    /// It needs this rank, from which nothing more will come.
    Gone {
        rank: usize,
        link: LinkError,
    },
    /// Something that must fail the communicator.
    Cause(Box<Cause>),
    /// Something that the caller is simply told.
    Error(Box<ErrorKind>),
}

impl From<ErrorKind> for OpError {
    fn from(kind: ErrorKind) -> Self {
        Self::Error(Box::new(kind))
    }
}

pub(crate) enum Engine {
    Shared(shm::Engine),
    Scheduled(schedule::Engine),
}

impl Engine {
    /// Collective over the roster.
    pub(crate) async fn new(group: &Group) -> Result<Self, OpError> {
        let first = &group.members[0];
        if group.size() > 1 && group.members.iter().all(|member| member.shares_memory_with(first)) {
            Ok(Self::Shared(shm::Engine::new(group).await?))
        } else {
            Ok(Self::Scheduled(schedule::Engine::new(group)))
        }
    }

    /// Returns whether the call is done. If not, [`run`](Self::run) must come next, with the same call.
    #[inline(always)]
    pub(crate) fn try_at_once(
        &mut self,
        group: &Group,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> bool {
        let Self::Shared(engine) = self else { return false };
        engine.try_at_once(group, call.fingerprint, work)
    }

    /// Returns `Ok` only after every rank has entered the same call.
    #[inline]
    pub(crate) async fn run(
        &mut self,
        group: &Group,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> Result<(), OpError> {
        match work {
            Collective::Compound(work) => {
                return Box::pin(subtrees::run(self, group, call, work)).await;
            }
            Collective::Exchange { longest: None, .. } => {
                Box::pin(count_check::check_counts(self, group, call, work)).await?
            }
            _ => {}
        }
        self.run_part(group, call, work).await
    }

    /// Runs a collective that is made of no others, under the fingerprint of the call that it serves.
    #[inline]
    async fn run_part(
        &mut self,
        group: &Group,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> Result<(), OpError> {
        match self {
            Self::Shared(engine) => engine.run(group, call.fingerprint, work).await,
            Self::Scheduled(engine) => engine.run(group, call.fingerprint, work).await,
        }
    }
}
