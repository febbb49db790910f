//! One communicator's state in one process: its members, its calls and its failure.
//!
//! Invariant: a group that has failed stays failed, and keeps its first cause.

mod at_once;
mod cause;
mod form;
mod journal;
mod messages;
mod shrink;
mod turn;
mod watch;

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

pub(crate) use cause::{Cause, Claim};
pub(crate) use journal::describe_recent_calls;
pub use messages::Status;
pub(crate) use messages::Wanted;

use crate::call::Call;
use crate::control::{Command, Fact};
use crate::error::{Error, ErrorKind};
use crate::id::{IdMap, ProcessId};
use crate::link::Closing;
use crate::lock;
use crate::mlx_ring::{self, Ring};
use crate::process::{Departure, Roster};
use journal::{Dispute, Journal};

pub(crate) struct Group {
    pub roster: Roster,
    ranks: IdMap<ProcessId, usize>,
    failure: OnceLock<ErrorKind>,
    journal: Mutex<Journal>,
    shrinks: shrink::Shrinks,
    /// How often it has been divided.
    pub splits: AtomicU64,
}

impl Group {
    #[inline]
    pub(crate) fn failure(&self) -> Option<&ErrorKind> {
        self.failure.get()
    }

    #[inline]
    pub(crate) fn mlx_ring(&self) -> Option<&Ring> {
        self.roster.node.mlx_ring.as_deref()
    }

    /// Makes the error that a caller gets.
    #[cold]
    pub(crate) fn error(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        let (roster, local, kind) = (&self.roster, self.roster.local(), self.take_sides(kind));
        if let Some(culprit) = kind.blamed().and_then(|peer| roster.member(peer)) {
            roster.node.blame(culprit);
        }
        let caveat = self.mlx_ring().and(kind.culprit()).map(|_| mlx_ring::CAVEAT);
        let error = Error::witnessed(kind, roster.rank - local.start, local.len(), call);
        if call.is_some() && error.culprit().is_some() {
            tracing::info!(%error, "a call failed");
        }
        error.with_caveat(caveat)
    }

    /// Fails the communicator on every rank. Returns its first cause, which may be an earlier one.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause) -> ErrorKind {
        if self.failure().is_none() {
            // Sent before the failure shows here, so that it is ahead of the goodbye that may follow.
            self.roster.node.tell_control(Command::Announce(Fact::Failed(
                self.roster.context(),
                cause.clone(),
            )));
        }
        self.on_failure(&cause)
    }

    /// Fails it for a reason of this rank's own, which the others hear as text.
    #[cold]
    pub(crate) fn fail_with(&self, kind: ErrorKind) -> ErrorKind {
        if self.failure().is_none() {
            let cause = Cause::Failed(self.roster.rank, kind.to_string());
            self.roster
                .node
                .tell_control(Command::Announce(Fact::Failed(self.roster.context(), cause)));
        }
        self.fail_here(kind)
    }

    pub(crate) fn fail_by_panic(&self) {
        self.fail(Cause::Departed(self.roster.rank, Departure::Panicked));
    }

    /// Fails it on this rank alone.
    pub(crate) fn fail_here(&self, kind: ErrorKind) -> ErrorKind {
        let first = self.failure.get_or_init(|| kind).clone();
        if let Some(ring) = self.mlx_ring() {
            ring.close();
        }
        self.roster.node.sleep.wake_all();
        first
    }

    pub(crate) fn on_failure(&self, cause: &Cause) -> ErrorKind {
        let mut journal = lock(&self.journal);
        if self.failure().is_none() && cause.is_ahead_of(journal.entered) {
            journal.dispute.get_or_insert(Dispute::Open(cause.clone()));
        }
        let kind = cause.explain(&self.roster, |seq| journal.find(seq));
        drop(journal);
        self.fail_here(kind)
    }

    pub(crate) fn rank_of(&self, process: ProcessId) -> Option<usize> {
        self.ranks.get(&process).copied()
    }

    pub(crate) fn on_fatal_departure(&self, process: ProcessId, how: &Departure) {
        if let Some(rank) = self.rank_of(process) {
            self.fail_here(how.blame(self.roster.peer(rank)));
        }
    }

    /// Catches up with what happened before this group was registered.
    pub(crate) fn check_members(&self) {
        if let Some(fate) = self.roster.node.fate.get() {
            self.fail_here(fate.clone());
        }
        for member in &self.roster.members {
            if let Some(how) = member.departure.get().filter(|how| how.is_fatal()) {
                self.on_fatal_departure(member.id, how);
            }
        }
    }

    /// Ends this rank's part: what it has begun is finished first, unless it is unwinding.
    pub(crate) fn close(&self) {
        let Roster { node, rank, .. } = &self.roster;
        let context = self.roster.context();
        if std::thread::panicking() {
            self.fail_by_panic();
        } else {
            node.settle(Some(context));
        }
        // Under one lock, or a pending call that sees the failure would close the links first.
        let mut links = node.links();
        let is_orderly = self.failure.set(ErrorKind::Closed).is_ok();
        links.close(context, if is_orderly { Closing::Orderly } else { Closing::AfterFailure });
        drop(links);
        self.fail_here(ErrorKind::Closed);
        let entered = lock(&self.journal).entered;
        lock(&node.closed).insert(context, (*rank, entered));
        node.unregister(context);
        node.tell_control(Command::Review(context));
    }
}
