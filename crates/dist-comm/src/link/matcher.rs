//! Matches tagged messages with receives: the earliest message goes to the earliest receive that
//! accepts it. Touches no wire.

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

/// A message that has reached this process, or whose sender has offered it.
pub(crate) struct Arrival {
    pub envelope: Envelope,
    pub(super) body: Body,
}

pub(super) enum Body {
    Here(Vec<u8>),
    AtSender { id: u32 },
}

pub(crate) enum Outcome {
    Sent,
    Received(Envelope),
    /// The message is the caller's now, to pass to `Links::receive_claimed` with a buffer.
    Claimed(Arrival),
    /// The first matching message has another type or length.
    Mismatch(Envelope),
    /// The link to this peer ended first.
    Aborted(ProcessId, LinkError),
}

/// Whose link has ended, and why.
pub(super) type Ending = (ProcessId, LinkError);

pub(super) struct Receive {
    pub ticket: RequestId,
    pub filter: Filter,
    pub element: ElementType,
    /// `None` claims the message, whatever its length.
    pub sink: Option<RecvBuf>,
}

/// A match whose bytes are yet to be moved.
pub(super) struct Delivery {
    pub ticket: RequestId,
    pub sink: RecvBuf,
    pub arrival: Arrival,
}

#[derive(Default)]
struct Mailbox {
    waiting: VecDeque<Receive>,
    arrived: VecDeque<Arrival>,
}

#[derive(Default)]
pub(super) struct Matcher {
    boxes: IdMap<ContextId, Mailbox>,
    outcomes: IdMap<RequestId, Outcome>,
    pub tickets: u64,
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

impl Receive {
    fn fits(&self, envelope: &Envelope) -> bool {
        self.element == envelope.element
            && self.sink.as_ref().is_none_or(|sink| sink.len() == envelope.bytes)
    }
}

impl Matcher {
    /// Ends a transfer whose link has ended.
    pub(super) fn sever(&mut self, ticket: RequestId, (peer, broken): Ending) {
        self.finish(ticket, Outcome::Aborted(peer, broken));
    }

    pub(super) fn new_ticket(&mut self) -> RequestId {
        self.tickets += 1;
        RequestId(self.tickets)
    }

    pub(super) fn finish(&mut self, ticket: RequestId, outcome: Outcome) {
        self.outcomes.insert(ticket, outcome);
    }

    #[inline]
    pub(super) fn take_outcome(&mut self, ticket: RequestId) -> Option<Outcome> {
        if self.outcomes.is_empty() { None } else { self.outcomes.remove(&ticket) }
    }

    /// Whether no message and no receive waits on this communicator.
    #[inline]
    pub(super) fn is_empty(&self, context: ContextId) -> bool {
        self.boxes.get(&context).is_none_or(|it| it.waiting.is_empty() && it.arrived.is_empty())
    }

    pub(super) fn peek(&self, context: ContextId, filter: Filter) -> Option<Envelope> {
        self.boxes
            .get(&context)?
            .arrived
            .iter()
            .map(|arrival| arrival.envelope)
            .find(|envelope| filter.accepts(envelope))
    }

    pub(super) fn post(&mut self, context: ContextId, receive: Receive) -> Option<Delivery> {
        let mailbox = self.boxes.entry(context).or_default();
        let Some(index) =
            mailbox.arrived.iter().position(|arrival| receive.filter.accepts(&arrival.envelope))
        else {
            mailbox.waiting.push_back(receive);
            return None;
        };
        let envelope = mailbox.arrived[index].envelope;
        if !receive.fits(&envelope) {
            self.finish(receive.ticket, Outcome::Mismatch(envelope));
            return None;
        }
        let arrival = mailbox.arrived.remove(index)?;
        self.pair(receive, arrival)
    }

    pub(super) fn arrive(&mut self, context: ContextId, arrival: Arrival) -> Option<Delivery> {
        loop {
            let mailbox = self.boxes.entry(context).or_default();
            let Some(index) = mailbox
                .waiting
                .iter()
                .position(|receive| receive.filter.accepts(&arrival.envelope))
            else {
                mailbox.arrived.push_back(arrival);
                return None;
            };
            let receive = mailbox.waiting.remove(index)?;
            if receive.fits(&arrival.envelope) {
                return self.pair(receive, arrival);
            }
            self.finish(receive.ticket, Outcome::Mismatch(arrival.envelope));
        }
    }

    /// The buffer that a message can be read straight into, if its receive waits with one.
    pub(super) fn shortcut(
        &mut self,
        context: ContextId,
        envelope: &Envelope,
    ) -> Option<(RequestId, RecvBuf)> {
        let waiting = &mut self.boxes.get_mut(&context)?.waiting;
        let index = waiting.iter().position(|receive| receive.filter.accepts(envelope))?;
        if waiting[index].sink.is_none() || !waiting[index].fits(envelope) {
            return None;
        }
        let receive = waiting.remove(index)?;
        Some((receive.ticket, receive.sink?))
    }

    /// Takes back a receive. Returns false if it has found its message.
    pub(super) fn cancel(&mut self, context: ContextId, ticket: RequestId) -> bool {
        let Some(Mailbox { waiting, .. }) = self.boxes.get_mut(&context) else { return false };
        waiting
            .iter()
            .position(|receive| receive.ticket == ticket)
            .and_then(|index| waiting.remove(index))
            .is_some()
    }

    pub(super) fn close(&mut self, context: ContextId) {
        self.boxes.remove(&context);
    }

    fn pair(&mut self, receive: Receive, arrival: Arrival) -> Option<Delivery> {
        let Some(sink) = receive.sink else {
            self.finish(receive.ticket, Outcome::Claimed(arrival));
            return None;
        };
        Some(Delivery { ticket: receive.ticket, sink, arrival })
    }
}
