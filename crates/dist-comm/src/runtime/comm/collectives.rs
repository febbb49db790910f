//! Numbers a communicator's collectives, and gives them to its backend one at a time, in call order.
//!
//! The call queue works as a ticket lock does. The call whose ticket is being served takes the backend
//! out of the queue, so that it runs with no lock held, and puts it back when it is over.

use std::mem::take;
use std::pin::pin;
use std::time::Duration;

use super::CommState;
use super::diagnostics::PendingMismatch;
use super::wait::Awaiting;
use crate::backend::{AnyBackend, Backend, Collective, run_collective};
use crate::control::Command;
use crate::progress::{until, yield_now};
use crate::types::{Call, Error, ErrorKind, Fingerprint, Result, Site};
use crate::util::lock;

/// How many of its last collectives a rank remembers.
pub(super) const RECENT: usize = 16;

#[derive(Default)]
pub(super) struct CallQueue {
    /// How many collectives have been called, refused ones too.
    pub entered: u64,
    next_ticket: u64,
    serving: u64,
    pub backend: Option<Box<AnyBackend>>,
    // The rest is for `diagnostics`.
    pub running: Option<Call>,
    pub last_finished: Option<Call>,
    pub recent: [Option<Call>; RECENT],
    /// The other calls that have waited a while, in words.
    pub stalled: Vec<String>,
    pub mismatch: Option<PendingMismatch>,
}

/// A collective's place in the call queue. Dropping it passes the backend on to the next.
struct QueueGuard<'a> {
    comm: &'a CommState,
    call: Call,
    ticket: u64,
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
        site: Site,
        mut work: Result<Collective<'_>, String>,
    ) -> Result<()> {
        self.process.inject_fault();
        let work = work.as_mut().map_err(|why| self.refuse(fingerprint, site, take(why)))?;
        match self.enqueue(fingerprint, site, Some(work))? {
            Some(guard) => guard.block_on(work),
            None => Ok(()),
        }
    }

    /// Runs a collective, for at most `limit`. The first poll takes its place in the queue. For one that
    /// `is_background`, that poll does no more, so that the user's thread gets back to its own work.
    #[inline]
    pub(crate) async fn run(
        &self,
        limit: Option<Duration>,
        fingerprint: Fingerprint,
        site: Site,
        mut work: Result<Collective<'_>, String>,
        is_background: bool,
    ) -> Result<()> {
        self.process.inject_fault();
        let work = work.as_mut().map_err(|why| self.refuse(fingerprint, site, take(why)))?;
        let Some(guard) = self.enqueue(fingerprint, site, (!is_background).then_some(work))? else {
            return Ok(());
        };
        if is_background && self.group.size() > 1 {
            yield_now().await;
        }
        guard.run(limit, work).await
    }

    /// Numbers a call and queues it. If it is first in line and its work is given, the backend's fast
    /// path may finish it here, and then there is no guard.
    #[inline]
    fn enqueue(
        &self,
        fingerprint: Fingerprint,
        site: Site,
        work: Option<&mut Collective<'_>>,
    ) -> Result<Option<QueueGuard<'_>>> {
        let mut queue = lock(&self.queue);
        let call = queue.number(fingerprint, site);
        if self.failure().is_none() {
            if let Err(kind) = self.process.protocol.admit(&call) {
                drop(queue);
                return Err(self.refusal(kind, call));
            }
            if queue.next_ticket == queue.serving
                && let Some((backend, work)) = queue.backend.as_mut().zip(work)
                && backend.try_fast_path(&self.group, &call, work)
            {
                queue.last_finished = Some(call);
                return Ok(None);
            }
        }
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        let backend = queue.take_backend(ticket, call);
        Ok(Some(QueueGuard { comm: self, call, ticket, backend, has_succeeded: false }))
    }

    /// Refuses a collective for its arguments. It still takes a number. So if all ranks refuse it they
    /// stay in step, and if only some do, the rest get a mismatch and do not pair it with a later call.
    #[cold]
    pub(crate) fn refuse(&self, fingerprint: Fingerprint, site: Site, reason: String) -> Error {
        let call = lock(&self.queue).number(fingerprint.refused(), site);
        self.process.control.send(Command::Replay(self.group.context));
        self.refusal(ErrorKind::InvalidArgument(reason), call)
    }
}

impl CallQueue {
    #[inline]
    fn number(&mut self, mut fingerprint: Fingerprint, site: Site) -> Call {
        self.entered += 1;
        fingerprint.seq = self.entered as u32;
        let call = Call { fingerprint, seq: self.entered, site };
        *self.recent[self.entered as usize % RECENT].insert(call)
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
        let comm = self.comm;
        comm.block_on(self.run(comm.process.options.op_timeout, work))
    }

    async fn run(mut self, limit: Option<Duration>, work: &mut Collective<'_>) -> Result<()> {
        let (comm, call) = (self.comm, self.call);
        let has_turn = until(|| {
            if self.backend.is_none() {
                self.backend = lock(&comm.queue).take_backend(self.ticket, call);
            }
            (self.backend.is_some() || comm.failure().is_some()).then_some(())
        });
        has_turn.await;
        let result = match (comm.failure(), &mut self.backend) {
            (None, Some(backend)) => {
                let operation = pin!(run_collective(backend, &comm.group, &call, work));
                comm.wait(&call, Awaiting::Everyone, limit, operation).await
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
        let mut queue = lock(&self.comm.queue);
        (queue.backend, queue.running) = (Some(backend), None);
        queue.serving += 1;
        if self.has_succeeded {
            queue.last_finished = Some(self.call);
        }
        if queue.next_ticket > queue.serving {
            drop(queue);
            self.comm.process.progress.wake_all();
        }
    }
}
