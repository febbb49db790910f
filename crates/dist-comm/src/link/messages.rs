//! The links' face for tagged messages.

use std::sync::Arc;

use super::matcher::{Body, Delivery, Receive};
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
        letter: SendDescriptor,
    ) -> RequestId {
        let ticket = self.shared.mail.new_ticket();
        if peer.id == self.own {
            let SendDescriptor { tag, element, source } = letter;
            let envelope = Envelope { from: self.own, tag, element, bytes: source.len() };
            let arrival = Arrival { envelope, body: Body::Here(source.bytes().to_vec()) };
            let delivery = self.shared.mail.arrive(route.context, arrival);
            self.deliver(route.context, delivery);
            self.shared.mail.finish(ticket, Outcome::Sent);
        } else if peer.has_exited() {
            self.shared.mail.sever(ticket, (peer.id, LinkError::Closed));
        } else if self.has_closed(peer, route.context) {
            self.shared.mail.sever(ticket, (peer.id, LinkError::Left));
        } else {
            let link = link_to(&mut self.links, peer);
            let channel = link.channels.get(&route.context);
            if channel.is_some_and(|channel| channel.courier.lacks_credit(letter.source.len())) {
                link.progress(&mut self.shared, false);
            }
            if let Some(channel) = link.channel(route.context, &self.shared) {
                channel.courier.post(ticket, letter, route.window);
            }
            link.flush(&mut self.shared);
        }
        activity::mark_wakeup();
        ticket
    }

    /// With no `sink`, the outcome is a claim on the message.
    pub(crate) fn receive(
        &mut self,
        context: ContextId,
        filter: Filter,
        element: ElementType,
        sink: Option<RecvBuf>,
    ) -> RequestId {
        let ticket = self.shared.mail.new_ticket();
        let delivery = self.shared.mail.post(context, Receive { ticket, filter, element, sink });
        self.deliver(context, delivery);
        ticket
    }

    /// `sink` has the length of the claimed message.
    pub(crate) fn receive_claimed(
        &mut self,
        context: ContextId,
        arrival: Arrival,
        sink: RecvBuf,
    ) -> RequestId {
        let ticket = self.shared.mail.new_ticket();
        self.deliver(context, Some(Delivery { ticket, sink, arrival }));
        ticket
    }

    /// Once this gives the outcome, the transfer holds no loan.
    pub(crate) fn take_outcome(&mut self, ticket: RequestId) -> Option<Outcome> {
        self.shared.mail.take_outcome(ticket)
    }

    /// Takes back a receive and its loan. Returns false if it has found its message.
    pub(crate) fn cancel(&mut self, context: ContextId, ticket: RequestId) -> bool {
        self.shared.mail.cancel(context, ticket)
    }

    pub(crate) fn peek(&self, context: ContextId, filter: Filter) -> Option<Envelope> {
        self.shared.mail.peek(context, filter)
    }

    /// Has `peer` say when it closes the communicator. Only the first call does anything.
    pub(crate) fn query_close(&mut self, peer: &Arc<Member>, context: ContextId) {
        let link = link_to(&mut self.links, peer);
        if let Some(channel) = link.channel(context, &self.shared) {
            channel.courier.query_close();
        }
        link.flush(&mut self.shared);
    }

    /// Whether `peer` has answered an inquiry, so that all its messages have come.
    #[inline]
    pub(crate) fn has_closed(&self, peer: &Member, context: ContextId) -> bool {
        let channel = self.links.get(&peer.id).and_then(|link| link.channels.get(&context));
        channel.is_some_and(|channel| channel.courier.peer_has_closed)
    }

    /// How many sends and receives have taken the slow path.
    #[cfg(test)]
    pub(crate) fn requests_made(&self) -> u64 {
        self.shared.mail.tickets
    }

    fn deliver(&mut self, context: ContextId, delivery: Option<Delivery>) {
        let Some(delivery) = delivery else { return };
        activity::mark_wakeup();
        match self.links.get_mut(&delivery.arrival.envelope.from) {
            Some(link) => {
                if let Some(channel) = link.channel(context, &self.shared) {
                    channel.courier.deliver(delivery, &mut self.shared.mail);
                }
                link.flush(&mut self.shared);
            }
            // From this process itself.
            None => MessageChannel::default().deliver(delivery, &mut self.shared.mail),
        }
    }
}
