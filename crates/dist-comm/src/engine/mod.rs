//! Carries out a described collective, by means chosen only from facts that all ranks share.
//!
//! A communicator on one host has collectives of its own in shared memory. Any other runs
//! schedules over links, which themselves use shared memory inside a host.

mod audit;
mod collective;
mod reducer;
mod schedule;
mod shm;
mod subtrees;

pub(crate) use collective::{Collective, Compound, Parts};
pub(crate) use reducer::{MAX_USER_ELEMENT, Reducer, UserOp};
pub(crate) use shm::Portion;
pub(crate) use subtrees::{Forest, Values, subtrees};

use crate::call::{Call, Fingerprint};
use crate::error::ErrorKind;
use crate::group::Cause;
use crate::link::Broken;
use crate::process::Roster;

/// Why an operation cannot go on, as far as the data plane can tell.
pub(crate) enum Stop {
    Mismatch {
        rank: usize,
        theirs: Fingerprint,
    },
    /// It needs this rank, from which nothing more will come.
    Gone {
        rank: usize,
        link: Broken,
    },
    /// Something that must fail the communicator.
    Cause(Box<Cause>),
    /// Something that the caller is simply told.
    Error(Box<ErrorKind>),
}

impl From<ErrorKind> for Stop {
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
    pub(crate) async fn new(roster: &Roster) -> Result<Self, Stop> {
        let first = &roster.members[0];
        if roster.size() > 1 && roster.members.iter().all(|member| member.shares_memory_with(first))
        {
            Ok(Self::Shared(shm::Engine::new(roster).await?))
        } else {
            Ok(Self::Scheduled(schedule::Engine::new(roster)))
        }
    }

    /// Returns whether the call is done. If not, [`run`](Self::run) must come next, with the same call.
    #[inline(always)]
    pub(crate) fn try_at_once(
        &mut self,
        roster: &Roster,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> bool {
        let Self::Shared(engine) = self else { return false };
        engine.try_at_once(roster, call.fingerprint, work)
    }

    /// Returns `Ok` only after every rank has entered the same call.
    #[inline]
    pub(crate) async fn run(
        &mut self,
        roster: &Roster,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> Result<(), Stop> {
        match work {
            Collective::Compound(work) => {
                return Box::pin(subtrees::run(self, roster, call, work)).await;
            }
            Collective::Exchange { longest: None, .. } => {
                Box::pin(audit::check_counts(self, roster, call, work)).await?
            }
            _ => {}
        }
        self.run_part(roster, call, work).await
    }

    /// Runs a collective that is made of no others, under the fingerprint of the call that it serves.
    #[inline]
    async fn run_part(
        &mut self,
        roster: &Roster,
        call: &Call,
        work: &mut Collective<'_>,
    ) -> Result<(), Stop> {
        match self {
            Self::Shared(engine) => engine.run(roster, call.fingerprint, work).await,
            Self::Scheduled(engine) => engine.run(roster, call.fingerprint, work).await,
        }
    }
}
