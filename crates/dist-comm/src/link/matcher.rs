//! Matches tagged messages with receives, by MPI's rule: the earliest message goes to the earliest
//! receive that accepts it. Touches no transport.
//!
//! Each communicator has a *posted queue* of receives that no message has matched yet, and an
//! *unexpected queue* of messages that no receive has matched yet. A send or a receive is a
//! *request*, whose [`Outcome`] is kept here until its caller takes it.

use std::collections::VecDeque;

use super::{LinkError, RecvBuf};
use crate::types::{ContextId, ElementType, ProcessId};
use crate::util::IdMap;

/// Names a send or a receive until its outcome is collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(u64);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub from: ProcessId,
    pub tag: u32,
    pub element: ElementType,
    pub bytes: usize,
}

/// Which messages a receive accepts; `None` accepts any.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub from: Option<ProcessId>,
    pub tag: Option<u32>,
}

/// A message that has arrived, whole or as an RTS.
pub(crate) struct Arrival {
    pub envelope: Envelope,
    pub(super) contents: Contents,
}

pub(super) enum Contents {
    Eager(Vec<u8>),
    /// The data is still with the sender, whose RTS had this `id`.
    Rendezvous {
        id: u32,
    },
}

pub(crate) enum Outcome {
    Sent,
    Received(Envelope),
    /// A receive with no buffer has matched this message, as in MPI's matched probe. The caller
    /// must pass it to `Links::receive_claimed` with a buffer.
    Claimed(Arrival),
    /// The first matching message has another type or length. It stays available to other receives.
    Mismatch(Envelope),
    /// The link to this peer ended, or the peer closed the communicator, before the request
    /// completed.
    Aborted(ProcessId, LinkError),
}

/// The contents of an [`Outcome::Aborted`].
pub(super) type AbortReason = (ProcessId, LinkError);

pub(super) struct PostedRecv {
    pub request: RequestId,
    pub filter: Filter,
    pub element: ElementType,
    /// `None` claims the message, whatever its length.
    pub buffer: Option<RecvBuf>,
}

/// A receive and its message, whose data has yet to be moved.
pub(super) struct Match {
    pub request: RequestId,
    pub buffer: RecvBuf,
    pub arrival: Arrival,
}

#[derive(Default)]
struct Queues {
    posted: VecDeque<PostedRecv>,
    unexpected: VecDeque<Arrival>,
}

#[derive(Default)]
pub(super) struct Matcher {
    queues: IdMap<ContextId, Queues>,
    outcomes: IdMap<RequestId, Outcome>,
    /// How many requests have been made.
    pub requests: u64,
}

impl Envelope {
    pub(crate) fn count(&self) -> usize {
        self.bytes.checked_div(self.element.size).unwrap_or(0)
    }
}

impl Filter {
    fn accepts(&self, envelope: &Envelope) -> bool {
        self.from.is_none_or(|from| from == envelope.from)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}

impl PostedRecv {
    fn fits(&self, envelope: &Envelope) -> bool {
        self.element == envelope.element
            && self.buffer.as_ref().is_none_or(|buffer| buffer.len() == envelope.bytes)
    }
}

impl Queues {
    fn find_posted(&self, envelope: &Envelope) -> Option<usize> {
        self.posted.iter().position(|receive| receive.filter.accepts(envelope))
    }
}

impl Matcher {
    pub(super) fn abort(&mut self, request: RequestId, (peer, error): AbortReason) {
        self.complete(request, Outcome::Aborted(peer, error));
    }

    pub(super) fn new_request(&mut self) -> RequestId {
        self.requests += 1;
        RequestId(self.requests)
    }

    pub(super) fn complete(&mut self, request: RequestId, outcome: Outcome) {
        self.outcomes.insert(request, outcome);
    }

    #[inline]
    pub(super) fn take_outcome(&mut self, request: RequestId) -> Option<Outcome> {
        if self.outcomes.is_empty() { None } else { self.outcomes.remove(&request) }
    }

    /// Whether both queues of this communicator are empty.
    #[inline]
    pub(super) fn is_empty(&self, context: ContextId) -> bool {
        self.queues.get(&context).is_none_or(|it| it.posted.is_empty() && it.unexpected.is_empty())
    }

    pub(super) fn peek(&self, context: ContextId, filter: Filter) -> Option<Envelope> {
        let unexpected = &self.queues.get(&context)?.unexpected;
        unexpected.iter().map(|arrival| arrival.envelope).find(|envelope| filter.accepts(envelope))
    }

    /// Matches a new receive with an unexpected message, or else queues it.
    pub(super) fn post(&mut self, context: ContextId, receive: PostedRecv) -> Option<Match> {
        let queues = self.queues.entry(context).or_default();
        let is_match = |arrival: &Arrival| receive.filter.accepts(&arrival.envelope);
        let Some(index) = queues.unexpected.iter().position(is_match) else {
            queues.posted.push_back(receive);
            return None;
        };
        let envelope = queues.unexpected[index].envelope;
        if !receive.fits(&envelope) {
            self.complete(receive.request, Outcome::Mismatch(envelope));
            return None;
        }
        let arrival = queues.unexpected.remove(index)?;
        self.on_match(receive, arrival)
    }

    /// Matches a new message with a posted receive, or else queues it.
    pub(super) fn arrive(&mut self, context: ContextId, arrival: Arrival) -> Option<Match> {
        loop {
            let queues = self.queues.entry(context).or_default();
            let Some(index) = queues.find_posted(&arrival.envelope) else {
                queues.unexpected.push_back(arrival);
                return None;
            };
            let receive = queues.posted.remove(index)?;
            if receive.fits(&arrival.envelope) {
                return self.on_match(receive, arrival);
            }
            self.complete(receive.request, Outcome::Mismatch(arrival.envelope));
        }
    }

    /// Takes the receive that matches `envelope`, if it has a buffer that fits, so that an eager
    /// message can be read straight into that buffer.
    pub(super) fn take_posted(
        &mut self,
        context: ContextId,
        envelope: &Envelope,
    ) -> Option<(RequestId, RecvBuf)> {
        let queues = self.queues.get_mut(&context)?;
        let (index, posted) = (queues.find_posted(envelope)?, &mut queues.posted);
        if posted[index].buffer.is_none() || !posted[index].fits(envelope) {
            return None;
        }
        let receive = posted.remove(index)?;
        Some((receive.request, receive.buffer?))
    }

    /// Removes a posted receive. Returns false if it has already matched a message.
    pub(super) fn cancel(&mut self, context: ContextId, request: RequestId) -> bool {
        let Some(Queues { posted, .. }) = self.queues.get_mut(&context) else { return false };
        let index = posted.iter().position(|receive| receive.request == request);
        index.and_then(|index| posted.remove(index)).is_some()
    }

    pub(super) fn close(&mut self, context: ContextId) {
        self.queues.remove(&context);
    }

    fn on_match(&mut self, receive: PostedRecv, arrival: Arrival) -> Option<Match> {
        let Some(buffer) = receive.buffer else {
            self.complete(receive.request, Outcome::Claimed(arrival));
            return None;
        };
        Some(Match { request: receive.request, buffer, arrival })
    }
}
