//! One communicator's state in one process: how it forms, fails and closes.
//!
//! A communicator that has failed stays failed, and keeps its first cause. Closing counts as a failure
//! with the cause [`ErrorKind::Closed`].

mod bare_messages;
mod closing;
mod collectives;
mod diagnostics;
mod messages;
mod requests;
mod shrink;
mod wait;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

pub(crate) use bare_messages::BareMessage;
use closing::Unclaimed;
use collectives::CallQueue;
pub(crate) use collectives::{Terms, Turn};
use crossbeam_channel::{Receiver, TryRecvError};
pub(crate) use messages::MessageCall;
use wait::Awaiting;

use super::ProcessState;
use crate::backend::{Backend, Collective, OpResult};
use crate::control::{Command, Event, Runtime};
use crate::progress::until;
use crate::types::{Call, Cause, Error, ErrorKind, ExitReason, Group, ProcessId};
use crate::util::lock;

/// How long a rank that could not form a communicator waits for its neighbours to connect.
const NEIGHBOUR_GRACE: Duration = Duration::from_secs(1);

pub(crate) struct CommState {
    pub group: Group,
    pub process: Arc<ProcessState>,
    /// How many splits have been called on it.
    pub splits: AtomicU64,
    failure: OnceLock<ErrorKind>,
    queue: Mutex<CallQueue>,
    /// Whether any collective in the queue has a deadline of its own.
    has_deadlines: AtomicBool,
    shrinks: shrink::Shrinks,
    unclaimed: Unclaimed,
}

impl CommState {
    /// The one constructor: joining, splitting, spawning, merging and shrinking differ only in where the
    /// group comes from. Collective. It ends with the backend's barrier, so if it succeeds the other members
    /// have formed the communicator too. If not, the communicator has failed.
    pub(crate) fn form(
        process: &Arc<ProcessState>,
        group: Group,
        call: Call,
        limit: Option<Duration>,
    ) -> (Arc<Self>, Result<(), ErrorKind>) {
        let (context, rank, size) = (group.context, group.rank, group.size());
        let (splits, failure, queue, has_deadlines, shrinks, unclaimed) = Default::default();
        let comm = Arc::new(Self {
            group,
            process: process.clone(),
            splits,
            failure,
            queue,
            has_deadlines,
            shrinks,
            unclaimed,
        });
        lock(&process.comms).insert(context, Arc::downgrade(&comm));
        process.control.send(Command::Replay(context));
        comm.check_members();

        lock(&comm.queue).running = Some(call);
        let result = comm.block_on(async {
            comm.wait(&call, Awaiting::Everyone, limit, pin!(comm.start_backend(&call))).await
        });
        match result {
            Ok(()) => tracing::debug!(rank, size, by = %call, "formed a communicator"),
            // A neighbour that is still joining has no connection on which to hear the cause. If this
            // process left now, that neighbour would find it gone, and blame it.
            Err(_) => _ = comm.when_connected().recv_timeout(NEIGHBOUR_GRACE),
        }
        (comm, result)
    }

    async fn start_backend(&self, call: &Call) -> OpResult {
        let connected = self.when_connected();
        let mut backend = Box::new(self.process.protocol.open_backend(&self.group).await?);
        // Until the neighbours are connected, nobody would notice if this process died.
        until(|| (connected.try_recv() == Err(TryRecvError::Disconnected)).then_some(())).await;
        backend.run(&self.group, call, &mut Collective::Barrier).await?;
        let mut queue = lock(&self.queue);
        (queue.backend, queue.running) = (Some(backend), None);
        Ok(())
    }

    /// A channel that disconnects once the control thread is connected to all its neighbours.
    fn when_connected(&self) -> Receiver<()> {
        let (sender, receiver) = crossbeam_channel::bounded(0);
        self.process.control.send(Command::NotifyWhenConnected(sender));
        receiver
    }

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
        self.describe(kind, call)
    }

    /// Makes the error that a caller gets.
    fn describe(&self, kind: ErrorKind, call: Option<Call>) -> Error {
        self.unclaimed.count_error();
        let local = self.group.local();
        let caveat = kind.culprit().and(self.process.protocol.caveat());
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
        if self.failure.set(kind).is_ok() {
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

    /// Catches up with the failures that came before the process knew of this communicator.
    pub(super) fn check_members(&self) {
        if let Some(fatal_error) = self.process.fatal_error.get() {
            self.fail_local(fatal_error.clone());
        }
        for member in &self.group.members {
            if let Some(reason) = member.exit_reason.get().filter(|reason| reason.is_fatal()) {
                self.on_fatal_exit(member.id, reason);
            }
        }
    }

    /// Ends this rank's part. What it has begun is finished first, unless the thread is unwinding.
    pub(crate) fn close(&self) {
        let (process, context) = (&self.process, self.group.context);
        if std::thread::panicking() {
            self.fail_by_panic();
        } else {
            self.flush(Instant::now() + process.options.peer_timeout);
        }
        self.close_links();
        let entered = lock(&self.queue).entered;
        lock(&process.control.closed).insert(context, (self.group.rank, entered));
        lock(&process.comms).remove(&context);
        lock(&process.control.segments).remove(&context);
        process.control.send(Command::Replay(context));
    }
}
