//! Keeps an operation from waiting for ever, and finds out whom to blame when it cannot go on.
//!
//! An operation knows only what its own data shows. Between its polls, this module looks at what the
//! control plane knows: the communicator's failure, ranks that have exited, and the time.

use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};

use super::CommState;
use crate::backend::{OpError, OpResult};
use crate::control::{CommStatus, Command, Event, Statuses};
use crate::progress::{TICK, poll_once, until};
use crate::transport::LinkError;
use crate::types::{Call, CallReport, Cause, ErrorKind, ExitReason};
use crate::util::lock;

/// A call that has waited this long has stalled: it says what it waits in, and looks for the reason.
const STALL: Duration = Duration::from_millis(200);
/// How long to wait for the control plane to explain what an operation saw.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Whom an operation waits for. In a message, `None` is a wildcard.
#[derive(Clone, Copy)]
pub(super) enum Awaiting {
    Everyone,
    Message { peer: Option<usize>, tag: Option<u32> },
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
            Err(error) => Err(Box::pin(self.explain(error, call, awaiting)).await),
        };
        state.is_over = true;
        result
    }

    /// Turns what an operation saw into the user's error, and fails the communicator if it must.
    async fn explain(&self, error: OpError, call: &Call, awaiting: Awaiting) -> ErrorKind {
        match error {
            OpError::Local(kind) => *kind,
            OpError::Fatal(kind) => self.fail_with(*kind),
            OpError::Cause(cause) => self.fail(*cause),
            // The data shows what the peer called, but only the peer knows from which line. Once it
            // hears of this rank's call, it fails the communicator with both lines.
            OpError::Mismatch { rank, theirs: fingerprint } => {
                self.report(call);
                self.wait_for_explanation(|| false).await;
                let theirs =
                    CallReport { rank, seq: fingerprint.seq.into(), fingerprint, location: None };
                self.fail(Cause::mismatch([CallReport::new(self.group.rank, call), theirs]))
            }
            // A closed link does not show whether its peer died, left, or failed because of a third rank.
            OpError::PeerGone { rank, link } => {
                let member = &self.group.members[rank];
                self.wait_for_explanation(|| member.has_exited() || link != LinkError::Closed)
                    .await;
                let reason = match (link, member.exit_reason.get()) {
                    (LinkError::Left, _) => ExitReason::Left,
                    (_, Some(reason)) => reason.clone(),
                    (_, None) => ExitReason::Unreachable(link.to_string()),
                };
                match awaiting {
                    // The other ranks can still exchange messages without one that left gracefully.
                    Awaiting::Message { .. } if !reason.is_fatal() && self.failure().is_none() => {
                        reason.blame(self.group.peer(rank))
                    }
                    _ => self.fail(Cause::Exited(rank, reason)),
                }
            }
        }
    }

    async fn wait_for_explanation(&self, is_explained: impl Fn() -> bool) {
        let clock = &self.process.progress.clock;
        let end = clock.now() + EXPLANATION;
        until(|| (self.failure().is_some() || is_explained() || clock.now() >= end).then_some(()))
            .await;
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
        let now = self.comm.process.progress.clock.now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < STALL { None } else { self.on_stall(waited, limit) }
    }

    #[cold]
    fn on_stall(&mut self, waited: Duration, limit: Option<Duration>) -> Option<ErrorKind> {
        let comm = self.comm;
        if !std::mem::replace(&mut self.has_stalled, true) {
            tracing::trace!(rank = comm.group.rank, call = %self.call, "waiting");
            match self.describe_message() {
                Some(description) => lock(&comm.queue).stalled.push(description),
                None if self.call.seq > 0 => comm.report(self.call),
                None => {}
            }
        }
        if let Awaiting::Message { peer, .. } = self.awaiting
            && let Ok(messages) = comm.process.protocol.messages(&comm.group)
        {
            messages.query_close(peer);
        }
        if let Some(cause) = self.find_early_exit() {
            return Some(comm.fail(cause));
        }
        // The first reading of the clock may have been a tick old.
        let after = limit.filter(|limit| waited >= limit.saturating_add(TICK))?;
        Some(comm.fail(Cause::Timeout(self.find_missing()?, after)))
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
        let is_behind =
            |status: &CommStatus| status.context == group.context && status.entered < seq;
        self.have_all_entered = !self.query_statuses()?.values().flatten().any(is_behind);
        (!self.have_all_entered).then(|| Cause::Exited(rank, reason.clone()))
    }

    /// The ranks that a timeout blames; `None` while they are being asked.
    fn find_missing(&mut self) -> Option<Vec<usize>> {
        let (group, seq) = (&self.comm.group, self.call.seq);
        let others = (0..group.size()).filter(|&rank| rank != group.rank || group.size() == 1);
        Some(match self.awaiting {
            Awaiting::Message { peer: Some(peer), .. } => vec![peer],
            Awaiting::Message { .. } => {
                others.filter(|rank| group.remote().contains(rank)).collect()
            }
            Awaiting::Everyone => {
                let statuses = self.query_statuses()?;
                let of = |rank: usize| statuses.get(&group.members[rank].id).into_iter().flatten();
                let has_entered =
                    |it: &CommStatus| it.context == group.context && it.entered >= seq;
                others.filter(|&rank| !of(rank).any(has_entered)).collect()
            }
        })
    }

    /// Where every process is; `None` while they are being asked.
    fn query_statuses(&mut self) -> Option<Statuses> {
        let query = self.query.get_or_insert_with(|| {
            let (sender, receiver) = crossbeam_channel::bounded(1);
            self.comm.process.control.send(Command::QueryStatus(sender));
            receiver
        });
        let statuses = match query.try_recv() {
            Err(TryRecvError::Empty) => return None,
            statuses => statuses.unwrap_or_default(),
        };
        self.query = None;
        Some(statuses)
    }

    fn describe_message(&self) -> Option<String> {
        let Awaiting::Message { peer, tag } = self.awaiting else { return None };
        let world_rank = peer.map(|peer| self.comm.group.members[peer].world_rank);
        let peer = world_rank.map_or("any rank".to_owned(), |rank| format!("rank {rank}"));
        let tag = tag.map_or("any tag".to_owned(), |tag| format!("tag {tag}"));
        Some(format!("{}({peer}, {tag}) at {}", self.call.fingerprint.name(), self.call.location()))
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
        if self.has_stalled
            && let Some(description) = self.describe_message()
        {
            let stalled = &mut lock(&self.comm.queue).stalled;
            stalled
                .iter()
                .position(|it| *it == description)
                .map(|index| stalled.swap_remove(index));
        }
    }
}
