//! What the links can tell someone who asks why a process waits.

use super::message_channel::MatchCounts;
use super::peer_link::State as LinkState;
use super::request::{Request, State};
use super::{Envelope, Key, Links, RequestId, Summary};
use crate::types::{ContextId, ProcessId};

/// A request that is not over.
pub(crate) struct Pending {
    pub request: Summary,
    /// Whether it is a receive with no message, or a send with no receive. Any other needs only progress.
    pub is_unmatched: bool,
    pub has_deadline: bool,
    /// Whether an executor waits to be woken by it.
    pub is_awaited: bool,
    /// The marks of [`Links::mark_waited`]: its own, and its scope's.
    pub waits: [u32; 2],
    /// The tick of the process's clock at which a sweep first saw it; 0 before that.
    pub first_seen: u32,
}

/// A message that no receive has matched.
pub(crate) struct Unexpected {
    pub context: ContextId,
    pub from: ProcessId,
    pub envelope: Envelope,
    pub location: Option<String>,
}

impl Links {
    /// A thread goes to sleep in `wait`, for these requests, and for those of `scope` unless that is 0.
    pub(crate) fn mark_waited(&mut self, wait: u32, ids: &[RequestId], scope: u32) {
        let requests = &mut self.shared.matcher.requests;
        ids.iter().for_each(|&id| requests[id].wait = wait);
        requests.scopes.get(scope).into_iter().for_each(|scope| scope.wait = wait);
    }

    /// It takes time for every slot of the table.
    pub(crate) fn all_pending(&self) -> impl Iterator<Item = Pending> {
        let requests = &self.shared.matcher.requests;
        let all = requests.iter().filter_map(|(id, request)| self.as_pending(id, request));
        all.take(requests.pending)
    }

    fn as_pending(&self, id: RequestId, request: &Request) -> Option<Pending> {
        let is_unmatched = match request.state {
            State::Vacant | State::Succeeded | State::Failed => return None,
            State::Posted | State::AwaitingCts => true,
            // A synchronous send to this process ends in the step that matches it.
            State::Sending => request.peer == self.own,
            State::Matched | State::Interrupted => false,
        };
        Some(Pending {
            request: request.summary(id),
            is_unmatched,
            has_deadline: request.has_deadline(),
            is_awaited: request.waker.is_some(),
            waits: [request.wait, self.shared.matcher.requests.scopes.wait_of(request.scope)],
            first_seen: request.first_seen,
        })
    }

    /// Whether an executor waits for any request.
    pub(crate) fn has_awaited(&self) -> bool {
        self.shared.matcher.requests.awaited > 0
    }

    /// Whether the runtime may yet end a request or wake an executor, with no word from any peer.
    pub(crate) fn may_act_alone(&self) -> bool {
        let requests = &self.shared.matcher.requests;
        requests.has_deadlines() || !requests.notices.is_empty() || self.has_awaited()
    }

    /// Whether all that `peer` sent has been read. The caller must have seen that it has exited.
    pub(crate) fn is_drained(&self, peer: ProcessId) -> bool {
        let is_open =
            self.links.get(&peer).is_some_and(|it| matches!(it.state, LinkState::Open(_)));
        !is_open && self.changes.is_empty()
    }

    /// For each channel that has carried messages: what this process has sent on it, and received.
    pub(crate) fn match_counts(
        &self,
    ) -> impl Iterator<Item = (ContextId, ProcessId, [MatchCounts; 2])> {
        let all = self.links.values().flat_map(|link| {
            let channels = link.channels.iter();
            channels.map(|(&context, it)| {
                (context, link.peer.id, [it.messages.sent, it.messages.received])
            })
        });
        all.filter(|(.., counts)| *counts != [MatchCounts::default(); 2])
    }

    /// How many messages no receive has matched, and up to `most` of them.
    pub(crate) fn unexpected(&self, most: usize) -> (usize, Vec<Unexpected>) {
        let matcher = &self.shared.matcher;
        let count = matcher.messages.len().saturating_sub(matcher.taken.len());
        let queued =
            matcher.messages.iter().filter(|(id, _)| !matcher.taken.contains(&(*id as u32)));
        (count, queued.take(most.min(count)).map(|(id, _)| self.describe_message(id)).collect())
    }

    /// The earliest message from `source`, or from any rank, that no receive has matched.
    pub(crate) fn first_unexpected(
        &mut self,
        context: ContextId,
        source: Option<usize>,
    ) -> Option<Unexpected> {
        let queues = self.shared.matcher.queues.get_mut(&context)?;
        let id = queues.unexpected.find(Key::new(source, None))?;
        Some(self.describe_message(id as usize))
    }

    fn describe_message(&self, id: usize) -> Unexpected {
        let message = &self.shared.matcher.messages[id];
        let (context, from, envelope) = (message.context, message.from, message.envelope);
        Unexpected { context, from, envelope, location: self.location(from, envelope.site) }
    }
}
