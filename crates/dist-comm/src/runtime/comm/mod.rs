//! One communicator's state in one process: its members, its calls and its failure.
//!
//! Invariant: a group that has failed stays failed, and keeps its first cause.

mod collectives;
mod fast_path;
mod form;
mod journal;
mod messages;
mod shrink;
mod wait;

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

use crate::types::{CallDescription, Cause};
pub(crate) use journal::describe_recent_calls;
pub use messages::Status;
pub(crate) use messages::Wanted;

use crate::backend::mlx_ring;
use crate::backend::mlx_ring::Ring;
use crate::control::{Command, Event};
use crate::link::Closing;
use crate::types::{Call, Error, ErrorKind, ExitReason, Group, ProcessId};
use crate::util::{IdMap, lock};
use journal::{CallQueue, PendingMismatch};

pub(crate) struct CommState {
    pub group: Group,
    ranks: IdMap<ProcessId, usize>,
    failure: OnceLock<ErrorKind>,
    queue: Mutex<CallQueue>,
    shrinks: shrink::Shrinks,
    /// How often it has been divided.
    pub splits: AtomicU64,
}

impl CommState {
    #[inline]
    pub(crate) fn failure(&self) -> Option<&ErrorKind> {
        self.failure.get()
    }

    #[inline]
    pub(crate) fn mlx_ring(&self) -> Option<&Ring> {
        self.group.process.mlx_ring.as_deref()
    }

    /// Makes the error that a caller gets.
    #[cold]
    pub(crate) fn error(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        let (group, local, kind) = (&self.group, self.group.local(), self.take_sides(kind));
        if let Some(culprit) = kind.blamed().and_then(|peer| group.member(peer)) {
            group.process.blame(culprit);
        }
        let caveat = self.mlx_ring().and(kind.culprit()).map(|_| mlx_ring::CAVEAT);
        let error = Error::witnessed(kind, group.rank - local.start, local.len(), call);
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
            self.group.process.tell_control(Command::Announce(Event::Failed(
                self.group.context(),
                cause.clone(),
            )));
        }
        self.on_failure(&cause)
    }

    /// Fails it for a reason of this rank's own, which the others hear as text.
    #[cold]
    pub(crate) fn fail_with(&self, kind: ErrorKind) -> ErrorKind {
        if self.failure().is_none() {
            let cause = Cause::Failed(self.group.rank, kind.to_string());
            self.group
                .process
                .tell_control(Command::Announce(Event::Failed(self.group.context(), cause)));
        }
        self.fail_local(kind)
    }

    pub(crate) fn fail_by_panic(&self) {
        self.fail(Cause::Departed(self.group.rank, ExitReason::Panicked));
    }

    /// Fails it on this rank alone.
    pub(crate) fn fail_local(&self, kind: ErrorKind) -> ErrorKind {
        let first = self.failure.get_or_init(|| kind).clone();
        if let Some(ring) = self.mlx_ring() {
            ring.close();
        }
        self.group.process.sleep.wake_all();
        first
    }

    pub(crate) fn on_failure(&self, cause: &Cause) -> ErrorKind {
        let mut queue = lock(&self.queue);
        if self.failure().is_none() && cause.is_ahead_of(queue.entered) {
            queue.dispute.get_or_insert(PendingMismatch::Open(cause.clone()));
        }
        let kind = cause.explain(&self.group, |seq| queue.find(seq));
        drop(queue);
        self.fail_local(kind)
    }

    pub(crate) fn rank_of(&self, process: ProcessId) -> Option<usize> {
        self.ranks.get(&process).copied()
    }

    pub(crate) fn on_fatal_departure(&self, process: ProcessId, how: &ExitReason) {
        if let Some(rank) = self.rank_of(process) {
            self.fail_local(how.blame(self.group.peer(rank)));
        }
    }

    /// Catches up with what happened before this group was registered.
    pub(crate) fn check_members(&self) {
        if let Some(fatal_error) = self.group.process.fatal_error.get() {
            self.fail_local(fatal_error.clone());
        }
        for member in &self.group.members {
            if let Some(how) = member.exit_reason.get().filter(|how| how.is_fatal()) {
                self.on_fatal_departure(member.id, how);
            }
        }
    }

    /// Ends this rank's part: what it has begun is finished first, unless it is unwinding.
    pub(crate) fn close(&self) {
        let Group { process, rank, .. } = &self.group;
        let context = self.group.context();
        if std::thread::panicking() {
            self.fail_by_panic();
        } else {
            process.settle(Some(context));
        }
        // Under one lock, or a pending call that sees the failure would close the links first.
        let mut links = process.links();
        let is_orderly = self.failure.set(ErrorKind::Closed).is_ok();
        links.close(context, if is_orderly { Closing::Orderly } else { Closing::AfterFailure });
        drop(links);
        self.fail_local(ErrorKind::Closed);
        let entered = lock(&self.queue).entered;
        lock(&process.closed).insert(context, (*rank, entered));
        process.unregister(context);
        process.tell_control(Command::Review(context));
    }
}
