//! Keeps an operation from waiting for ever, and finds out whom to blame when it cannot go on.
//!
//! An operation knows only what its own data shows. Between its polls, this module looks at what the
//! control plane knows: the communicator's failure, ranks that have exited, and the time.

use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};

use super::CommState;
use crate::backend::{OpError, OpResult};
use crate::control::status::{Requester, Status, Statuses};
use crate::control::{Command, Event};
use crate::progress::{TICK, activity, poll_once, until};
use crate::transport::LinkError;
use crate::types::{Call, CallReport, Cause, ErrorKind, ExitReason};

/// A call that has waited this long has stalled: it says what it waits in, and looks for the reason.
pub(in crate::runtime) const STALL: Duration = Duration::from_millis(200);
/// How long to wait for the control plane to explain what an operation saw.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Whom an operation waits for.
#[derive(Clone, Copy)]
pub(super) enum Awaiting {
    Everyone,
    Rank(usize),
}

struct WaitState<'a> {
    comm: &'a CommState,
    call: &'a Call,
    awaiting: Awaiting,
    since: Option<Duration>,
    has_stalled: bool,
    /// Set once every rank is known to have entered the call. One that has exited may then have finished it.
    have_all_entered: bool,
    query: Option<Receiver<Statuses>>,
    is_over: bool,
}

impl CommState {
    /// Polls `operation` until it ends, the communicator fails, or `limit` has passed.
    #[inline]
    pub(super) async fn wait<T>(
        &self,
        call: &Call,
        awaiting: Awaiting,
        limit: Option<Duration>,
        mut operation: Pin<&mut impl Future<Output = OpResult<T>>>,
    ) -> Result<T, ErrorKind> {
        let (since, has_stalled, have_all_entered, query, is_over) = Default::default();
        let mut state = WaitState {
            comm: self,
            call,
            awaiting,
            since,
            has_stalled,
            have_all_entered,
            query,
            is_over,
        };
        let outcome = until(|| match poll_once(operation.as_mut()) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => state.check(limit).map(|kind| Err(OpError::Local(Box::new(kind)))),
        });
        let result = match outcome.await {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.explain(error, call)).await),
        };
        state.is_over = true;
        result
    }

    /// Turns what an operation saw into the user's error, and fails the communicator if it must.
    async fn explain(&self, error: OpError, call: &Call) -> ErrorKind {
        match error {
            OpError::Local(kind) => *kind,
            OpError::Fatal(kind) => self.fail_with(*kind),
            OpError::Cause(cause) => self.fail(*cause),
            // The data shows what the peer called, but only the peer knows from which line. Once it
            // hears of this rank's call, it fails the communicator with both lines.
            OpError::Mismatch { rank, theirs: fingerprint } => {
                self.report(call);
                let since = self.process.progress.clock.now();
                until(|| (!self.may_yet_be_explained(since)).then_some(())).await;
                let is_in_step = fingerprint.seq == call.fingerprint.seq;
                let seq = if is_in_step { call.seq } else { fingerprint.seq.into() };
                let theirs = CallReport { rank, seq, fingerprint, location: None };
                self.fail(Cause::mismatch([CallReport::new(self.group.rank, call), theirs]))
            }
            OpError::PeerGone { rank, link } => {
                let since = self.process.progress.clock.now();
                let reason = until(|| self.explain_gone(rank, link, since)).await;
                self.fail(Cause::Exited(rank, reason))
            }
        }
    }

    /// Why nothing more comes from `rank`. A closed link does not show whether its peer died, left, or
    /// failed because of a third rank, so this is `None` while the control plane may yet tell.
    pub(super) fn explain_gone(
        &self,
        rank: usize,
        link: LinkError,
        since: Duration,
    ) -> Option<ExitReason> {
        match (link, self.group.members.get(rank).and_then(|member| member.exit_reason.get())) {
            (LinkError::Left, _) => Some(ExitReason::Left),
            (_, Some(reason)) => Some(reason.clone()),
            (LinkError::Closed, None) if self.may_yet_be_explained(since) => None,
            (_, None) => Some(ExitReason::Unreachable(link.to_string())),
        }
    }

    /// Fails the communicator, because a call of this rank has outlasted its limit.
    pub(super) fn fail_by_timeout(&self, missing: Vec<usize>, after: Duration) -> ErrorKind {
        self.fail(Cause::Timeout { reporter: self.group.rank, missing, after })
    }

    fn may_yet_be_explained(&self, since: Duration) -> bool {
        self.failure().is_none() && self.process.progress.clock.now() < since + EXPLANATION
    }

    /// Tells every rank which collective this one is in, so that each can compare it with its own.
    fn report(&self, call: &Call) {
        let event = Event::Waiting(self.group.context, CallReport::new(self.group.rank, call));
        self.process.control.send(Command::Gossip(event));
    }
}

impl WaitState<'_> {
    /// The error that ends the wait, if there is one yet.
    #[inline]
    fn check(&mut self, limit: Option<Duration>) -> Option<ErrorKind> {
        if let Some(failure) = self.comm.failure() {
            return Some(failure.clone());
        }
        if let Some((deadline, timeout)) = self.comm.next_deadline() {
            if Instant::now() >= deadline {
                return Some(self.comm.fail_by_timeout(self.find_missing()?, timeout));
            }
            activity::wake_by(deadline);
        }
        let now = self.comm.process.progress.clock.now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < STALL { None } else { self.on_stall(waited, limit) }
    }

    #[cold]
    fn on_stall(&mut self, waited: Duration, limit: Option<Duration>) -> Option<ErrorKind> {
        let comm = self.comm;
        if !std::mem::replace(&mut self.has_stalled, true) {
            tracing::trace!(rank = comm.group.rank, call = %self.call, "waiting");
            if self.call.seq > 0 {
                comm.report(self.call);
            }
        }
        if let Some(cause) = self.find_early_exit() {
            return Some(comm.fail(cause));
        }
        // The first reading of the clock may have been a tick old.
        let after = limit.filter(|limit| waited >= limit.saturating_add(TICK))?;
        Some(comm.fail_by_timeout(self.find_missing()?, after))
    }

    /// A backend notices an exit only when it waits for that very rank, and it may be waiting for another,
    /// which computes. No rank finishes a collective before all have entered it. So while some rank has
    /// not entered it, a rank that has exited cannot have finished it.
    fn find_early_exit(&mut self) -> Option<Cause> {
        let (group, seq) = (&self.comm.group, self.call.seq);
        if seq == 0 || self.have_all_entered {
            return None;
        }
        let mut members = group.members.iter().enumerate();
        let (rank, reason) = members.find_map(|(rank, it)| Some((rank, it.exit_reason.get()?)))?;
        let is_behind = |it: &Status| it.comm(group.context).is_some_and(|it| it.entered < seq);
        self.have_all_entered = !self.query_statuses()?.values().any(is_behind);
        (!self.have_all_entered).then(|| Cause::Exited(rank, reason.clone()))
    }

    /// The ranks that a timeout blames; `None` while they are being asked.
    fn find_missing(&mut self) -> Option<Vec<usize>> {
        let (group, seq) = (&self.comm.group, self.call.seq);
        let others = (0..group.size()).filter(|&rank| rank != group.rank || group.size() == 1);
        Some(match self.awaiting {
            Awaiting::Rank(peer) => vec![peer],
            Awaiting::Everyone => {
                let statuses = self.query_statuses()?;
                let of = |rank: usize| statuses.get(&group.members[rank].id)?.comm(group.context);
                others.filter(|&rank| of(rank).is_none_or(|it| it.entered < seq)).collect()
            }
        })
    }

    /// Where every process is; `None` while they are being asked.
    fn query_statuses(&mut self) -> Option<Statuses> {
        let query = self.query.get_or_insert_with(|| {
            let (sender, receiver) = crossbeam_channel::bounded(1);
            self.comm.process.control.send(Command::Status(Requester::Call(sender)));
            receiver
        });
        let statuses = match query.try_recv() {
            Err(TryRecvError::Empty) => return None,
            statuses => statuses.unwrap_or_default(),
        };
        self.query = None;
        Some(statuses)
    }
}

impl Drop for WaitState<'_> {
    #[inline]
    fn drop(&mut self) {
        // Only a panic abandons a wait, such as that of a user's operator. The peers would wait for the
        // rest of the operation, and its links are closed.
        if !self.is_over {
            self.comm.fail_by_panic();
        }
    }
}
