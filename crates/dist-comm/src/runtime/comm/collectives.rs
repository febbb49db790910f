//! Runs a communicator's collectives one at a time, in the order in which they were called.

use std::time::Duration;

use super::wait::Awaiting;
use super::{CallQueue, CommState};
use crate::backend::{Collective, Engine};
use crate::control::Command;
use crate::progress;
use crate::types::{Call, ErrorKind, Fingerprint, Result, Site};
use crate::util::lock;

/// A collective's place in the queue. Dropping it hands the engine to the next.
struct Turn<'a> {
    comm: &'a CommState,
    call: Call,
    ticket: u64,
    engine: Option<Box<Engine>>,
    is_finished: bool,
}

impl CommState {
    /// Numbers a collective, waits for its turn, and runs it. `work` may say why it is refused. A call
    /// that `is_background` only takes its place on the first poll, which is made by the user's thread.
    #[inline]
    pub(crate) fn perform(
        &self,
        fingerprint: Fingerprint,
        site: Site,
        work: Result<Collective<'_>, String>,
        is_background: bool,
    ) -> impl Future<Output = Result<()>> {
        let limit = self.group.process.options.op_timeout;
        self.perform_within(limit, fingerprint, site, work, is_background)
    }

    /// [`perform`](Self::perform), with `limit` in place of the operation timeout.
    #[inline]
    pub(crate) async fn perform_within(
        &self,
        limit: Option<Duration>,
        fingerprint: Fingerprint,
        site: Site,
        mut work: Result<Collective<'_>, String>,
        is_background: bool,
    ) -> Result<()> {
        self.group.process.inject_fault();
        let work = work
            .as_mut()
            .map_err(|reason| self.refuse(fingerprint, site, std::mem::take(reason)))?;
        if let Some(ring) = self.mlx_ring() {
            let call = lock(&self.queue).record(fingerprint, site);
            return Box::pin(ring.call(self, call).collective(work, is_background)).await;
        }
        let Some(turn) = self.queue(fingerprint, site, (!is_background).then_some(work)) else {
            return Ok(());
        };
        if is_background && self.group.size() > 1 {
            progress::yield_now().await;
        }
        self.take_turn(turn, limit, work).await
    }

    /// [`perform`](Self::perform) on this thread, for the calls whose latency matters most. One that
    /// can be made at once builds no future.
    #[inline(always)]
    pub(crate) fn perform_here(
        &self,
        fingerprint: Fingerprint,
        site: Site,
        work: Result<Collective<'_>, String>,
    ) -> Result<()> {
        let process = &self.group.process;
        let mut work = match work {
            Ok(work) if self.mlx_ring().is_none() => work,
            other => return self.block_on(|| self.perform(fingerprint, site, other, false)),
        };
        process.inject_fault();
        match self.queue(fingerprint, site, Some(&mut work)) {
            None => Ok(()),
            Some(turn) => {
                self.block_on(|| self.take_turn(turn, process.options.op_timeout, &mut work))
            }
        }
    }

    /// Keeps the future off its caller's frame.
    #[inline(never)]
    fn block_on<F: Future>(&self, start: impl FnOnce() -> F) -> F::Output {
        progress::block_on(&self.group.process, start())
    }

    async fn take_turn(
        &self,
        mut turn: Turn<'_>,
        limit: Option<Duration>,
        work: &mut Collective<'_>,
    ) -> Result<()> {
        if turn.engine.is_none() {
            progress::until(|| turn.try_begin()).await;
        }
        let result = match (self.failure(), &mut turn.engine) {
            (None, Some(engine)) => {
                let work = std::pin::pin!(engine.run(&self.group, &turn.call, work));
                self.watch(&turn.call, Awaiting::Everyone, limit, work).await
            }
            (failure, _) => Err(failure.cloned().unwrap_or(ErrorKind::Closed)),
        };
        turn.is_finished = result.is_ok();
        result.map_err(|kind| self.error(kind, Some(turn.call)))
    }

    /// Returns no turn if the call was given its `work`, and could do that at once.
    #[inline]
    fn queue(
        &self,
        fingerprint: Fingerprint,
        site: Site,
        work: Option<&mut Collective<'_>>,
    ) -> Option<Turn<'_>> {
        let mut queue = lock(&self.queue);
        let call = queue.record(fingerprint, site);
        if queue.tickets == queue.serving
            && self.failure().is_none()
            && let Some((engine, work)) = queue.engine.as_mut().zip(work)
            && engine.try_at_once(&self.group, &call, work)
        {
            queue.last_finished = Some(call);
            return None;
        }
        let mut turn =
            Turn { comm: self, call, ticket: queue.tickets, engine: None, is_finished: false };
        queue.tickets += 1;
        turn.take_engine(&mut queue);
        Some(turn)
    }

    /// A refused call still takes a number. So if all ranks refuse it they stay in step, and if only
    /// some do, the rest get a mismatch rather than pairing up with a later call.
    #[cold]
    pub(crate) fn refuse(
        &self,
        fingerprint: Fingerprint,
        site: Site,
        reason: String,
    ) -> crate::types::Error {
        let call = lock(&self.queue).record(fingerprint.refused(), site);
        self.group.process.tell_control(Command::Review(self.group.context()));
        self.error(
            self.failure().cloned().unwrap_or(ErrorKind::InvalidArgument(reason)),
            Some(call),
        )
    }
}

impl Turn<'_> {
    #[inline]
    fn take_engine(&mut self, queue: &mut CallQueue) {
        if queue.serving == self.ticket {
            (self.engine, queue.running) = (queue.engine.take(), Some(self.call));
        }
    }

    /// `None` while there is a reason to wait.
    fn try_begin(&mut self) -> Option<()> {
        self.take_engine(&mut lock(&self.comm.queue));
        (self.engine.is_some() || self.comm.failure().is_some()).then_some(())
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        // A call that returned an error has failed the group already, so this is a panicking operator.
        if !self.is_finished && self.comm.failure().is_none() {
            self.comm.fail_by_panic();
        }
        let Some(engine) = self.engine.take() else { return };
        let mut queue = lock(&self.comm.queue);
        (queue.engine, queue.running) = (Some(engine), None);
        queue.serving += 1;
        if self.is_finished {
            queue.last_finished = Some(self.call);
        }
        if queue.tickets > queue.serving {
            drop(queue);
            self.comm.group.process.sleep.wake_all();
        }
    }
}
