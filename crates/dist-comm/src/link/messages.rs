//! What sends and receives of tagged messages call. Each posts a request, whose outcome the caller
//! then polls for with [`Links::take_outcome`].

use std::sync::Arc;

use super::matcher::{Contents, Match, PostedRecv};
use super::message_channel::MessageChannel;
use super::{
    Arrival, Envelope, Filter, LinkError, Links, Outcome, RecvBuf, RequestId, Route,
    SendDescriptor, link_to,
};
use crate::progress::activity;
use crate::types::{ContextId, ElementType, Member};

impl Links {
    pub(crate) fn send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        send: SendDescriptor,
    ) -> RequestId {
        let request = self.shared.matcher.new_request();
        if peer.id == self.own {
            let SendDescriptor { tag, element, buffer } = send;
            let envelope = Envelope { from: self.own, tag, element, bytes: buffer.len() };
            let arrival = Arrival { envelope, contents: Contents::Eager(buffer.bytes().to_vec()) };
            let matched = self.shared.matcher.arrive(route.context, arrival);
            self.deliver(route.context, matched);
            self.shared.matcher.complete(request, Outcome::Sent);
        } else if peer.has_exited() {
            self.shared.matcher.abort(request, (peer.id, LinkError::Closed));
        } else if self.has_closed(peer, route.context) {
            self.shared.matcher.abort(request, (peer.id, LinkError::Left));
        } else {
            let link = link_to(&mut self.links, peer);
            let channel = link.channels.get(&route.context);
            if channel.is_some_and(|channel| channel.messages.lacks_credit(send.buffer.len())) {
                // Returned credit may be waiting to be read, and would save a rendezvous.
                link.progress(&mut self.shared, false);
            }
            if let Some(channel) = link.channel(route.context, &self.shared) {
                channel.messages.post(request, send, route.window);
            }
            link.flush(&mut self.shared);
        }
        activity::mark_wakeup();
        request
    }

    /// With no `buffer`, the outcome is a claim on the message.
    pub(crate) fn receive(
        &mut self,
        context: ContextId,
        filter: Filter,
        element: ElementType,
        buffer: Option<RecvBuf>,
    ) -> RequestId {
        let request = self.shared.matcher.new_request();
        let matched =
            self.shared.matcher.post(context, PostedRecv { request, filter, element, buffer });
        self.deliver(context, matched);
        request
    }

    /// `buffer` must have the length of the claimed message.
    pub(crate) fn receive_claimed(
        &mut self,
        context: ContextId,
        arrival: Arrival,
        buffer: RecvBuf,
    ) -> RequestId {
        let request = self.shared.matcher.new_request();
        self.deliver(context, Some(Match { request, buffer, arrival }));
        request
    }

    /// Once this has returned the outcome, the links no longer hold the request's buffer.
    pub(crate) fn take_outcome(&mut self, request: RequestId) -> Option<Outcome> {
        self.shared.matcher.take_outcome(request)
    }

    /// Removes a receive and releases its buffer. Returns false if it has already matched a
    /// message.
    pub(crate) fn cancel(&mut self, context: ContextId, request: RequestId) -> bool {
        self.shared.matcher.cancel(context, request)
    }

    pub(crate) fn peek(&self, context: ContextId, filter: Filter) -> Option<Envelope> {
        self.shared.matcher.peek(context, filter)
    }

    /// Asks `peer` to send a `Close` when it closes the communicator. Only the first call sends a
    /// query.
    pub(crate) fn query_close(&mut self, peer: &Arc<Member>, context: ContextId) {
        let link = link_to(&mut self.links, peer);
        if let Some(channel) = link.channel(context, &self.shared) {
            channel.messages.query_close();
        }
        link.flush(&mut self.shared);
    }

    /// Whether `peer` has sent a `Close`, which means that no more messages will come from it.
    #[inline]
    pub(crate) fn has_closed(&self, peer: &Member, context: ContextId) -> bool {
        self.channel(peer.id, context).is_some_and(|channel| channel.messages.peer_has_closed)
    }

    /// How many sends and receives have taken the slow path.
    #[cfg(test)]
    pub(crate) fn requests_made(&self) -> u64 {
        self.shared.matcher.requests
    }

    fn deliver(&mut self, context: ContextId, matched: Option<Match>) {
        let Some(matched) = matched else { return };
        activity::mark_wakeup();
        match self.links.get_mut(&matched.arrival.envelope.from) {
            Some(link) => {
                if let Some(channel) = link.channel(context, &self.shared) {
                    channel.messages.deliver(matched, &mut self.shared.matcher);
                }
                link.flush(&mut self.shared);
            }
            // A message that this process sent to itself has no link, and needs no credit.
            None => MessageChannel::default().deliver(matched, &mut self.shared.matcher),
        }
    }
}
