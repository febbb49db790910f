//! Numbers a communicator's collectives, and gives them to its backend one at a time, in call order.
//!
//! The call queue works as a ticket lock does. The call whose ticket is being served takes the backend
//! out of the queue, so that it runs with no lock held, and puts it back when it is over. A
//! nonblocking call takes its ticket when it is made, but its task starts only when that is served.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem::take;
use std::num::NonZeroU64;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::CommState;
use super::diagnostics::PendingMismatch;
use super::wait::Awaiting;
use crate::backend::{AnyBackend, Backend, Collective, run_collective};
use crate::control::Command;
use crate::progress::{Task, poll_once, until, yield_now};
use crate::runtime::waits::{Awaited, Watch};
use crate::types::{Call, Error, ErrorKind, Fingerprint, RECENT, Result, Site};
use crate::util::SpinLockGuard;

#[derive(Default)]
pub(super) struct CallQueue {
    /// How many collectives have been called, refused ones too.
    pub entered: u64,
    next_ticket: u64,
    serving: u64,
    pub backend: Option<Box<AnyBackend>>,
    /// The tasks whose tickets are not being served yet.
    waiting: VecDeque<(u64, Arc<dyn Task>)>,
    /// Tickets with a deadline, and the timeout that it came from. Any one that passes fails the
    /// communicator, so a call's is dropped once a later call has an earlier one. The first is the next.
    deadlines: VecDeque<(u64, Instant, Duration)>,
    // The rest is for `diagnostics`, `status` and `deadlock`.
    pub running: Option<Call>,
    pub last_finished: Option<Call>,
    /// Each with its stamp.
    pub recent: [Option<(u64, Call)>; RECENT],
    pub shrinks: u64,
    pub has_timed_shrink: bool,
    /// Ends the wait of a shrink, which the communicator's failure does not.
    pub deadlock: Option<ErrorKind>,
    pub mismatch: Option<PendingMismatch>,
}

/// The number and the ticket of a nonblocking collective. [`CommState::end_turn`] must follow its task.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    seq: NonZeroU64,
    ticket: u64,
}

impl Turn {
    pub(crate) fn seq(self) -> u64 {
        self.seq.get()
    }
}

/// How one collective is to be run.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub site: Site,
    /// Its handle's timeout, which takes the place of the job's.
    pub timeout: Option<Duration>,
    /// Set if it has its place in the queue already.
    pub turn: Option<Turn>,
}

/// A collective's use of the backend. Dropping it gives that back, and ends a blocking call's turn.
struct QueueGuard<'a> {
    comm: &'a CommState,
    call: Call,
    ticket: u64,
    is_blocking: bool,
    limit: Option<Duration>,
    backend: Option<Box<AnyBackend>>,
    has_succeeded: bool,
}

impl CommState {
    /// Runs a collective on this thread. `work` may instead say why its arguments are refused. This is
    /// for the calls whose latency matters most: if the backend's fast path does it, no future is built.
    #[inline(always)]
    pub(crate) fn run_blocking(
        &self,
        fingerprint: Fingerprint,
        terms: Terms,
        mut work: Result<Collective<'_>, String>,
    ) -> Result<()> {
        self.process.inject_fault();
        let work = work.as_mut().map_err(|why| self.refuse(fingerprint, terms, take(why)))?;
        match self.enqueue(fingerprint, terms, work)? {
            Some(guard) => guard.block_on(work),
            None => Ok(()),
        }
    }

    /// Runs a collective. The first poll takes its place in the queue, and tries the fast path. For a
    /// nonblocking call it does no more, so that the user's thread gets back to its own work.
    #[inline]
    pub(crate) async fn run(
        &self,
        fingerprint: Fingerprint,
        terms: Terms,
        mut work: Result<Collective<'_>, String>,
    ) -> Result<()> {
        self.process.inject_fault();
        let work = work.as_mut().map_err(|why| self.refuse(fingerprint, terms, take(why)))?;
        let Some(guard) = self.enqueue(fingerprint, terms, work)? else { return Ok(()) };
        if terms.turn.is_some() && self.group.size() > 1 {
            yield_now().await;
        }
        guard.run(work).await
    }

    /// Numbers a call and queues it, unless it has a turn. If it is first in line, the backend's fast path
    /// may finish it here, and then there is no guard.
    #[inline(always)]
    fn enqueue(
        &self,
        fingerprint: Fingerprint,
        Terms { site, timeout, turn }: Terms,
        work: &mut Collective<'_>,
    ) -> Result<Option<QueueGuard<'_>>> {
        let mut queue = self.queue.lock();
        let call = queue.number(fingerprint, site, turn, self.process.history.stamp());
        let ticket = turn.map_or(queue.next_ticket, |turn| turn.ticket);
        if self.failure().is_none() {
            if let Err(kind) = self.process.protocol.admit(&call) {
                drop(queue);
                return Err(self.refusal(kind, call));
            }
            if ticket == queue.serving
                && let Some(backend) = &mut queue.backend
                && backend.try_fast_path(&self.group, &call, work)
            {
                queue.last_finished = Some(call);
                return Ok(None);
            }
        }
        if turn.is_none() {
            self.take_ticket(&mut queue, timeout);
        }
        let limit = self.process.options.op_timeout.filter(|_| timeout.is_none());
        let (backend, is_blocking) = (queue.take_backend(ticket, call), turn.is_none());
        Ok(Some(QueueGuard {
            comm: self,
            call,
            ticket,
            is_blocking,
            limit,
            backend,
            has_succeeded: false,
        }))
    }

    #[inline]
    fn take_ticket(&self, queue: &mut CallQueue, timeout: Option<Duration>) -> u64 {
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        if let Some(timeout) = timeout {
            let deadline = Instant::now() + timeout;
            while queue.deadlines.pop_back_if(|(_, other, _)| *other >= deadline).is_some() {}
            queue.deadlines.push_back((ticket, deadline, timeout));
            self.has_deadlines.store(true, Ordering::Relaxed);
        }
        ticket
    }

    /// Gives a nonblocking collective its number and its ticket, and makes its task. Returns the task if
    /// the caller is to start it. Otherwise it starts when its turn comes.
    pub(crate) fn reserve(
        &self,
        timeout: Option<Duration>,
        make: impl FnOnce(Option<Turn>) -> Arc<dyn Task>,
    ) -> Option<Arc<dyn Task>> {
        // Where messages share the wire with collectives, the protocol must see each call as it is made.
        if self.process.protocol.bare_messages().is_some() {
            return Some(make(None));
        }
        let mut queue = self.queue.lock();
        queue.entered += 1;
        let ticket = self.take_ticket(&mut queue, timeout);
        let task = make(NonZeroU64::new(queue.entered).map(|seq| Turn { seq, ticket }));
        if ticket == queue.serving || self.failure().is_some() {
            return Some(task);
        }
        queue.waiting.push_back((ticket, task));
        None
    }

    /// Serves the next ticket, after a task that had a [`Turn`].
    pub(crate) fn end_turn(&self) {
        self.serve_next(self.queue.lock());
    }

    #[inline]
    fn serve_next(&self, mut queue: SpinLockGuard<'_, CallQueue>) {
        queue.serving += 1;
        let serving = queue.serving;
        if queue.deadlines.pop_front_if(|(ticket, ..)| *ticket < serving).is_some() {
            self.has_deadlines.store(!queue.deadlines.is_empty(), Ordering::Relaxed);
        }
        if queue.next_ticket > serving {
            let next = queue.waiting.pop_front_if(|(ticket, _)| *ticket == serving);
            let has_task = next.map(|(_, task)| self.process.progress.tasks.add(task)).is_some();
            drop(queue);
            self.process.progress.wake_all();
            if has_task {
                self.check_background(self.process.progress.watch());
            }
        }
    }

    /// After a failure no ticket is served any more, and each task only has to find that out.
    pub(super) fn start_all_waiting(&self) {
        let waiting = take(&mut self.queue.lock().waiting);
        for (_, task) in waiting {
            self.process.progress.tasks.add(task);
            // The communicator has failed already, so a failure to start the thread adds nothing.
            let _ = self.process.progress.watch();
        }
    }

    /// The next deadline of any collective in the queue, and the timeout that it came from.
    #[inline]
    pub(super) fn next_deadline(&self) -> Option<(Instant, Duration)> {
        let next =
            || self.queue.lock().deadlines.front().map(|&(_, when, timeout)| (when, timeout));
        self.has_deadlines.load(Ordering::Relaxed).then(next)?
    }

    /// Refuses a collective for its arguments. It still takes a number. So if all ranks refuse it they
    /// stay in step, and if only some do, the rest get a mismatch and do not pair it with a later call.
    #[cold]
    pub(crate) fn refuse(&self, fingerprint: Fingerprint, terms: Terms, reason: String) -> Error {
        let stamp = self.process.history.stamp();
        let call = self.queue.lock().number(fingerprint.refused(), terms.site, terms.turn, stamp);
        self.process.control.send(Command::Replay(self.group.context));
        self.refusal(ErrorKind::InvalidArgument(reason), call)
    }
}

impl CallQueue {
    #[inline]
    fn number(
        &mut self,
        mut fingerprint: Fingerprint,
        site: Site,
        turn: Option<Turn>,
        stamp: u64,
    ) -> Call {
        self.entered += u64::from(turn.is_none());
        let seq = turn.map_or(self.entered, |turn| turn.seq.get());
        // A device communicator checks its calls through this one, and has numbered them already.
        if fingerprint.seq == 0 {
            fingerprint.seq = seq as u32;
        }
        self.recent[seq as usize % RECENT].insert((stamp, Call { fingerprint, seq, site })).1
    }

    /// How many collectives have a ticket and are not over.
    pub(super) fn unfinished(&self) -> u64 {
        self.next_ticket.saturating_sub(self.serving)
    }

    /// `None` unless `ticket` is being served.
    #[inline]
    fn take_backend(&mut self, ticket: u64, call: Call) -> Option<Box<AnyBackend>> {
        (self.serving == ticket).then(|| self.running = Some(call))?;
        self.backend.take()
    }
}

impl QueueGuard<'_> {
    /// Never inlined, so that the future takes no room in the stack frame of the fast path.
    #[inline(never)]
    fn block_on(self, work: &mut Collective<'_>) -> Result<()> {
        self.comm.block_on(self.run(work))
    }

    async fn run(mut self, work: &mut Collective<'_>) -> Result<()> {
        let (comm, call, limit) = (self.comm, self.call, self.limit);
        // Whoever waits for a nonblocking call records that.
        let mut watch = self.is_blocking.then(|| Watch::new(&comm.process));
        let mut on_pending = || {
            if let Some(watch) = &mut watch {
                watch.on_pending(|| Awaited::collective(comm.group.context, call.seq));
            }
        };
        let has_turn = until(|| {
            if self.backend.is_none() {
                // Where tasks themselves wait here, each would poll all the others, ever deeper.
                if comm.process.protocol.bare_messages().is_none() {
                    comm.process.progress.tasks.poll_all();
                }
                self.backend = comm.queue.lock().take_backend(self.ticket, call);
            }
            let is_over = self.backend.is_some() || comm.failure().is_some();
            if !is_over {
                on_pending();
            }
            is_over.then_some(())
        });
        has_turn.await;
        let result = match (comm.failure(), &mut self.backend) {
            (None, Some(backend)) => {
                let mut operation = pin!(run_collective(backend, &comm.group, &call, work));
                let watched = pin!(poll_fn(|_| {
                    let result = poll_once(operation.as_mut());
                    if result.is_pending() {
                        on_pending();
                    }
                    result
                }));
                comm.wait(&call, Awaiting::Everyone, limit, watched).await
            }
            (failure, _) => Err(failure.cloned().unwrap_or(ErrorKind::Closed)),
        };
        self.has_succeeded = result.is_ok();
        result.map_err(|kind| comm.error(kind, Some(call)))
    }
}

impl Drop for QueueGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(backend) = self.backend.take() else { return };
        let mut queue = self.comm.queue.lock();
        (queue.backend, queue.running) = (Some(backend), None);
        if self.has_succeeded {
            queue.last_finished = Some(self.call);
        }
        if self.is_blocking {
            self.comm.serve_next(queue);
        }
    }
}
