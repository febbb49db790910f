//! Keeps an operation from waiting for ever, and finds out whom to blame when it cannot go on.

use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};

use super::{Cause, CommState};
use crate::backend::OpError;
use crate::control::{Answers, Command, Event};
use crate::progress::{TICK, poll_once, until};
use crate::transport::LinkError;
use crate::types::{Call, CallReport, ErrorKind, ExitReason, Fingerprint};
use crate::util::lock;

/// A call that has waited this long says so.
const STALL: Duration = Duration::from_millis(200);
/// How long to wait for the control plane to explain what the data plane saw.
const EXPLANATION: Duration = Duration::from_secs(1);

/// Whom an operation waits for.
#[derive(Clone, Copy)]
pub(super) enum Awaiting {
    Everyone,
    Message { peer: Option<usize>, tag: Option<u32> },
}

/// The state of one wait.
struct WaitState<'a> {
    comm: &'a CommState,
    call: &'a Call,
    awaiting: Awaiting,
    limit: Option<Duration>,
    since: Option<Duration>,
    has_reported: bool,
    /// Set once it is known that a rank which has left may have finished this call.
    may_have_finished: bool,
    survey: Option<Receiver<Answers>>,
}

impl CommState {
    /// Runs `operation` until it ends, the communicator fails, or `limit` has passed.
    #[inline]
    pub(super) async fn watch<T>(
        &self,
        call: &Call,
        awaiting: Awaiting,
        limit: Option<Duration>,
        mut operation: Pin<&mut impl Future<Output = Result<T, OpError>>>,
    ) -> Result<T, ErrorKind> {
        let mut state = WaitState {
            comm: self,
            call,
            awaiting,
            limit,
            since: None,
            has_reported: false,
            may_have_finished: false,
            survey: None,
        };
        let outcome = until(|| match poll_once(operation.as_mut()) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => state.check().map(|kind| Err(OpError::Error(Box::new(kind)))),
        });
        match outcome.await {
            Ok(value) => Ok(value),
            Err(stop) => Err(Box::pin(self.explain(stop, call, awaiting)).await),
        }
    }

    async fn explain(&self, stop: OpError, call: &Call, awaiting: Awaiting) -> ErrorKind {
        match stop {
            OpError::Error(kind) => *kind,
            OpError::Cause(cause) => self.fail(*cause),
            OpError::Mismatch { rank, theirs } => self.explain_mismatch(rank, theirs, call).await,
            OpError::Gone { rank, link } => {
                let member = &self.group.members[rank];
                self.wait_for_explanation(|| member.has_exited() || link != LinkError::Closed)
                    .await;
                let how = match (link, member.exit_reason.get()) {
                    (LinkError::Left, _) => ExitReason::Left,
                    (_, Some(how)) => how.clone(),
                    (_, None) => ExitReason::Unreachable(link.to_string()),
                };
                match awaiting {
                    Awaiting::Message { .. } if !how.is_fatal() && self.failure().is_none() => {
                        how.blame(self.group.peer(rank))
                    }
                    _ => self.fail(Cause::Departed(rank, how)),
                }
            }
        }
    }

    /// The data says what the peer called, but only the peer knows from which line.
    async fn explain_mismatch(
        &self,
        rank: usize,
        fingerprint: Fingerprint,
        call: &Call,
    ) -> ErrorKind {
        self.report(call);
        self.wait_for_explanation(|| false).await;
        let theirs = CallReport { rank, seq: fingerprint.seq.into(), fingerprint, location: None };
        self.fail(Cause::mismatch([CallReport::new(self.group.rank, call), theirs]))
    }

    async fn wait_for_explanation(&self, is_explained: impl Fn() -> bool) {
        let clock = &self.group.process.clock;
        let end = clock.now() + EXPLANATION;
        until(|| (self.failure().is_some() || is_explained() || clock.now() >= end).then_some(()))
            .await;
    }

    fn report(&self, call: &Call) {
        let fact = Event::Waiting(self.group.context(), CallReport::new(self.group.rank, call));
        self.group.process.tell_control(Command::Announce(fact));
    }
}

impl WaitState<'_> {
    #[inline]
    fn check(&mut self) -> Option<ErrorKind> {
        if let Some(failure) = self.comm.failure() {
            return Some(failure.clone());
        }
        let now = self.comm.group.process.clock.now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < STALL { None } else { self.on_stall(waited) }
    }

    #[cold]
    fn on_stall(&mut self, waited: Duration) -> Option<ErrorKind> {
        if !std::mem::replace(&mut self.has_reported, true) {
            tracing::trace!(rank = self.comm.group.rank, call = %self.call, "waiting");
            match self.describe_message() {
                Some(description) => lock(&self.comm.queue).stalled.push(description),
                None if self.call.seq > 0 => self.comm.report(self.call),
                None => {}
            }
        }
        if let Awaiting::Message { peer, .. } = self.awaiting {
            self.comm.inquire_after(peer);
        }
        if let Some(cause) = self.find_early_leaver() {
            return Some(self.comm.fail(cause));
        }
        // The first reading of the clock may have been a tick old.
        let after = self.limit.filter(|limit| waited >= limit.saturating_add(TICK))?;
        let missing = self.find_missing()?;
        Some(self.comm.fail(Cause::Timeout { missing, after }))
    }

    /// The engine notices a departure only when it waits for that very rank, and it may be waiting for
    /// one that computes. No rank finishes a collective before all have entered it, so while somebody
    /// has not, a rank that is gone left too early.
    fn find_early_leaver(&mut self) -> Option<Cause> {
        if self.call.seq == 0 || self.may_have_finished {
            return None;
        }
        let group = &self.comm.group;
        let mut members = group.members.iter().enumerate();
        let (rank, how) =
            members.find_map(|(rank, member)| Some((rank, member.exit_reason.get()?)))?;
        let answers = self.ask()?;
        let mut positions = answers.values().flatten();
        self.may_have_finished = !positions.any(|position| {
            position.context == group.context() && position.entered < self.call.seq
        });
        (!self.may_have_finished).then(|| Cause::Departed(rank, how.clone()))
    }

    /// Where every process is; `None` while they are being asked.
    fn ask(&mut self) -> Option<Answers> {
        let survey = self.survey.get_or_insert_with(|| {
            let (result, survey) = crossbeam_channel::bounded(1);
            self.comm.group.process.tell_control(Command::Survey(result));
            survey
        });
        let answers = match survey.try_recv() {
            Err(TryRecvError::Empty) => return None,
            answers => answers.unwrap_or_default(),
        };
        self.survey = None;
        Some(answers)
    }

    /// `None` while the others are being asked.
    fn find_missing(&mut self) -> Option<Vec<usize>> {
        let group = &self.comm.group;
        let others = (0..group.size()).filter(|&rank| rank != group.rank || group.size() == 1);
        if let Awaiting::Message { peer, .. } = self.awaiting {
            return Some(peer.map_or_else(
                || others.filter(|rank| group.remote().contains(rank)).collect(),
                |peer| vec![peer],
            ));
        }
        let answers = self.ask()?;
        let has_entered = |rank: usize| {
            let mut positions = answers.get(&group.members[rank].id).into_iter().flatten();
            positions.any(|position| {
                position.context == group.context() && position.entered >= self.call.seq
            })
        };
        Some(others.filter(|&rank| !has_entered(rank)).collect())
    }

    fn describe_message(&self) -> Option<String> {
        let Awaiting::Message { peer, tag } = self.awaiting else { return None };
        let peer = peer.map_or("any rank".to_owned(), |peer| {
            format!("rank {}", self.comm.group.members[peer].world_rank)
        });
        let tag = tag.map_or("any tag".to_owned(), |tag| format!("tag {tag}"));
        Some(format!("{}({peer}, {tag}) at {}", self.call.fingerprint.name(), self.call.place()))
    }
}

impl Drop for WaitState<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_reported
            && let Some(description) = self.describe_message()
        {
            let stalled = &mut lock(&self.comm.queue).stalled;
            if let Some(index) = stalled.iter().position(|other| *other == description) {
                stalled.swap_remove(index);
            }
        }
    }
}
