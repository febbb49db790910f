//! One communicator's state in one process: how it fails and closes.
//!
//! A communicator that has failed stays failed, and keeps its first cause. Closing counts as a failure
//! with the cause [`ErrorKind::Closed`].

mod bare_messages;
mod children;
mod closing;
mod collectives;
mod deadlock;
mod diagnostics;
mod form;
mod messages;
mod requests;
mod shrink;
mod status;
mod wait;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

pub(crate) use bare_messages::BareMessage;
pub(crate) use children::Lineage;
use closing::Unclaimed;
use collectives::CallQueue;
pub(crate) use collectives::{Terms, Turn};
pub(super) use requests::describe_message;
pub(super) use status::Ledger;
pub(super) use wait::STALL;

use super::ProcessState;
use crate::control::{Command, Event, Runtime};
use crate::types::{Call, Cause, Error, ErrorKind, ExitReason, Group, ProcessId};
use crate::util::SpinLock;

pub(crate) struct CommState {
    pub group: Group,
    pub process: Arc<ProcessState>,
    children: Mutex<children::Children>,
    failure: OnceLock<ErrorKind>,
    /// An error of this rank's own, from just before it is announced. The control thread applies that
    /// announcement here too, and may do so first, but it has only the error's text.
    own_error: OnceLock<ErrorKind>,
    queue: SpinLock<CallQueue>,
    /// Whether any collective in the queue has a deadline of its own.
    has_deadlines: AtomicBool,
    shrinks: shrink::Shrinks,
    unclaimed: Unclaimed,
}

impl CommState {
    /// Runs an operation to its end on this thread.
    #[inline]
    pub(crate) fn block_on<T>(&self, operation: impl Future<Output = T>) -> T {
        self.process.progress.block_on(operation)
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<&ErrorKind> {
        self.failure.get()
    }

    /// Makes the error that a caller gets, and tells the supervisor whom it blames.
    #[cold]
    pub(crate) fn error(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        let kind = self.resolve_mismatch(kind);
        if let Some(culprit) = kind.blamed().and_then(|peer| self.group.member(peer)) {
            self.process.blame(culprit);
        }
        if kind.blamed().is_some() || matches!(kind, ErrorKind::Deadlock { .. }) {
            self.process.history.on_error();
        }
        self.describe(kind, call)
    }

    /// Makes the error that a caller gets.
    fn describe(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        self.unclaimed.count_error();
        let local = self.group.local();
        let deadlock = match kind {
            ErrorKind::Timeout { .. } => self.process.likely_deadlock(),
            _ => None,
        };
        let deadlock = deadlock.map(|waits| format!("a deadlock is likely: {waits}").into());
        let caveat =
            deadlock.or(kind.culprit().and(self.process.protocol.caveat()).map(Into::into));
        let error = Error::on_rank(kind, self.group.rank - local.start, local.len(), call, caveat);
        if call.is_some() && error.culprit().is_some() {
            tracing::info!(%error, "a call failed");
        }
        error
    }

    /// The error of a call that is refused, which fails nothing. An earlier failure takes precedence.
    #[cold]
    pub(crate) fn refusal(&self, kind: ErrorKind, call: Call) -> Error {
        self.error(self.failure().cloned().unwrap_or(kind), Some(call))
    }

    /// Fails the communicator on every rank. Returns its first cause, which may be an earlier one.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause) -> ErrorKind {
        self.announce(&cause);
        self.on_failure(&cause)
    }

    /// Likewise, for an error of this rank's own. The other ranks get its text.
    #[cold]
    pub(crate) fn fail_with(&self, kind: ErrorKind) -> ErrorKind {
        self.own_error.get_or_init(|| kind.clone());
        self.announce(&Cause::Failed(self.group.rank, kind.to_string()));
        self.fail_local(kind)
    }

    /// Without the background thread, a call that nobody waits for would never end.
    #[inline]
    pub(crate) fn check_background(&self, started: std::io::Result<()>) {
        if let Err(cause) = started {
            self.fail_with(ErrorKind::system("start the progress thread", cause));
        }
    }

    pub(crate) fn fail_by_panic(&self) {
        self.fail(Cause::Exited(self.group.rank, ExitReason::Panicked));
    }

    /// Tells the other ranks. It must come before the failure shows on this rank: the program may then
    /// exit, and peers that heard of the exit first would blame this rank.
    pub(super) fn announce(&self, cause: &Cause) {
        if self.failure().is_none() {
            let event = Event::Failed(self.group.context, cause.clone());
            self.process.control.send(Command::Gossip(event));
        }
    }

    /// Fails it on this rank alone.
    pub(super) fn fail_local(&self, kind: ErrorKind) -> ErrorKind {
        if self.failure.set(self.own_error.get().cloned().unwrap_or(kind)).is_ok() {
            self.process.is_sweep_due.store(true, Ordering::Release);
            self.end_waits();
        }
        self.failure().cloned().unwrap_or(ErrorKind::Closed)
    }

    /// Follows the setting of the failure.
    fn end_waits(&self) {
        self.process.protocol.on_failure();
        self.start_all_waiting();
        self.process.progress.wake_all();
    }

    pub(super) fn on_fatal_exit(&self, process: ProcessId, reason: &ExitReason) {
        if let Some(rank) = self.group.rank_of(process) {
            self.fail_local(reason.blame(self.group.peer(rank)));
        }
    }

    /// Ends this rank's part. What it has begun is finished first, unless the thread is unwinding.
    /// If it `is_in_use`, another thread may be asleep in one of its calls, and is woken.
    pub(crate) fn close(&self, is_in_use: bool) {
        if std::thread::panicking() {
            self.fail_by_panic();
        } else {
            self.flush(Instant::now() + self.process.options.peer_timeout);
        }
        self.close_links(is_in_use);
        // In this order, so that a post-mortem finds it among the open or among the closed.
        if !self.group.is_meeting() {
            self.process.history.on_closed(self.ledger());
        }
        self.unregister();
    }
}
