//! Starts NCCL's communicator, within the deadline of forming.

use std::time::Instant;

use dist_rdzv::guest::with_signals_blocked;

use super::issue::IssueError;
use super::{Session, poll_until};
use crate::device::nccl::{AsyncState, Failure, UniqueId};
use crate::types::{Call, Result};
use crate::util::lock;

impl Session {
    /// Initializes NCCL's communicator, together with the other ranks.
    pub(crate) fn connect(
        &self,
        id: UniqueId,
        is_blocking: bool,
        deadline: Instant,
        call: Call,
    ) -> Result<()> {
        self.with_all(deadline, call, || {
            self.gpu.make_current()?;
            let init = self.nccl.init(id, self.host.rank(), self.host.size(), is_blocking);
            self.wait_ready(init, Some(deadline))
        })
    }

    /// NCCL connects a peer, and allocates its buffers, at the first transfer with it. Making that
    /// transfer now takes the memory before a model has it all, and finds a broken path in forming.
    pub(crate) fn greet(&self, deadline: Instant, call: Call) -> Result<()> {
        self.with_all(deadline, call, || self.run_greeting(deadline))
    }

    /// A `stage` may succeed on this rank and fail on another. The barrier after it makes every rank
    /// return the same outcome, and names one that is late.
    fn with_all(
        &self,
        deadline: Instant,
        call: Call,
        stage: impl FnOnce() -> Result<(), IssueError>,
    ) -> Result<()> {
        let start = Instant::now();
        // NCCL starts threads of its own here.
        with_signals_blocked(stage).map_err(|error| match error {
            IssueError::Interrupted if self.failure().is_none() => {
                let text = format!(
                    "NCCL had not connected to the other ranks after {:.1?}; NCCL_DEBUG=INFO shows \
                     why, and NCCL_SOCKET_IFNAME chooses its network",
                    start.elapsed()
                );
                self.fail_call(IssueError::Local(Failure { text, may_be_remote: false }), call)
            }
            error => self.fail_call(error, call),
        })?;
        self.host.all_gather_by(deadline, call, &[0]).map(drop)
    }

    fn run_greeting(&self, deadline: Instant) -> Result<(), IssueError> {
        let mut state = lock(&self.issue_state);
        let mut last = self.take_turn(Some(deadline))?;
        let stream = &state.fold_stream.side.stream;
        last.as_ref().map_or(Ok(()), |last| stream.wait(last))?;
        // SAFETY: NCCL is ready. The greeting names ranks of this communicator and uses only the
        // scratch, which is freed after an abort or after the event below.
        let queued = unsafe { self.nccl.enqueue(&self.planner.greeting(), stream) };
        self.wait_ready(queued, Some(deadline))?;
        let end = self.record_event(stream)?;
        (*last, state.last) = (Some(end.clone()), Some(end.clone()));
        drop((last, state));

        let mut outcome = Err(IssueError::Interrupted);
        poll_until(|| {
            outcome = match (end.try_is_complete(), self.nccl.poll()) {
                (_, Some(AsyncState::Failed(failure))) => Err(IssueError::Local(failure)),
                (Ok(false), _) => return self.must_stop(Some(deadline)),
                (ran, _) => ran.map(drop).map_err(IssueError::from),
            };
            true
        });
        outcome
    }
}
